import jax
import jax.numpy as jnp
import numpy as np

import k3jax
from k3jax.model.routing import Router, balanced_bias, count_by_matmul, count_by_scatter


@jax.jit(static_argnums=2)
def route(logits, bias, k, counted=None):
    """The statistics of a router whose logits are given."""
    experts = logits.shape[1]
    router = Router(
        k3jax.ModelConfig(width=experts, experts=experts, experts_per_token=k), jax.random.key(0)
    )
    router.weight[...], router.bias[...] = jnp.eye(experts), bias
    return router(logits, jnp.ones(len(logits), bool) if counted is None else counted)[2]


def test_the_bias_is_within_a_bin_of_the_exact_quantile():
    rng = np.random.default_rng(0)
    logits, bias = rng.normal(size=(1000, 16)) + rng.normal(size=16), 0.1 * rng.normal(size=16)
    scores = 1 / (1 + np.exp(-logits))
    needed = np.sort(scores + bias)[:, -4:-3] - scores
    exact = np.sort(needed, axis=0)[int(np.ceil(1000 * 3 / 16)) - 1]
    new = np.asarray(balanced_bias(bias, route(logits, bias, 3)["histogram"], 3))
    assert np.ptp(new - exact) <= 2 * (np.ptp(bias) + 2) / 1000
    assert abs(new.mean()) < 1e-6


def test_skewed_loads_even_out():
    rng = np.random.default_rng(0)
    offset, bias, excess = rng.normal(size=64), np.zeros(64), []
    for _ in range(6):
        statistics = route(rng.normal(size=(16_384, 64)) + offset, bias, 4)
        excess.append(statistics["load"].max() / 1024 - 1)
        bias = balanced_bias(bias, statistics["histogram"], 4)
    assert excess[0] > 4
    assert excess[1] < 0.5
    assert excess[-1] < 0.2


def test_padding_is_not_counted_and_no_tokens_change_nothing():
    logits, bias = np.random.default_rng(0).normal(size=(50, 8)), np.linspace(-0.1, 0.1, 8)
    some, alone = route(logits, bias, 2, np.arange(50) < 20), route(logits[:20], bias, 2)
    jax.tree.map(np.testing.assert_array_equal, some, alone)
    assert some["load"].sum() == 40
    none = route(logits, bias, 2, np.zeros(50, bool))
    np.testing.assert_allclose(balanced_bias(bias, none["histogram"], 2), bias, rtol=1e-6)


def test_both_ways_of_counting_are_exact():
    rng = np.random.default_rng(0)
    bins, real = rng.choice([0, 31, 32, 500, 999], size=(4000, 3)), rng.random(4000) < 0.8
    want = [np.bincount(column[real], minlength=1000) for column in bins.T]
    np.testing.assert_array_equal(jax.jit(count_by_scatter)(bins, real), want)
    np.testing.assert_array_equal(jax.jit(count_by_matmul)(bins, real), want)
