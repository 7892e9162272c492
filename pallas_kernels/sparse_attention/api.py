"""Sparse attention for training: flash attention under a mask, a block of queries at a time.

Every pair of blocks that dense attention would visit is visited, so it saves no work here.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import LANES, largest_divisor, matmul
from pallas_kernels.devices import Interpret, resolve
from pallas_kernels.recomputation import kept_from
from pallas_kernels.scopes import part, repeated
from pallas_kernels.softmax_attention import latent
from pallas_kernels.softmax_attention.api import Flash, attention_kernels
from pallas_kernels.sparse_attention import reference
from pallas_kernels.sparse_attention.scores import IndexQueries, index_scores, mean_weights
from pallas_kernels.sparse_attention.selection import select

MOST_SCORES = 2**28  # That exist at once, unless a block would then be shorter than this:
SHORTEST_BLOCK = 1024


class Selection(NamedTuple):
    """How keys are selected, and whether the indexer is to learn."""

    k: int
    has_loss: bool = False
    head_axes: tuple[str, ...] = ()  # The axes of a `shard_map` that split MLA's heads.


class _Keys(NamedTuple):
    latents: Array  # [M, B, T, L + E]
    weights: tuple[Array, Array]
    for_index: Array  # [M, B, T, E]
    documents: Array  # [M, B, T], rising along the row.


def sparse_attention(
    q: Array,
    places: Array,
    latents: Array,
    key_up: Array,
    value_up: Array,
    segment_ids: Array,
    index_queries: IndexQueries,
    index_keys: Array,
    selection: Selection,
    implementation: str | None = None,
    interpret: Interpret = False,
) -> tuple[Array, Array, Array | None]:
    """`latent_attention`, whose arguments come first, over each query's selected keys alone.

    Args:
        q, places, latents, key_up, value_up, segment_ids: As there.
        index_queries: Each array begins [N, B, T], for the same blocks as q.
        index_keys: [M, B, T, E].
        selection: With a k as large as the row, attention is dense.
        implementation: "reference", "xla" or "tpu". None picks by the mesh's device.
        interpret: Whether to run a kernel in the interpreter.

    Returns:
        The output, each query's largest logit, and with `has_loss`, its loss [N, B, T]. That is
        the KL divergence of the softmax of its selected scores from the heads' mean attention.
        Only the loss gives the indexer a gradient, and it gives nothing else any.
    """
    _, batch, heads, length, size = q.shape
    kernels = attention_kernels(size, value_up.shape[1] // heads, q.dtype, has_mask=True)
    kernel = Flash(resolve("sparse_attention", kernels, implementation, interpret), interpret)
    scores_each = batch * len(latents) * length
    unit = LANES if length % LANES == 0 and SHORTEST_BLOCK >= LANES else 1  # For the kernels.
    most = min(max(MOST_SCORES // scores_each, SHORTEST_BLOCK), length)
    block = unit * largest_divisor(length // unit, most // unit)
    parts = length // block

    def cut(x: Array, axis: int = 2) -> Array:
        x = x.reshape(*x.shape[:axis], parts, block, *x.shape[axis + 1 :])
        x = jnp.moveaxis(x, axis, 1)
        return x.reshape(-1, *x.shape[2:])

    def joined(x: Array, axis: int) -> Array:
        x = jnp.moveaxis(x.reshape(-1, parts, *x.shape[1:]), 1, axis)
        return x.reshape(*x.shape[:axis], length, *x.shape[axis + 2 :])

    documents = cut(latent.rising_ids(segment_ids))
    keys = _Keys(cut(latents), (key_up, value_up), cut(index_keys), documents)
    attend: Any = functools.partial(_query_block, kernel, (implementation, interpret), selection)
    if len(q) * length * scores_each > MOST_SCORES:
        # Too many masks to keep. Selection and attention are then repeated together, so that the
        # softmax's total is always that of the very keys which the backward pass sees.
        attend = jax.checkpoint(attend)
    small_places = (places[:, None] * parts + jnp.arange(parts)).ravel()
    blocks = (cut(q, 3), jax.tree.map(cut, index_queries), small_places)
    out, peak, loss = jax.lax.map(lambda block: attend(keys, *block), blocks)
    return joined(out, 3), joined(peak, 3), None if loss is None else joined(loss, 2)


def _query_block(
    kernel: Flash,
    options: tuple[str | None, Interpret],
    selection: Selection,
    keys: _Keys,
    q: Array,
    index: IndexQueries,
    place: Array,
) -> tuple[Array, Array, Array | None]:
    """`options` are for the ops that sum over heads, which choose their own kernels."""
    count, _, length = keys.documents.shape
    positions = jnp.arange(count * length).reshape(count, 1, 1, length)
    is_visible = (positions <= positions[place].mT) & (
        keys.documents[:, :, None] == keys.documents[place][..., None]
    )

    def over_key_blocks(function: Any, *arrays: Array) -> Array:
        """Gives [M, B, T, T], with zeros for the blocks that no query sees."""

        def one(block: tuple[Array, ...]) -> Array:
            def nothing(*_: Array) -> Array:
                return jnp.zeros(is_visible.shape[1:], jnp.float32)

            with repeated("seen", count + 1, of=2 * count):
                return jax.lax.cond(block[0], function, nothing, *block[1:])

        if count == 1:
            return function(*(x[0] for x in arrays))[None]
        return jax.lax.map(jax.checkpoint(one), (is_visible.any((1, 2, 3)), *arrays))

    with part("indexer"):
        index_keys = keys.for_index
        if not selection.has_loss:
            index, index_keys = jax.lax.stop_gradient((index, index_keys))
        scores = over_key_blocks(lambda block: index_scores(index, block, *options), index_keys)
    if kernel.implementation == "reference":
        out, peak, is_selected, mean = _plainly(q, keys, scores, is_visible, selection.k)
    else:
        with part("selection"):
            is_selected = kept_from("attention", select(scores, is_visible, selection.k))
        inputs = (keys.latents, keys.weights, keys.documents, is_selected)
        out, peak, log_total = latent.attend_under_mask(kernel, q, place, *inputs)
    if not selection.has_loss:
        return out, peak, None
    with part("index_loss"):
        if kernel.implementation != "reference":
            q, keys = jax.lax.stop_gradient((q, keys))

            def of_block(latents: Array) -> Array:
                k, _ = latent.expand(q.shape[1], latents, keys.weights)
                return mean_weights(q, k, log_total, *options)

            mean = over_key_blocks(of_block, keys.latents)
        mean = jnp.where(is_selected, jax.lax.stop_gradient(mean), 0)
        mean = jax.lax.pmean(mean, selection.head_axes)
        return out, peak, _divergence(mean, scores, is_selected)


def _divergence(wanted: Array, scores: Array, is_selected: Array) -> Array:
    """[M, B, T, S] -> [B, T]."""
    scores = jnp.where(is_selected, scores, 0)
    log_total = jax.nn.logsumexp(scores, (0, 3), where=is_selected, keepdims=True)
    terms = jax.scipy.special.xlogy(wanted, wanted) - wanted * (scores - log_total)
    return terms.sum((0, 3))


def _plainly(q: Array, keys: _Keys, scores: Array, is_visible: Array, k: int) -> tuple[Array, ...]:
    def whole(x: Array, axis: int) -> Array:
        return jnp.concatenate(jnp.unstack(x), axis)

    def by_block(x: Array) -> Array:
        return jnp.stack(jnp.split(x, len(scores), axis=-1))

    is_selected = reference.selected_keys(whole(scores, -1), whole(is_visible, -1), k)
    expanded, values = latent.expand(q.shape[1], whole(keys.latents, 1), keys.weights)
    weights, peak = reference.attention_weights(q, expanded, is_selected)
    out = matmul(weights, values, q.dtype).astype(q.dtype)
    return out, peak, by_block(is_selected), by_block(weights.mean(1))
