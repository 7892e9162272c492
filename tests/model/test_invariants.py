"""What must hold for any weights."""

import dataclasses

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import k3jax
from k3jax.model import head
from k3jax.model.accounting import abstract_model
from k3jax.model.routing import Router
from k3jax.model.weights import cast
from k3jax.training.step import eval_step
from tests.helpers import TOY, assert_trees_close, golden, toy_batch, toy_model


@pytest.mark.parametrize("name", ["k3-text", "kimi-linear"])
def test_packed_and_padded_documents_give_the_logits_that_they_have_alone(name):
    model, expected = golden(name)
    # Each run is (segment id, golden row, first position, length). Id 0 is padding.
    layouts = [
        [(1, 0, 0, 30), (2, 1, 0, 45), (1, 0, 0, 53)],
        [(0, 0, 9, 28), (5, 1, 0, 100)],
        [(5, 1, 0, 100), (0, 0, 50, 28)],
        [(1, 0, 0, 40), (0, 1, 0, 2), (1, 0, 40, 40), (0, 0, 0, 6), (2, 1, 0, 40)],
        [(0, 0, 0, 128)],
    ]

    def laid_out(source):
        return np.stack(
            [np.concatenate([source[r, a : a + n] for _, r, a, n in row]) for row in layouts]
        )

    segments = np.stack([np.concatenate([[s] * n for s, _, _, n in row]) for row in layouts])
    logits = np.asarray(model(laid_out(expected["input_ids"]), segments))
    real = segments != 0
    np.testing.assert_allclose(logits[real], laid_out(expected["logits"])[real], atol=1e-3, rtol=0)
    assert np.isfinite(logits).all()


gradient = jax.jit(jax.value_and_grad(lambda model, batch: eval_step(model, batch)[0]))


def test_padding_reaches_no_gradient_and_the_pad_token_learns_nothing():
    model, batch = toy_model(pad_id=3), toy_batch(rows=25)  # The last row is all padding.
    before = gradient(model, batch)
    batch["tokens"] = np.where(batch["segment_ids"], batch["tokens"], 7)
    assert_trees_close(gradient(model, batch), before, 1e-5)
    learnt = np.asarray(before[1].embedding[...]).any(axis=1)
    assert 3 in batch["tokens"]
    assert np.flatnonzero(~learnt).tolist() == [3]


def test_the_chunked_loss_is_the_plain_one(monkeypatch):
    monkeypatch.setattr(head, "CPU_LOSS_CHUNK", 50)
    model, targets = toy_model(), toy_batch(rows=7)["targets"]
    hidden = np.random.default_rng(0).normal(size=(*targets.shape, 32)).astype(np.float32)

    def plain(model, hidden):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ model.head[...], targets)

    def results(losses):
        return jax.jit(jax.value_and_grad(lambda *x: jnp.sum(losses(*x) ** 2), (0, 1)))(
            model, hidden
        )

    assert_trees_close(results(lambda m, x: m.cross_entropy(x, targets)), results(plain), 1e-5)


def trace_gradient(length=24, **changes):
    model = abstract_model(k3jax.ModelConfig(**TOY | changes))
    return gradient.trace(model, toy_batch(rows=1, length=length))


def every_equation(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from every_equation(inner)


def test_the_program_does_not_grow_with_depth_or_irregularity():
    layers = ["KKMKKM", "".join(np.random.default_rng(0).choice(["K", "M"], 93))]

    def size(layers, block):
        return len(list(every_equation(trace_gradient(layers=layers, residual_block=block).jaxpr)))

    assert size(layers[0], 2) == size(layers[1], 31)
    # A deep bank has a branch for each few blocks, but no more branches for being deeper.
    assert size(2 * layers[1], 2) <= size(layers[1], 2)


def test_no_array_holds_all_pairs_of_tokens_or_all_logits():
    length = vocabulary = 8192
    equations = every_equation(trace_gradient(length, vocab_size=vocabulary).jaxpr)
    largest = max(x.aval.size for equation in equations for x in equation.outvars)
    assert largest <= length * vocabulary // 8


def test_close_router_biases_still_decide_in_bfloat16():
    router = Router(k3jax.ModelConfig(**TOY | {"experts": 8}), jax.random.key(0))
    router.bias[...] = 7 + 0.004 * jnp.arange(8)  # bfloat16 can tell only 7 from 7.03.
    x = (0.02 * np.random.default_rng(0).normal(size=(200, 32))).astype(jnp.bfloat16)
    scores = 1 / (1 + np.exp(-x.astype(np.float64) @ np.asarray(router.weight[...], np.float64)))
    want = np.argsort(-(scores + np.asarray(router.bias[...])))[:, :2]
    np.testing.assert_array_equal(cast(router, jnp.bfloat16)(x)[0], want)
    assert len(np.unique(want)) > 4
    for rows in (4, 200):  # Few tokens are multiplied in another way.
        np.testing.assert_allclose(router.scores(x[:rows]), scores[:rows], atol=2e-7, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2, 3],), "batch, length"),
        (([[1.0, 2.0]],), "integers"),
        (([[1, 64]],), "64 is outside"),
        (([[-1, 2]],), "-1 is outside"),
        (([[1, 2]], [[1]]), "segment_ids must be"),
    ],
)
def test_bad_tokens_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        toy_model()(*arguments)


def test_a_seed_decides_the_weights():
    config = dataclasses.replace(toy_model().config, layers="KK", experts=0)
    first, again, other = (k3jax.create_model(config, seed) for seed in (1, 1, 2))
    assert_trees_close(first, again, 0)
    layers = np.asarray(first.stack.kda.body.query[...])
    assert not np.allclose(layers[0], layers[1])
    assert not np.allclose(layers, first.stack.kda.body.key[...])
    assert not np.allclose(layers, other.stack.kda.body.query[...])
