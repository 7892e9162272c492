"""KDA's states in a server's slots, against the recurrence one token at a time."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels import kda
from pallas_kernels.delta_attention import slots
from pallas_kernels.delta_attention.slots import Corrections, Slots
from tests.helpers import l2_error
from tests.pallas_kernels.test_kda import TOKENS, make_inputs

LENGTH = 4


def test_the_closed_form_gives_a_worked_examples_states():
    keys = np.float32([[1, 0], [0, 1], [1, 0]])
    decays = np.float32([[0.5, 0.5], [1, 0.5], [0.5, 1]])
    written = np.float32([[1.25], [3.5], [-0.4375]])
    corrections = Corrections(*(x[None, None] for x in (keys, np.log(decays), written)))
    states, at = np.float32([1, 2]).reshape(1, 1, 1, 2, 1), Slots(0, *np.array([[0], [0], [1]]))
    at = at._replace(reset=at.reset > 0, active=at.active > 0)
    for count, want in enumerate([(1, 2), (1.75, 1), (1.75, 4), (0.4375, 4)]):
        got = jax.jit(slots.commit_in_slots)(states, at, corrections, np.array([count]))
        np.testing.assert_allclose(got.ravel(), want, atol=1e-6)


@pytest.mark.parametrize(
    ("platform", "rows", "count", "lower_bound"),
    [("cpu", 6, 7, -5.0), ("gpu", 1, 3, -5.0), ("gpu", 6, 7, None), ("gpu", 6, 13, -5.0)],
)
def test_steps_and_accepted_drafts_change_their_own_slots_alone(
    monkeypatch, platform, rows, count, lower_bound
):
    """Each case takes one of the four ways to reach the states. A rejected draft is a NaN."""
    monkeypatch.setattr(slots, "target_platform", lambda: platform)
    x, rng = make_inputs("mixed", LENGTH, rows, sizes=(8, 6)), np.random.default_rng(0)
    kept = np.array([3, 0, 4, 1, 2, 4])[:rows]
    at = Slots(1, rng.permutation(count)[:rows], np.arange(rows) == 2, kept > 0)
    states = rng.normal(size=(2, count, 2, 8, 6)).astype(np.float32)
    states[1, at.slots] = np.where(at.reset[:, None, None, None], np.nan, x["initial_state"])
    x["initial_state"][at.reset] = 0
    is_kept = np.arange(LENGTH) < kept[:, None]
    reference = functools.partial(kda, implementation="reference", lower_bound=lower_bound)
    want_out, final = jax.device_get(reference(**x, segment_ids=np.int32(is_kept)))
    want = states.copy()
    want[1, at.slots] = final
    for name in TOKENS:
        x[name][~is_kept] = np.nan
    tokens, weights = tuple(x[name] for name in TOKENS), (x["a_log"], x["dt_bias"])

    @jax.jit
    def drafted(states, at, tokens):
        out, corrections = slots.verify_in_slots(tokens + weights, states, at, lower_bound)
        return out, slots.commit_in_slots(states, at, corrections, jax.numpy.array(kept))

    @jax.jit
    def step(states, at, token):
        return slots.step_in_slots(token + weights, states, at, lower_bound)

    outs, stepped = [], states
    for t in range(LENGTH):
        now = at._replace(reset=at.reset & (t == 0), active=is_kept[:, t])
        out, stepped = step(stepped, now, tuple(z[:, t] for z in tokens))
        outs.append(out)
    for out, got in [drafted(states, at, tokens), (np.stack(outs, 1), stepped)]:
        assert l2_error(out[is_kept], want_out[is_kept]) < 1e-6
        np.testing.assert_allclose(got, want, atol=2e-6, rtol=1e-5)
