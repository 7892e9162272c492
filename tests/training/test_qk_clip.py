import jax
import numpy as np

import k3jax
from k3jax.model.sublayer import empty_statistics
from k3jax.model.trees import named_leaves
from k3jax.model.types import BatchInfo
from tests.helpers import toy_batch, toy_model

X = np.random.default_rng(0).normal(size=(8, 24, 32)).astype(np.float32)


def first_mla(model):
    return jax.tree.map(lambda x: np.asarray(x)[0], model.stack.mla.body)


def logits(model):
    """[B, H, T, T], from the equations."""
    w = named_leaves(first_mla(model))

    def rms(x, gain):
        return gain * x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6)

    q = (rms(X @ w["query_down"], w["query_norm"]) @ w["query"]).reshape(8, 24, 2, 12)
    latent, shared = np.split(X @ w["kv_down"], [16], -1)
    k = (rms(latent, w["kv_norm"]) @ w["key"]).reshape(8, 24, 2, 8)
    own = np.einsum("bthk,bshk->bhts", q[..., :8], k)
    return (own + np.einsum("bthk,bsk->bhts", q[..., 8:], shared)) / np.sqrt(12)


def test_the_largest_logit_counts_only_pairs_that_enter_the_softmax():
    model, segments = toy_model(), toy_batch()["segment_ids"]
    segments[:, 3:] = 0
    info = BatchInfo(segments, statistics=True)
    statistics = jax.jit(lambda mla: mla(X, info, {}))(first_mla(model)).statistics
    pairs = (
        (segments[:, :, None] == segments[:, None])
        & (segments[:, None] > 0)
        & np.tri(24, dtype=bool)
    )
    want = np.where(pairs[:, None], logits(model), -np.inf).max((0, 2, 3))
    np.testing.assert_allclose(statistics["max_logit"], want, rtol=1e-5)


def test_a_clipped_heads_logits_all_shrink_by_one_factor_and_no_others_move():
    model = toy_model()
    peaks = {"mla": {"max_logit": np.array([[400.0, -3.0]], np.float32)}}
    clipped = k3jax.after_update(model, empty_statistics(model.config) | peaks, qk_clip=100.0)
    np.testing.assert_allclose(logits(clipped)[:, 0], logits(model)[:, 0] / 4, atol=1e-6)
    np.testing.assert_array_equal(logits(clipped)[:, 1], logits(model)[:, 1])
    before = named_leaves(model)
    changed = [name for name, x in named_leaves(clipped).items() if (x != before[name]).any()]
    assert changed == ["stack.mla.body.key", "stack.mla.body.query"]
