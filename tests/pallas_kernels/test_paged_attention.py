import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.paged_attention import tpu, xla
from pallas_kernels.paged_attention.api import paged_attention, pool_dtype, pool_width
from tests.helpers import TOPOLOGIES, tpu_devices
from tests.whole_programs.programs import named, operations

CHECKED = pltpu.InterpretParams(detect_races=True, uninitialized_memory="nan")


@pytest.mark.parametrize(
    ("implementation", "dtype", "queries", "page_size", "setting"),
    [
        ("xla", "float32", 3, 48, None),
        ("xla", "bfloat16", 130, 640, None),
        ("xla", "float32", 3, 64, "two pages an iteration, as on an accelerator"),
        ("tpu", "float32", 3, 640, None),
        ("tpu", "bfloat16", 260, 128, None),
        ("tpu", "float32", 3, 128, "more pages than one call's table can hold"),
    ],
)
def test_against_plain_attention_with_nan_in_all_that_is_unused(
    implementation, dtype, queries, page_size, setting, monkeypatch
):
    if setting:
        monkeypatch.setattr(xla, "target_platform", lambda: "gpu")
        monkeypatch.setattr(xla, "MOST_ENTRIES", 2 * page_size)
        monkeypatch.setattr(tpu, "MOST_PAGES", 9)
    rng, lengths, width = np.random.default_rng(0), [2 * page_size + 5, 0, page_size, 1], 40
    q = rng.normal(size=(4, queries, width)).astype(jnp.dtype(dtype))
    pool = np.full((2, 12, page_size, width), np.nan, q.dtype)
    pages = rng.permutation(12).reshape(4, 3)
    visible = np.stack([rng.integers(0, n + 1, queries) for n in lengths])
    visible[:, -1] = lengths
    want, want_log = np.zeros((4, queries, 24)), np.full((4, queries), -1e30)
    for row, length in enumerate(lengths):
        entries = (rng.normal(size=(length, width)) / 3).astype(q.dtype)
        page, offset = divmod(np.arange(length), page_size)
        pool[1, pages[row, page], offset] = entries
        for query in np.flatnonzero(visible[row]):
            seen = entries[: visible[row, query]].astype(float)
            weights = np.exp(seen @ q[row, query].astype(float))
            want[row, query] = weights @ seen[:, :24] / weights.sum()
            want_log[row, query] = np.log(weights.sum())
    arrays = map(jnp.asarray, (q, pool.view(pool_dtype(dtype)), 1, pages, visible))
    out, log_total = paged_attention(*arrays, 24, implementation, CHECKED)
    np.testing.assert_allclose(out, want, atol=1e-5 if dtype == "float32" else 5e-3)
    np.testing.assert_allclose(log_total, want_log, atol=1e-5, rtol=1e-6)


def test_on_a_gpu_an_iteration_takes_thousands_of_tokens():
    shapes = [((32, 32, 576), "bfloat16"), ((7, 4096, 256, 576), "uint16"), ((), "int32")]
    shapes += [((32, 4096), "int32"), ((32, 32), "int32")]
    a100 = jax.sharding.AbstractDevice("NVIDIA A100", None, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=a100)):
        attend = jax.jit(paged_attention, static_argnums=5)
        traced = attend.trace(*(jax.ShapeDtypeStruct(*shape) for shape in shapes), 512)
    logits, _ = (op.equation.outvars[0].aval for op in named(operations(traced), "dot_general"))
    assert max(logits.shape) >= 2048


@pytest.mark.parametrize("chip", TOPOLOGIES)
@pytest.mark.parametrize(
    ("rows", "queries", "dtype"), [(32, 96, "bfloat16"), (1, 96 * 64, "float32")]
)
def test_the_kernel_is_chosen_and_compiles_at_k3s_size_with_no_copy(chip, rows, queries, dtype):
    mesh = jax.sharding.Mesh(tpu_devices(chip)[:1], ("x",))

    def shaped(shape, dtype=jnp.int32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        width = pool_width(576)
        q, pool = (
            shaped((rows, queries, width), dtype),
            shaped((24, 100, 512, width), pool_dtype(dtype)),
        )
        arrays = (q, pool, shaped(()), shaped((rows, 2048)), shaped((rows, queries)))
        compiled = jax.jit(paged_attention, static_argnums=5).lower(*arrays, 512).compile()
    assert "tpu_custom_call" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < pool.size // 20
