"""Attention to a paged cache whose tokens are dealt out in turn to the devices of a replica.

All of this runs inside `per_shard`, on a pool [L, blocks, S, W] that holds this device's S tokens
of each page.
"""

from typing import Any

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
from pallas_kernels.arrays import largest_divisor, pad_to_multiple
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
    visible = jnp.repeat((positions - stripe) // stripes + 1, heads, axis=1).clip(0)
    every = every.reshape(batch, -1, width)
    with part("cached_entries"):
        out, log_total = paged_attention(
            every, pool, layer, pages, visible, value_size, **kernel_options
        )
    if stripes > 1:
        weight = jnp.exp(log_total - max_over_shards(log_total, SEQUENCE))
        out *= (weight / sum_over_shards(weight, SEQUENCE))[..., None]
    out = reduce_scatter(out.reshape(batch, length, heads, -1), "tensor", axis=2)
    return sum_over_shards(out, "context").astype(q.dtype)


def attend_to_expanded_pages(
    q: Array,
    pool: Array,
    layer: Array,
    pages: Array,
    positions: Array,
    weights: tuple[Array, Array],
    **kernel_options: Any,
) -> Array:
    """The same by `prefill_attention`. The devices trade latents here, and not queries."""
    stripes, (_, _, size, width) = own_shard(SEQUENCE)[1], pool.shape
    (rank, keys), (heads, query_size) = weights[0].shape, q.shape[2:]
    channels = rank + query_size - keys // heads  # The latent's, and the shared key's.
    most = CPU_EXPANDED_TOKENS if target_platform() == "cpu" else EXPANDED_TOKENS
    piece_size = largest_divisor(size, most // stripes)
    count = min(max(most // (piece_size * stripes), 1), pages.shape[1] * size // piece_size)

    def latents(block: Array) -> Array:
        def read(pages: Array, piece: Array) -> Array:
            page, start = divmod(piece * piece_size, size)
            corner = (layer, pages.at[page].get(mode="clip"), start, 0)
            bits = jax.lax.dynamic_slice(pool, corner, (1, 1, piece_size, width))
            return bits[0, 0, :, :channels]

        pieces = block * count + jnp.arange(count)
        own = jax.vmap(jax.vmap(read, (None, 0)), (0, None))(pages, pieces)
        bits = all_gather(own[..., None, :], SEQUENCE, axis=3).reshape(len(q), -1, channels)
        return jax.lax.bitcast_convert_type(bits, q.dtype)

    # Every replica takes part in every gather.
    blocks = max_over_shards(positions.max(), BATCH) // (count * piece_size * stripes) + 1
    return prefill_attention(q, positions, latents, blocks, weights, **kernel_options)
