"""Attention to a paged cache whose tokens are dealt out in turn to the devices of a replica.

All of this runs inside `per_shard`, on a pool [L, blocks, S, W] that holds this device's S tokens
of each page.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.parallel.sharding import (
    SEQUENCE,
    all_gather,
    max_over_shards,
    own_shard,
    reduce_scatter,
    sum_over_shards,
)
from pallas_kernels.arrays import pad_to_multiple
from pallas_kernels.paged_attention.api import paged_attention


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


def attend_to_pages(
    q: Array,
    pool: Array,
    layer: Array,
    pages: Array,
    positions: Array,
    value_size: int,
    **kernel_options: Any,
) -> Array:
    """Maps this device's heads of q [B, T, H, W], at `positions` [B, T], to [B, T, H, V]."""
    stripe, stripes = own_shard(SEQUENCE)
    width = pool.shape[-1]
    every = pad_to_multiple(all_gather(q, "tensor", axis=2), width, axis=3)
    batch, length, heads, _ = every.shape
    out, log_total = paged_attention(
        every.reshape(batch, -1, width),
        pool,
        layer,
        pages,
        jnp.repeat((positions - stripe) // stripes + 1, heads, axis=1).clip(0),
        value_size,
        **kernel_options,
    )
    if stripes > 1:
        weight = jnp.exp(log_total - max_over_shards(log_total, SEQUENCE))
        out *= (weight / sum_over_shards(weight, SEQUENCE))[..., None]
    out = reduce_scatter(out.reshape(batch, length, heads, -1), "tensor", axis=2)
    return sum_over_shards(out, "context").astype(q.dtype)
