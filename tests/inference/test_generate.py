import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import k3jax
from k3jax.errors import UserError
from k3jax.inference.sampling import Settings, sample
from k3jax.model.trees import with_leaves
from tests.helpers import toy_model

PROMPTS = [[5], [1, 2, 3, 4, 5, 6, 7], [9, 8]]


@pytest.fixture(scope="module")
def model():
    return toy_model()


def test_prompts_of_unequal_length_continue_as_the_uncached_model_would(model):
    prompts = [np.random.default_rng(n).integers(64, size=n).tolist() for n in (1, 512, 700)]
    new = k3jax.generate(model, prompts, max_new_tokens=6)
    rows = np.stack([np.pad(p + n, (0, 700 - len(p))) for p, n in zip(prompts, new, strict=True)])
    best = np.asarray(model(rows)).argmax(-1)
    assert new == [
        row[len(p) - 1 : len(p) + 5].tolist() for row, p in zip(best, prompts, strict=True)
    ]


def test_the_seed_decides_a_sample(model):
    first, again, other = (
        k3jax.generate(model, PROMPTS, 20, 1.0, top_p=0.9, seed=seed) for seed in (1, 1, 2)
    )
    assert first == again != other
    twice = [
        row for _ in range(2) for row in k3jax.generate(model, [[5]] * 3, 20, 1.0, stop_ids=())
    ]
    assert len(set(map(tuple, twice))) == 6


def test_top_k_draws_only_from_the_likeliest_ids(model):
    drawn = {
        row[0]
        for seed in range(20)
        for row in k3jax.generate(model, [[5]] * 3, 1, 50.0, top_k=3, seed=seed)
    }
    assert drawn == set(np.argsort(model([[5]])[0, 0])[-3:].tolist())


def test_a_vanishing_temperature_or_top_p_is_greedy(model):
    greedy = k3jax.generate(model, PROMPTS, 20)
    assert k3jax.generate(model, PROMPTS, 20, temperature=1e-30) == greedy
    assert k3jax.generate(model, PROMPTS, 20, temperature=2.0, top_p=1e-9) == greedy


def test_a_row_ends_with_its_first_stop_id(model):
    free = k3jax.generate(model, PROMPTS, 20)
    stop = free[0][3]
    want = [row[: row.index(stop) + 1] if stop in row else row for row in free]
    assert k3jax.generate(model, PROMPTS, 20, stop_ids=[stop]) == want
    assert k3jax.generate(model, PROMPTS, 0) == [[], [], []]


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "want"),
    [
        (1.0, 1.0, 0, [1, 5, 3, 1]),
        (0.5, 1.0, 0, [1, 25, 9, 1]),
        (1.0, 0.7, 0, [0, 5, 3, 0]),
        (0.5, 0.6, 0, [0, 1, 0, 0]),
        (1.0, 0.95, 2, [0, 5, 3, 0]),
        (1.0, 0.4, 2, [0, 1, 0, 0]),
        (1.0, 0.6, 2, [0, 1, 0, 0]),
        (1.0, 1.0, 3, [1, 5, 3, 0]),
        (1.0, 1.0, 9, [1, 5, 3, 1]),
        (1e20, 1.0, 2, [0, 1, 1, 0]),
    ],
)
def test_samples_follow_the_distribution(temperature, top_p, top_k, want):
    logits = np.log(np.tile([1.0, 5, 3, 1], (20_000, 1)))
    settings = Settings.of([(0, temperature, top_p, top_k, 0)] * len(logits))
    drawn = jax.jit(sample)(logits, settings, np.arange(len(logits)))
    shares = np.bincount(drawn, minlength=4) / len(drawn)
    np.testing.assert_allclose(shares, np.divide(want, sum(want)), rtol=0.15)


def allowed_by_sorting(logits, temperature, top_p, top_k, min_p):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    if np.float32(temperature) == 0:
        return {order[0]}
    scaled = (logits[order] - logits.max()) / temperature
    # As logarithms, since at a huge temperature every share rounds to 1.
    shares = np.where(scaled < (np.log(min_p) if min_p else -np.inf), 0, np.exp(scaled))
    shares /= shares.sum()
    return set(order[(shares.cumsum() - shares < top_p) & (shares > 0)])


@pytest.mark.parametrize(
    "logits", [[1, 2, 2, 1, 2], [0, 0, 0, 0, 0], [-np.inf, 3, 2.5, -np.inf, 3.5]]
)
def test_each_option_keeps_the_ids_that_sorting_does_even_at_its_edges(logits):
    edges = [0, 1e-50, 1e-20, 1, 1e29], [1e-50, 0.3, 0.55, 0.9999, 1], [0, 1, 2, 4, 5, 2**31 - 1]
    cases, draws = list(itertools.product(*edges, [0, 0.5, 1])), 200
    settings = Settings.of([(0, *case) for case in cases for _ in range(draws)])
    rows = np.tile(np.float32(logits), (len(cases) * draws, 1))
    drawn = np.asarray(jax.jit(sample)(rows, settings, np.arange(len(rows))))
    for case, ids in zip(cases, drawn.reshape(-1, draws), strict=True):
        assert set(ids) == allowed_by_sorting(np.float64(logits), *case), case


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([1, 2, 3], {}, "lists of ids"),
        (["Hello"], {}, "lists of ids"),
        ([[1], []], {}, "non-empty"),
        ([[64]], {}, "outside"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"top_p": 0}, "top_p"),
        ([[1]], {"max_new_tokens": 4.0}, "whole number"),
        ([[1]], {"seed": 10**30}, "whole number"),
        ([[1]], {"stop_ids": 2}, "list of ids"),
    ],
)
def test_bad_requests_are_refused(model, prompts, options, message):
    with pytest.raises(UserError, match=message):
        k3jax.generate(model, prompts, **options)


def test_nan_is_an_error_and_not_token_zero(model):
    with pytest.raises(UserError, match="not finite"):
        k3jax.generate(with_leaves(model, {"head": model.head[...] * jnp.nan}), PROMPTS, 20)
