"""The model against Moonshot's own code. tests/golden/README.md explains the tolerances."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import k3jax
from k3jax.model.cache import private_cache
from k3jax.model.types import BatchInfo
from tests.helpers import GOLDEN, assert_golden_gradients, golden, l2_error, relative_error

NAMES = ["k3-text", "k3-mxfp4", "kimi-linear"]


@pytest.mark.parametrize("name", NAMES)
def test_logits_loss_and_gradients(name):
    model, expected = golden(name)
    ids = expected["input_ids"]

    def loss(model):
        logits = model(ids)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:])
        return losses.mean(), logits

    (value, logits), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(model)
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-3, rtol=0)
    assert abs(value - expected["loss"]) <= 2e-5

    others = assert_golden_gradients(grads, expected)
    if name != "k3-mxfp4":  # That one has only a selection.
        assert [tensor for tensor, grad in others.items() if grad.any()] == []


@pytest.mark.parametrize("name", NAMES)
def test_greedy_ids(name):
    model, expected = golden(name)
    new = k3jax.generate(model, expected["input_ids"].tolist(), max_new_tokens=12, temperature=0.0)
    assert new == expected["greedy_ids"].tolist()


@pytest.mark.parametrize("name", ["k3-text", "kimi-linear"])
def test_any_way_of_feeding_the_cache_gives_the_same_states_and_logits(name):
    model, expected = golden(name)
    ids, rows = expected["input_ids"], np.arange(2)
    extend = jax.jit(type(model).extend)
    plans = [[64, 64, 9], [37, 0, 64, 36], [2, 1, 64, 60, *[1] * 10]]
    for plan in plans:
        (cache, places), done = private_cache(model.config, 2, 200), np.zeros(2, int)
        for lengths in np.array([plan, plan[::-1]]).T:  # The rows advance at different paces.
            tokens = ids[rows[:, None], np.minimum(done[:, None] + np.arange(64), 136)]
            info = BatchInfo.after_cache(places._replace(cached=done), lengths, 64)
            hidden, cache = extend(model, cache, tokens, info)
            logits = model.logits(hidden[rows, lengths - 1])
            done += lengths
            want = expected["logits"][rows, done - 1]
            np.testing.assert_allclose(logits[lengths > 0], want[lengths > 0], atol=1e-3, rtol=0)
        for state, layer in zip(cache["kda.state"], model.config.layers_of["kda"], strict=True):
            assert relative_error(state, expected[f"kda_state.{layer}"]) <= 3e-4


def sublayer(model, kind, layer):
    index = model.config.layers_of[kind].index(layer)
    return jax.tree.map(lambda x: np.asarray(x)[index], model.stack[kind].body)


@pytest.mark.parametrize("name", ["k3-text", "kimi-linear"])
@pytest.mark.parametrize(
    ("kind", "layer", "probe"),
    [("kda", 0, "attn"), ("dense", 0, "ffn"), ("mla", 3, "attn"), ("moe", 3, "ffn")],
)
def test_each_sublayer_in_bfloat16(name, kind, layer, probe):
    _, expected = golden(name)
    body = sublayer(k3jax.load(GOLDEN / name), kind, layer)
    x, want = (expected[f"probe.{layer}.{probe}_{end}"] for end in ("in", "out"))
    y = jax.jit(lambda body, x: body(x, BatchInfo(), {}).y)(body, x.astype(jnp.bfloat16))
    assert y.dtype == jnp.bfloat16
    same_route = np.ones(x.shape[1], bool)
    if kind == "moe":
        experts, _, _ = jax.jit(type(body.router).__call__)(body.router, x[0].astype(jnp.bfloat16))
        same_route = (np.sort(experts) == expected[f"topk_ids.{layer}"][0]).all(-1)
        assert same_route.mean() > 0.95
    assert l2_error(np.asarray(y)[:, same_route], want[:, same_route]) < 3e-2
