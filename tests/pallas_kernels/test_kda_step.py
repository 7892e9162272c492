"""The one-token op, against the recurrence in float64."""

import jax
import numpy as np
import pytest
from jax import P

from pallas_kernels import kda, kda_step
from tests.helpers import assert_trees_close, l2_error
from tests.pallas_kernels.test_kda import TOKENS, make_inputs


def step(x, t, state, **options):
    token = (x[name][:, t] for name in TOKENS)
    return kda_step(*token, x["a_log"], x["dt_bias"], state, interpret=True, **options)


@pytest.mark.parametrize("implementation", ["xla", "tpu"])
@pytest.mark.parametrize(
    ("dtype", "lower_bound", "heads"), [("bfloat16", -5.0, 23), ("float32", None, 2)]
)
def test_steps_follow_the_recurrence(implementation, dtype, lower_bound, heads):
    segments = np.array([[1, 1, 1, 1], [1, 2, 2, 3], [1, 0, 1, 0]])
    resets = np.array([[0, 0, 0, 0], [0, 1, 0, 1], [0, 0, 0, 0]])
    x = make_inputs("mixed", length=4, batch=3, heads=heads)
    with jax.enable_x64():
        wide = {name: z.astype(np.float64) for name, z in x.items()}
        options = {"lower_bound": lower_bound, "implementation": "reference"}
        want, final = jax.device_get(kda(**wide, segment_ids=segments, **options))
    for name in TOKENS:
        x[name] = x[name].astype(dtype)
        x[name][segments == 0] = np.nan
    state, outs = x["initial_state"], []
    for t in range(4):
        state = np.where(resets[:, t, None, None, None], np.nan, state)
        flags = {"reset": resets[:, t], "active": segments[:, t]}
        out, state = step(x, t, state, **flags, **options | {"implementation": implementation})
        assert out.dtype == dtype
        outs.append(out)
    assert l2_error(np.stack(outs, axis=1), want) < (3e-3 if dtype == "bfloat16" else 1e-6)
    assert l2_error(state, final) < 1e-6


def test_the_kernel_has_the_gradient_of_kda():
    x = make_inputs("slow", length=1, batch=1)

    def gradient(function):
        return jax.grad(lambda x: sum((y**2).sum() for y in function(x)))(x)

    got = gradient(lambda x: step(x, 0, x["initial_state"], implementation="tpu"))
    assert_trees_close(got, gradient(lambda x: kda(**x)), 1e-5)


def test_rows_and_heads_may_be_sharded():
    x = make_inputs(length=1, sizes=(8, 6))
    out, state = kda(**x)
    with jax.set_mesh(jax.make_mesh((2, 2), ("rows", "heads"))):
        x["q"] = jax.device_put(x["q"], P("rows", None, "heads"))
        got = step(x, 0, x["initial_state"])
    assert got[1].addressable_shards[0].data.shape == (1, 1, 8, 6)
    assert_trees_close(got, (out[:, 0], state), 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"implementation": "tpu"}, "heads of 128"),
        ({"implementation": "hopper"}, "keys of 64 or 128"),
        ({"state": None}, "an empty one is zeros"),
        ({"reset": np.zeros(3)}, r"must be \(2,\)"),
        ({"state": np.zeros((2, 2, 8))}, r"state must be \(2, 2, 8, 8\)"),
    ],
)
def test_a_job_that_cannot_be_done_is_refused(options, message):
    x = make_inputs(length=1, sizes=(8, 8))
    with pytest.raises(ValueError, match=message):
        step(x, 0, **{"state": x["initial_state"]} | options)
