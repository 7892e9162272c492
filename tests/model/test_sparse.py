"""K3.1's sparse attention in the whole model."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import k3jax
from k3jax.checkpoints.hf_config import read_config
from k3jax.checkpoints.hf_writing import tensor_groups
from k3jax.checkpoints.shard_files import DTYPES
from k3jax.model.accounting import abstract_model, count_parameters
from k3jax.model.cache import private_cache
from k3jax.model.trees import named_leaves, with_leaves
from k3jax.model.types import BatchInfo
from tests.helpers import (
    assert_golden_gradients,
    assert_trees_close,
    golden,
    relative_error,
    toy_batch,
    toy_model,
)

SPARSE = {"layers": "SM", "experts": 0, "index_topk": 5, "index_heads": 2, "index_head_size": 8}


def test_golden_logits_losses_and_gradients():
    model, expected = golden("k31-sparse")
    ids = expected["input_ids"]

    def loss(model):
        out = model.forward(ids)
        logits = model.logits(out.hidden)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:])
        # The mean of three layers. It alone reaches the indexers, and it reaches nothing else.
        return losses.mean() + 3 * out.losses["index_loss"], (logits, losses.mean(), out.losses)

    step = jax.jit(jax.grad(loss, has_aux=True))
    grads, (logits, value, losses) = step(model.replace(indexer="trained"))
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-3, rtol=0)
    assert abs(value - expected["loss"]) <= 2e-5
    assert (
        abs(losses["index_loss"] - np.mean([expected[f"index_loss.{n}"] for n in (1, 3, 4)]))
        <= 1e-4
    )
    assert_golden_gradients(grads, expected)
    assert_golden_gradients(grads, expected, "index_grad.")


def test_the_warm_up_attends_densely():
    model, expected = golden("k31-sparse")
    out = model.replace(indexer="warm_up").forward(expected["input_ids"])
    np.testing.assert_allclose(
        model.logits(out.hidden), expected["dense_logits"], atol=1e-3, rtol=0
    )
    wanted = np.mean([expected[f"warmup_loss.{n}"] for n in (1, 3, 4)])
    assert abs(out.losses["index_loss"] - wanted) <= 1e-4


def test_scores_selections_and_greedy_ids_are_the_references():
    model, expected = golden("k31-sparse")
    found = k3jax.selections(model, expected["input_ids"])
    assert list(found) == [1, 3, 4]
    for layer, (scores, is_selected) in found.items():
        assert relative_error(scores, expected[f"index_scores.{layer}"]) <= 3e-4
        np.testing.assert_array_equal(is_selected, expected[f"selected.{layer}"])
    new = k3jax.generate(model, expected["input_ids"].tolist(), 12)
    assert new == expected["greedy_ids"].tolist()


def with_many_ties(model):
    """One head has no weight, so half of the scores are exact zeros, of either sign."""
    name = "stack.sparse.body.indexer.head_weights"
    return with_leaves(model, {name: named_leaves(model)[name] * jnp.array([0.0, 1.0])})


def loss_and_gradients(model, arrays):
    def loss(model):
        out = model.forward(arrays["tokens"], arrays["segment_ids"])
        hidden = (
            jax.reshard(out.hidden, jax.P())
            if jax.typeof(out.hidden).sharding.spec[0]
            else out.hidden
        )
        return jnp.sum(jnp.sin(hidden) * arrays["weights"][..., None]) / 99 + out.losses[
            "index_loss"
        ], hidden

    return jax.jit(jax.grad(loss, has_aux=True))(model.replace(indexer="trained"))


def test_packed_rows_on_a_mesh_select_as_each_document_does_alone():
    arrays, model = toy_batch(rows=2, length=40), with_many_ties(toy_model(**SPARSE))
    arrays["segment_ids"] = np.int32([[1] * 17 + [2] * 23, [1] * 23 + [2] * 14 + [0] * 3])
    arrays["weights"] = np.float32(arrays["segment_ids"] != 0)
    want, hidden = loss_and_gradients(model.replace(kernels="reference"), arrays)
    alone = model.forward(arrays["tokens"][:1, 17:]).hidden
    np.testing.assert_allclose(hidden[:1, 17:], alone, atol=1e-4)
    with jax.set_mesh(k3jax.make_mesh(fsdp=2, context=2, tensor=2)):
        got, _ = loss_and_gradients(with_many_ties(toy_model(**SPARSE)), arrays)
    assert_trees_close(got, want, 1e-3)


@pytest.mark.parametrize("axes", [{}, {"context": 2, "tensor": 2}])
def test_a_striped_cache_selects_as_a_whole_pass_does(axes, monkeypatch):
    """Chunks of 3 gather their entries, and those of 40 mask. Both cross blocks of the cache."""
    monkeypatch.setattr("k3jax.parallel.sparse_stripes.CPU_SCORED_TOKENS", 8)
    monkeypatch.setattr("k3jax.parallel.stripes.CPU_EXPANDED_TOKENS", 16)
    monkeypatch.setattr("k3jax.model.sparse.expands_keys", lambda _, length: length > 3)
    sizes = SPARSE | {"layers": "S"}
    tokens = toy_batch(rows=2, length=92)["tokens"]
    want = np.asarray(with_many_ties(toy_model(**sizes)).forward(tokens).hidden)
    with jax.set_mesh(k3jax.make_mesh(jax.devices()[: math.prod(axes.values())], **axes)):
        model, extend = with_many_ties(toy_model(**sizes)), jax.jit(k3jax.Model.extend)
        (cache, index), done = private_cache(model.config, 2, 96), np.zeros(2, np.int32)
        cache["pool"] = ~cache["pool"]  # What was never written reads as NaN.
        for size, lengths in [(3, [3, 1]), (40, [40, 0]), (3, [2, 3]), (40, [33, 40]), (3, [3, 3])]:
            new = np.stack(
                [
                    row[at : at + size] if at + size <= 92 else row[:size]
                    for row, at in zip(tokens, done, strict=True)
                ]
            )
            info = BatchInfo.after_cache(index._replace(cached=done), np.int32(lengths), size)
            hidden, cache = extend(model, cache, new, info)
            for got, whole, at, count in zip(np.asarray(hidden), want, done, lengths, strict=True):
                np.testing.assert_allclose(got[:count], whole[at : at + count], atol=1e-4)
            done = done + np.int32(lengths)


def test_the_releases_counts(outside_data):
    config = read_config(outside_data / "golden" / "released" / "kimi-k3.1-pro")
    assert count_parameters(config) == 2_780_110_361_184
    model = abstract_model(config.plain(packed_experts=True), "bfloat16")
    groups = [group for layer in tensor_groups(model, "bfloat16", True) for group in layer]
    assert sum(len(x.names) for x in groups) == 497_340
    sizes = (len(x.names) * math.prod(x.shape) * DTYPES[x.dtype].itemsize for x in groups)
    assert sum(sizes) == 1_561_217_377_280
