import jax
import numpy as np
import pytest

import k3jax
from k3jax.model.trees import named_leaves
from tests.helpers import assert_trees_close, l2_error, toy_batch, toy_model
from tests.training.steps import take_steps


@pytest.fixture(scope="module")
def plain():
    return take_steps([toy_batch(seed=seed) for seed in range(3)])


def test_a_step_clips_the_gradient_and_the_heads_and_balances_the_experts(plain):
    (state, metrics), before = plain[0], named_leaves(toy_model())
    after = named_leaves(state.model)
    gradients = [
        *state.optimizer.momentum.values(),
        *(10 * x for x in state.optimizer.mean.values()),
    ]
    assert metrics["grad_norm"] > 1.1
    assert np.sqrt(sum(np.sum(x**2) for x in gradients)) == pytest.approx(1, rel=1e-4)
    assert metrics["max_logit"] > 3
    key = "stack.mla.body.key"
    assert np.linalg.norm(after[key]) < 0.9 * np.linalg.norm(before[key])
    assert plain[-1][1]["expert_load_max"] < 1.3 < metrics["expert_load_max"]


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e-45])
def test_a_non_finite_step_changes_nothing_at_all(poison):
    batches = [toy_batch(seed=seed) for seed in range(3)]
    batches[1]["weights"][0, 0] = poison
    if np.isfinite(poison):  # A finite loss whose gradient's norm overflows.
        batches[1]["weights"][0, :2] = [1e30, -1e30]
    (first, _), (second, skipped), (third, applied) = take_steps(batches)
    assert np.isfinite(skipped["loss"]) == np.isfinite(poison)
    assert skipped["skipped"]
    assert_trees_close(second, first, 0)
    assert not applied["skipped"]
    assert third.optimizer.updates == 2


@pytest.mark.slow  # The gate has these kernels' every gradient in `k3jax check`, and a whole run.
def test_steps_through_the_interpreted_tpu_kernels_match_the_xla_path():
    sizes = {"layers": "KM", "kda_heads": 1, "kda_head_size": 128, "mla_heads": 1}
    batches = [toy_batch(rows=2, length=200, seed=seed) for seed in range(3)]
    with jax.set_mesh(k3jax.make_mesh(jax.devices()[:1])):
        xla, tpu = (
            take_steps(batches, **sizes, kernels=kernels) for kernels in ("xla", "interpret")
        )
    assert_trees_close([metrics for _, metrics in tpu], [metrics for _, metrics in xla], 1e-4)
    assert_trees_close(tpu[-1][0], xla[-1][0], 2e-3, l2_error)
    assert (tpu[0][0].model.head[...] != xla[0][0].model.head[...]).any()  # They did differ.
