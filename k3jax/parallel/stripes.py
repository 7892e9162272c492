"""Attention to a paged cache whose tokens are dealt out in turn to the devices of a replica.

All of this runs inside `per_shard`, on a pool [L, blocks, S, W] that holds this device's S tokens
of each page.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.parallel.sharding import (
    BATCH,
    SEQUENCE,
    all_gather,
    max_over_shards,
    own_shard,
    reduce_scatter,
    sum_over_shards,
)
from pallas_kernels.arrays import ceil_div, largest_divisor, pad_to_multiple
from pallas_kernels.devices import target_platform
from pallas_kernels.paged_attention.api import paged_attention
from pallas_kernels.scopes import part
from pallas_kernels.softmax_attention.latent import prefill_attention

# The cached tokens of a row whose keys and values exist at once, in a prefill that expands them.
EXPANDED_TOKENS, CPU_EXPANDED_TOKENS = 4096, 512


def append_entries(
    pool: Array, layer: Array, pages: Array, entries: Array, positions: Array
) -> Array:
    """Writes those of `entries` [B, T, W] that are this device's. A position of -1 is padding."""
    stripe, stripes = own_shard(SEQUENCE)
    _, blocks, size, width = pool.shape
    page, offset = divmod(positions // stripes, size)
    block = jnp.take_along_axis(pages, page, axis=1, mode="clip")
    block = jnp.where((positions >= 0) & (positions % stripes == stripe), block, blocks)
    bits = jax.lax.bitcast_convert_type(pad_to_multiple(entries, width, axis=2), pool.dtype)
    return pool.at[layer, block, offset].set(bits, mode="drop")


class Pages(NamedTuple):
    """Where the past of a batch's queries lies."""

    pool: Array
    layer: Array
    table: Array  # [B, P]: each row's pages, in order.
    positions: Array  # [B, T]: each query sees the tokens up to here. -1 is padding.


def attend_to_pages(q: Array, pages: Pages, value_size: int, **kernel_options: Any) -> Array:
    """Maps this device's heads of q [B, T, H, W] to [B, T, H, V]."""
    stripe, stripes = own_shard(SEQUENCE)
    width = pages.pool.shape[-1]
    every = pad_to_multiple(all_gather(q, "tensor", axis=2), width, axis=3)
    batch, length, heads, _ = every.shape
    visible = jnp.repeat((pages.positions - stripe) // stripes + 1, heads, axis=1).clip(0)
    every = every.reshape(batch, -1, width)
    with part("cached_entries"):
        out, log_total = paged_attention(every, *pages[:3], visible, value_size, **kernel_options)
    shape = (batch, length, heads)
    return merge_stripes(out.reshape(*shape, -1), log_total.reshape(shape)).astype(q.dtype)


def merge_stripes(out: Array, log_total: Array) -> Array:
    """From all heads' attention [B, T, H, V] to this device's tokens, to its heads' to them all."""
    if own_shard(SEQUENCE)[1] > 1:
        weight = jnp.exp(log_total - max_over_shards(log_total, SEQUENCE))
        out *= (weight / sum_over_shards(weight, SEQUENCE))[..., None]
    return sum_over_shards(reduce_scatter(out, "tensor", axis=2), "context")


class Blocks(NamedTuple):
    """Cuts a device's entries of each row into blocks, of pieces that are pages or parts of one."""

    pages: Pages
    piece_size: int
    pieces: int  # In a block.

    @classmethod
    def of(cls, pages: Pages, most: int) -> "Blocks":
        page_size = pages.pool.shape[2]
        piece_size = largest_divisor(page_size, most)
        every = pages.table.shape[1] * page_size // piece_size
        return cls(pages, piece_size, min(max(most // piece_size, 1), every))

    @classmethod
    def for_expanding(cls, pages: Pages) -> "Blocks":
        most = CPU_EXPANDED_TOKENS if target_platform() == "cpu" else EXPANDED_TOKENS
        return cls.of(pages, most // own_shard(SEQUENCE)[1])

    @property
    def size(self) -> int:
        return self.pieces * self.piece_size

    @property
    def capacity(self) -> int:
        """How many blocks the longest row could have."""
        return ceil_div(self.pages.table.shape[1] * self.pages.pool.shape[2], self.size)

    def in_use(self) -> Array:
        """The same on every replica, since all of them take part in every gather."""
        latest = max_over_shards(self.pages.positions.max(), BATCH)
        return latest // (self.size * own_shard(SEQUENCE)[1]) + 1

    def own_positions(self, block: Array) -> Array:
        stripe, stripes = own_shard(SEQUENCE)
        return (block * self.size + jnp.arange(self.size)) * stripes + stripe

    def read(self, block: Array, first: int, channels: int) -> Array:
        """The bits [B, S, channels] of a block's entries, from the channel `first` on."""
        pool, layer, table, _ = self.pages

        def piece(pages: Array, number: Array) -> Array:
            page, start = divmod(number * self.piece_size, pool.shape[2])
            corner = (layer, pages.at[page].get(mode="clip"), start, first)
            return jax.lax.dynamic_slice(pool, corner, (1, 1, self.piece_size, channels))

        numbers = block * self.pieces + jnp.arange(self.pieces)
        bits = jax.vmap(jax.vmap(piece, (None, 0)), (0, None))(table, numbers)
        return bits.reshape(len(table), self.size, channels)


def _in_token_order(x: Array, axis: int) -> Array:
    """All the devices' tokens, from each one's own along this axis."""
    every = all_gather(jnp.expand_dims(x, axis + 1), SEQUENCE, axis + 1)
    return every.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])


def attend_to_expanded_pages(
    q: Array,
    pages: Pages,
    weights: tuple[Array, Array],
    first_channel: int = 0,
    own_mask: Callable[[Array], Array] | None = None,
    **kernel_options: Any,
) -> Array:
    """The same by `prefill_attention`. The devices trade latents here, and not queries.

    `own_mask` says which of this device's entries in a block each query may see: [B, T, S].
    """
    (rank, keys), (heads, query_size) = weights[0].shape, q.shape[2:]
    channels = rank + query_size - keys // heads  # The latent's, and the shared key's.
    blocks = Blocks.for_expanding(pages)

    def read(block: Array) -> tuple[Array, Array | None]:
        bits = _in_token_order(blocks.read(block, first_channel, channels), axis=1)
        mask = _in_token_order(own_mask(block), axis=2) if own_mask else None
        return jax.lax.bitcast_convert_type(bits, q.dtype), mask

    return prefill_attention(q, pages.positions, read, blocks.in_use(), weights, **kernel_options)
