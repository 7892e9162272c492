"""What decoding keeps of the tokens so far, and how a batch's rows find their part of it.

The devices that share a row of the batch are a *lane*. Each lane has its own slots, for KDA's
states, and its own pool of blocks, for MLA's latents. Inside a lane, nothing of MLA's is held
twice: the devices take a row's tokens in turn.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from k3jax.model.config import ModelConfig
from k3jax.parallel.sharding import BATCH, SEQUENCE, shards, spec
from pallas_kernels.paged_attention.api import pool_dtype, pool_width

type Cache = dict[str, Array]  # Each array's axes begin with the layer, then the slot or block.


class CacheIndex(NamedTuple):
    """Slots and blocks are numbered within their lane."""

    cached: Array  # [B]: how many of the row's tokens are in the cache. With 0, it starts afresh.
    slots: Array  # [B]. A row with no new token writes nothing, so its slot may be any.
    pages: Array  # [B, P]: the blocks that hold its latents, in order.


def empty_cache(config: ModelConfig, slots: int, blocks: int, page_size: int) -> Cache:
    """Gives each lane `slots`, and `blocks` that hold `page_size` tokens each."""
    heads, size = config.kda_heads, config.kda_head_size
    # A kind of layer that the model lacks is given one, so that no array is empty.
    kda, mla = (max(config.layers.count(letter), 1) for letter in "KM")
    width = pool_width(config.kv_rank + config.shared_key_size)
    slots, blocks = slots * shards(BATCH), blocks * shards(BATCH)

    def zeros(shape: tuple[int, ...], dtype: Any, *axes: Any) -> Array:
        return jnp.zeros(shape, dtype, out_sharding=spec(None, BATCH, *axes))

    if "K" not in config.layers:
        heads, size = shards("tensor"), 1
    history = (kda, slots, 3 * (config.conv_size - 1), heads * size)
    return {
        "state": zeros((kda, slots, heads, size, size), "float32", "tensor"),
        "history": zeros(history, config.dtype, None, "tensor"),
        "pool": zeros((mla, blocks, page_size, width), pool_dtype(config.dtype), SEQUENCE),
    }


def private_cache(config: ModelConfig, rows: int, capacity: int) -> tuple[Cache, CacheIndex]:
    """A slot and one page for each row, when nothing is to be shared."""
    each = rows // shards(BATCH)
    own = jnp.arange(rows) % each
    cache = empty_cache(config, each, each, capacity + -capacity % shards(SEQUENCE))
    return cache, CacheIndex(jnp.zeros_like(own), own, own.reshape(-1, 1))


def read_slots(stack: Array, layer: Array, places: CacheIndex) -> Array:
    """[L, slots, ...] -> [B, ...]. A new row gets zeros, even if its slot was left with a NaN."""
    rows = stack.at[layer, places.slots].get(mode="clip")
    return jnp.where(jnp.expand_dims(places.cached > 0, range(1, rows.ndim)), rows, 0)


def write_slots(
    stack: Array, layer: Array, places: CacheIndex, rows: Array, active: Array
) -> Array:
    slots = jnp.where(active, places.slots, stack.shape[1])
    return stack.at[layer, slots].set(rows, mode="drop")
