"""The indexer's scores, and the attention that they are trained to predict."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import ceil_div, matmul, pad_to_multiple
from pallas_kernels.devices import Interpret, resolve, target_platform, tpu_only
from pallas_kernels.sparse_attention import tpu

# The most logits of all heads that exist at once. A CPU's should stay in its cache.
MOST_LOGITS, CPU_MOST_LOGITS = 2**26, 2**20


class IndexQueries(NamedTuple):
    heads: Array  # [..., T, J, E]
    weights: Array  # [..., T, J], in float32 and already scaled. They may be negative.


def by_query_blocks(function: Callable[[Any], Array], queries: Any, logits_each: int) -> Array:
    """Applies `function` to a few of the `queries` [B, T, ...] at a time, and joins its results.

    The backward pass computes each block again, so it holds no more than the forward pass does.
    """
    batch, length = jax.tree.leaves(queries)[0].shape[:2]
    most = CPU_MOST_LOGITS if target_platform() == "cpu" else MOST_LOGITS
    count = ceil_div(length, max(most // (batch * logits_each), 8))
    if count == 1:
        return function(queries)

    def cut(x: Array) -> Array:
        return pad_to_multiple(x, count).reshape(batch, count, -1, *x.shape[2:]).swapaxes(0, 1)

    results = jax.lax.map(jax.checkpoint(function), jax.tree.map(cut, queries)).swapaxes(0, 1)
    return results.reshape(batch, -1, *results.shape[3:])[:, :length]


def index_scores(
    queries: IndexQueries,
    keys: Array,
    implementation: str | None = None,
    interpret: Interpret = False,
) -> Array:
    """Each query's float32 score [B, T, S] for each of `keys` [B, S, E]."""
    kernels = tpu_only(tpu.suits(queries.weights.shape[1], keys.shape[1]))
    if resolve("index_scores", kernels, implementation, interpret) == "tpu":
        return tpu.index_scores(queries.heads.swapaxes(1, 2), queries.weights, keys, interpret)

    def of_block(block: IndexQueries) -> Array:
        batch, length, heads, size = block.heads.shape
        logits = matmul(block.heads.reshape(batch, -1, size), keys.mT, keys.dtype)
        logits = logits.reshape(batch, length, heads, -1)
        return jnp.sum(block.weights[..., None] * jax.nn.relu(logits), axis=2)

    return by_query_blocks(of_block, queries, queries.weights.shape[2] * keys.shape[1])


def mean_weights(
    q: Array,
    k: Array,
    log_total: Array,
    implementation: str | None = None,
    interpret: Interpret = False,
) -> Array:
    """The heads' mean attention [B, T, S], from q [B, H, T, K] and its log-sum-exp [B, H, T].

    It has no gradient, and means nothing at a key that the log-sum-exp left out.
    """
    kernels = tpu_only(tpu.suits(q.shape[2], k.shape[2]))
    if resolve("mean_weights", kernels, implementation, interpret) == "tpu":
        return tpu.mean_weights(q, k, log_total.mT, interpret)

    def of_block(block: tuple[Array, Array]) -> Array:
        logits = matmul(block[0].swapaxes(1, 2), k.mT, q.dtype)
        return jnp.exp(logits - block[1].mT[..., None]).mean(1)

    return by_query_blocks(of_block, (q.swapaxes(1, 2), log_total.mT), q.shape[1] * k.shape[2])
