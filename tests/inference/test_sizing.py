"""How an accelerator's memory is shared out. A CPU stands in, with a made-up amount of room."""

import jax
import pytest

from k3jax.errors import UserError
from k3jax.inference import sizing
from k3jax.inference.config import GIB, EngineConfig, cache_bytes, choose_sizes
from k3jax.inference.sizing import SPARE, UNIT, Room, fit_cache, free_bytes
from k3jax.model.config import ModelConfig
from tests.helpers import TOY, toy_model


@pytest.mark.parametrize(
    ("stats", "free"),
    [
        ({"bytes_limit": 16, "bytes_in_use": 5}, 11),  # A TPU.
        ({"bytes_limit": 60, "pool_bytes": 60, "bytes_in_use": 5}, 55),
        ({"bytes_limit": 80, "pool_bytes": 60, "bytes_in_use": 5}, 55),  # The limit is the card.
        ({"bytes_limit": 60, "pool_bytes": 8, "bytes_in_use": 5}, 46),  # The pool grows on demand.
    ],
)
def test_the_cache_must_fit_in_one_of_the_allocators_pools(stats, free):
    assert free_bytes({name: x * GIB for name, x in stats.items()}, weights=4 * GIB) == free * GIB


def test_a_tiny_model_takes_no_more_of_a_large_gpu_than_its_slots_can_use():
    model = ModelConfig(**TOY)
    sizes = choose_sizes(EngineConfig(slots=4, context=2048), model, 55 * GIB, 64 * GIB)
    assert 4 * 2048 <= sizes.blocks * sizes.page_size < 2 * 4 * 2048
    assert sizes.host_blocks <= 2 * sizes.blocks


@pytest.mark.parametrize("needed", [UNIT, 12 * UNIT])
def test_the_pool_takes_what_the_programs_leave(needed, monkeypatch):
    model = toy_model(layers="M")
    monkeypatch.setattr(sizing, "compile_programs", lambda model, sizes, *_: {"of": sizes})
    monkeypatch.setattr(sizing, "working_space", lambda _: needed)
    options = EngineConfig(slots=256)
    sizes, programs = fit_cache(model, options, Room(5 * GIB, GIB))
    assert programs == {"of": sizes}
    assert 0 <= 5 * GIB - cache_bytes(sizes, model.config) - needed - SPARE < GIB / 100
    with pytest.raises(UserError, match="fewer slots, or a smaller prefill_chunk"):
        fit_cache(model, options, Room(needed + SPARE // 4, GIB))


def test_working_space_is_the_compilers_own_figure():
    def program(rows):
        shape = jax.ShapeDtypeStruct((rows, 8), "float32")
        return jax.jit(lambda x: jax.lax.top_k(x @ x.T, 1)).lower(shape).compile()

    # The larger one's product is 1 GiB, and they never run together.
    assert 4 * UNIT < sizing.working_space([program(2**13), program(2**14)]) <= 5 * UNIT
