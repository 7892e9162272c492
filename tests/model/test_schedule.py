"""The loops over the layers, and that it makes no difference which are taken."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import k3jax
from k3jax.model.config import KEEPING
from k3jax.model.model import plain_forward
from k3jax.model.schedule import MOST_UNROLLED, Span, plan_loops, walk
from tests.helpers import assert_trees_close, toy_model

EVENTS = ["Block", "kda", "mla", "dense", "moe", "Keep"]


class Log(NamedTuple):
    running: jax.Array  # How many rows are written.
    rows: jax.Array


@dataclasses.dataclass
class Recorder:
    """Notes each event with its layer and its number, and for a sublayer what was fetched."""

    prefetches: bool
    is_paced = True

    def fetch(self, kind, index):
        return jnp.array([EVENTS.index(kind), index])

    def settle(self, log):
        return log

    def visit(self, step, fetched, log):
        own = fetched if step.is_sublayer else jnp.array([EVENTS.index(step.event), step.number])
        rows = log.rows.at[log.running].set(jnp.append(own, step.layer), mode="drop")
        return Log(log.running + step.happens, rows)


@settings(deadline=None, derandomize=True, database=None, max_examples=25)
@given(
    ends=st.tuples(*[st.text("KM", max_size=3)] * 2),
    period=st.text("KM", min_size=1, max_size=4),
    trips=st.integers(1, 5),
    moe_every=st.integers(1, 3),
    block=st.integers(1, 5),
    switches=st.tuples(*[st.booleans()] * 3),
    data=st.data(),
)
def test_any_layers_are_walked_in_order_with_their_own_weights(
    ends, period, trips, moe_every, block, switches, data
):
    layers, (is_compact, on_time, reverse) = ends[0] + period * trips + ends[1], switches
    config = k3jax.ModelConfig(layers=layers, moe_every=moe_every, residual_block=block)
    start = data.draw(st.integers(0, min(2, len(layers) - 1)))
    kept = data.draw(st.sets(st.integers(start, len(layers) - 1), max_size=4))
    span = Span(config, start, len(layers), tuple(sorted(kept)))
    want = [
        [EVENTS.index(event), at.index(layer), layer]
        for layer in range(start, len(layers))
        for event, at in span.events.items()
        if layer in at
    ]

    @jax.jit
    def run():
        empty = Log(jnp.zeros((), int), jnp.zeros((len(want), 3), int))
        return walk(span, plan_loops(span, not is_compact), Recorder(not on_time), empty, reverse)

    count, rows = run()
    assert count == len(want) and rows.tolist() == (want[::-1] if reverse else want)


def test_the_real_models_have_one_long_loop_and_a_list_with_no_pattern_one_of_the_other_form():
    def loops(**sizes):
        config = k3jax.ModelConfig(**sizes)
        return plan_loops(Span(config, 0, len(config.layers)), by_period=True)

    for preset, trips in [("k3", 22), ("kimi_linear", 6)]:
        found = loops(layers=k3jax.get_config(preset).model.layers)
        assert max((x.trips, x.period) for x in found) == (trips, 4)
        assert sum(x.period for x in found) == 7 < MOST_UNROLLED
    assert loops(layers="KKKM" * 100 + "M")[-2].trips == 99
    assert loops(layers="".join(np.random.default_rng(0).choice(["K", "M"], 93))) == [(0, 1, 93)]


def test_a_loop_over_the_period_has_the_plain_loops_gradients():
    """Blocks begin at both places of the period, and the bank grows enough to be read by parts."""
    sizes = {"layers": "M" * 13, "feed_forward": "D" + "ED" * 6, "residual_block": 3}
    tokens = np.random.default_rng(0).integers(64, size=(2, 8))

    def gradients(forward, model):
        return jax.jit(jax.grad(lambda model: jnp.sin(forward(model, tokens)).sum()))(model)

    want = gradients(plain_forward, toy_model(**sizes, kernels="reference"))
    with jax.set_mesh(k3jax.make_mesh(jax.devices()[:2], fsdp=2)):
        got = gradients(k3jax.Model.__call__, toy_model(**sizes))
    assert_trees_close(jax.tree.leaves(got), jax.tree.leaves(want), 2e-4)


def test_what_is_kept_changes_no_gradient():
    batch = k3jax.Batch(tokens=np.arange(40).reshape(2, 20), targets=np.ones((2, 20), int))
    gradient = jax.jit(jax.grad(lambda model: k3jax.next_token_loss(model, batch)[0]))
    model = toy_model(layers="KM")
    least, most = (gradient(model.replace(remat=name)) for name in (KEEPING[0], KEEPING[-1]))
    assert_trees_close(jax.tree.leaves(most), jax.tree.leaves(least), 1e-5)


@pytest.mark.parametrize("remat", ["all", "offload,none", "latent,offload", "offload,"])
def test_an_unknown_policy_is_refused_with_the_known_ones(remat):
    with pytest.raises(ValueError, match="auto, sublayer, attention, latent"):
        k3jax.ModelConfig(remat=remat)
