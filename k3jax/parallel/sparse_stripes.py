"""Sparse attention to a paged cache that is striped as in stripes.py.

An entry begins with the token's index key. Each device scores the keys that it holds, and the
devices agree on each query's cut, so the selection is the same on every mesh.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.parallel.sharding import SEQUENCE, all_gather, own_shard, sum_over_shards
from k3jax.parallel.stripes import Blocks, Pages, attend_to_expanded_pages, merge_stripes
from pallas_kernels.arrays import ceil_div, matmul
from pallas_kernels.devices import target_platform
from pallas_kernels.scopes import part
from pallas_kernels.softmax_attention.ranges import MASKED
from pallas_kernels.sparse_attention.scores import IndexQueries, by_query_blocks, index_scores
from pallas_kernels.sparse_attention.selection import (
    Cut,
    Test,
    find_cut,
    ranks_of,
    without_negative_zero,
)

# The index keys of a row that a device scores at once, for a few queries.
SCORED_TOKENS, CPU_SCORED_TOKENS = 2**14, 2048


def _scores(
    index: IndexQueries, blocks: Blocks, block: Array, **options: Any
) -> tuple[Array, Array]:
    """The scores [B, T, S] of this device's keys in one block, and which of them are visible."""
    bits = blocks.read(block, 0, index.heads.shape[-1])
    scores = index_scores(index, jax.lax.bitcast_convert_type(bits, index.heads.dtype), **options)
    return scores, blocks.own_positions(block) <= blocks.pages.positions[..., None]


def _best_entries(index: IndexQueries, k: int, pages: Pages) -> tuple[Array, Array]:
    """This device's best k for each query, by their number among its own entries [B, T, k], and
    which of them are among the best k of all the devices'."""
    stripe, stripes = own_shard(SEQUENCE)
    most = CPU_SCORED_TOKENS if target_platform() == "cpu" else SCORED_TOKENS
    blocks = Blocks.of(pages, most)
    own_k = min(k, blocks.capacity * blocks.size)

    def add(block: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        scores, is_visible = _scores(index, blocks, block, implementation="xla")
        scores = jnp.where(is_visible, without_negative_zero(scores), -jnp.inf)
        # Of equal values `top_k` takes the first, and the earlier blocks' come first.
        scores, places = jax.lax.top_k(jnp.concatenate([best[0], scores], axis=-1), own_k)
        earlier = jnp.take_along_axis(best[1], places, axis=-1, mode="clip")
        return scores, jnp.where(places < own_k, earlier, block * blocks.size + places - own_k)

    shape = (*pages.positions.shape, own_k)
    nothing = jnp.full(shape, -jnp.inf), jnp.zeros(shape, jnp.int32)
    used = ceil_div(pages.positions.max() + 1, blocks.size * stripes)
    scores, numbers = jax.lax.fori_loop(0, used, add, nothing)
    ranks, positions = ranks_of(scores, scores > -jnp.inf), numbers * stripes + stripe
    if stripes * own_k <= k:
        return numbers, ranks > 0
    every = (all_gather(x, SEQUENCE, axis=2) for x in (~ranks, positions))
    inverted, position = (x[..., k - 1 : k] for x in jax.lax.sort(tuple(every), num_keys=2))
    return numbers, Cut(~inverted, position).selects(ranks, positions)


@part("cached_entries")
def attend_to_selected_entries(
    q: Array, index: IndexQueries, k: int, pages: Pages, value_size: int
) -> Array:
    """`attend_to_pages` for a few tokens. Of the latents it reads only those that they select."""
    (_, _, size, _), width = pages.pool.shape, q.shape[-1]
    first = index.heads.shape[-1]

    def attend(queries: tuple[Array, Array, Array]) -> Array:
        q, numbers, is_selected = queries
        page = jnp.take_along_axis(pages.table[:, None], numbers // size, axis=2, mode="clip")
        bits = pages.pool.at[pages.layer, page, numbers % size].get(mode="clip")
        bits = jnp.where(is_selected[..., None], bits[..., first : first + width], 0)
        entries = jax.lax.bitcast_convert_type(bits, q.dtype)
        logits = jnp.where(is_selected[:, :, None], matmul(q, entries.mT, q.dtype), MASKED)
        log_total = jax.nn.logsumexp(logits, -1, keepdims=True)
        out = matmul(jnp.exp(logits - log_total), entries[..., :value_size], q.dtype)
        return jnp.concatenate([out, log_total], axis=-1)

    every = all_gather(q, "tensor", axis=2)
    numbers, is_selected = _best_entries(index, k, pages)
    held = numbers.shape[-1] * (every.shape[2] + width) // 4  # It need not be as thrifty as that.
    results = by_query_blocks(attend, (every, numbers, is_selected), held)
    return merge_stripes(results[..., :-1], results[..., -1]).astype(q.dtype)


def attend_to_selected_pages(
    q: Array,
    index: IndexQueries,
    k: int,
    pages: Pages,
    weights: tuple[Array, Array],
    **kernel_options: Any,
) -> Array:
    """`attend_to_expanded_pages` under a mask, for a chunk of a prompt."""
    blocks, (_, stripes) = Blocks.for_expanding(pages), own_shard(SEQUENCE)
    shape, used = pages.positions.shape, blocks.in_use()

    def rank(block: Array, ranks: Array) -> Array:
        return ranks.at[block].set(ranks_of(*_scores(index, blocks, block, **kernel_options)))

    with part("indexer"):
        room = jnp.empty((blocks.capacity, *shape, blocks.size), jnp.uint32)
        ranks = jax.lax.fori_loop(0, used, rank, room)

    def passing(test: Test, block: Array) -> Array:
        return test(ranks[block], blocks.own_positions(block))

    def count(test: Test) -> Array:
        def add(block: Array, total: Array) -> Array:
            return total + passing(test, block).sum(-1, jnp.int32, keepdims=True)

        own = jax.lax.fori_loop(0, used, add, jnp.zeros((*shape, 1), jnp.int32))
        return sum_over_shards(own, SEQUENCE)

    with part("selection"):
        cut = find_cut(count, k, blocks.capacity * blocks.size * stripes, (*shape, 1))
    mask_of, first = functools.partial(passing, cut.selects), index.heads.shape[-1]
    return attend_to_expanded_pages(q, pages, weights, first, mask_of, **kernel_options)
