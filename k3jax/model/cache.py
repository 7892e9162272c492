"""What decoding keeps of the tokens so far.

A sublayer may keep states of a fixed size, as KDA does, in a *slot* for each sequence. It may also
keep an entry for each token, as MLA does, in the *pool*: blocks that all such sublayers share.

The devices that share a row of the batch are a *replica*, and each has its own slots and pool.
Inside a replica no entry is held twice: the devices take a row's tokens in turn.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from k3jax.errors import require
from k3jax.model.config import ModelConfig
from k3jax.model.sublayer import KINDS, State
from k3jax.model.types import Arrays, BatchInfo, Cache, CacheIndex
from k3jax.parallel.sharding import BATCH, SEQUENCE, Axes, shards, spec
from k3jax.parallel.stripes import Pages, append_entries, attend_to_pages
from pallas_kernels.devices import is_hopper
from pallas_kernels.hopper import ROW_UNIT
from pallas_kernels.paged_attention.api import pool_dtype, pool_width

POOL = "pool"  # The states' keys are like "kda.state".


def first_pool_layers(config: ModelConfig) -> tuple[dict[str, int], int]:
    """Where the layers of each kind that keeps entries begin in the pool, and how many it has."""
    firsts, count = {}, 0
    for kind, layers in config.layers_of.items():
        if KINDS[kind].entry_width(config):
            firsts[kind], count = count, count + len(layers)
    return firsts, count


def keys_of(kind: str, cache: Cache) -> dict[str, str]:
    """The cache's key for each of a kind's states, by the kind's own name for it."""
    return {key.removeprefix(f"{kind}."): key for key in cache if key.startswith(f"{kind}.")}


def _zeros(shape: tuple[int, ...], dtype: DTypeLike, *axes: Axes) -> Array:
    """Each replica gets an array of this shape, whose axes are the layer and then the place."""
    layers, places, *rest = shape
    whole = (layers, places * shards(BATCH), *rest)
    return jnp.zeros(whole, dtype, out_sharding=spec(None, BATCH, *axes))


def _zero_states(config: ModelConfig, count: int, of: Callable[..., dict[str, State]]) -> Cache:
    return {
        f"{kind}.{name}": _zeros((len(layers), count, *state.shape), state.dtype, *state.axes)
        for kind, layers in config.layers_of.items()
        for name, state in of(KINDS[kind]).items()
    }


def empty_cache(config: ModelConfig, slots: int, blocks: int, page_size: int) -> Cache:
    """Gives each replica `slots`, and `blocks` that hold `page_size` tokens each."""
    states = _zero_states(config, slots, lambda kind: kind.states(config))
    # The prefix cache keeps snapshots of the states in the pool, so neither may be empty.
    paged, count = first_pool_layers(config)
    kinds = [*paged, *(["mla"] if config.mtp or not paged else [])]
    width = pool_width(max(KINDS[kind].entry_width(config) for kind in kinds))
    pool = _zeros(
        (max(count + config.mtp, 1), blocks, page_size, width), pool_dtype(config.dtype), SEQUENCE
    )
    return (states or {"unused": _zeros((1, slots, 1), "float32")}) | {POOL: pool}


def empty_drafts(config: ModelConfig, rows: int, length: int) -> Cache:
    """What the cache needs besides, while `rows` of each replica verify drafts."""
    return _zero_states(config, rows, lambda kind: kind.draft_states(config, length))


def commit_drafts(config: ModelConfig, cache: Cache, info: BatchInfo) -> Cache:
    """On one device, brings every state past the tokens that `info` marks as real.

    The entries of rejected drafts stay in the pool, where the next tokens overwrite them.
    """
    for kind, layers in config.layers_of.items():
        if keys := keys_of(kind, cache):

            def commit(layer: Array, own: Arrays, kind: str = kind) -> Arrays:
                return KINDS[kind].commit(own, dataclasses.replace(info, layer=layer))

            own = jax.lax.fori_loop(0, len(layers), commit, {k: cache[x] for k, x in keys.items()})
            cache = cache | {key: own[name] for name, key in keys.items()}
    return cache


def private_cache(config: ModelConfig, rows: int, capacity: int) -> tuple[Cache, CacheIndex]:
    """A slot and one page for each row, when nothing is to be shared."""
    each = rows // shards(BATCH)
    own = jnp.arange(rows) % each
    config = dataclasses.replace(config, mtp=False)
    unit = shards(SEQUENCE) * (ROW_UNIT if is_hopper() else 1)  # For its paged attention.
    cache = empty_cache(config, each, each, capacity + -capacity % unit)
    return cache, CacheIndex(jnp.zeros_like(own), own, own.reshape(-1, 1))


def _index_for(name: str, cache: Arrays, info: BatchInfo) -> CacheIndex:
    require(info.is_cached, "There is no cache in training; use states only if info.is_cached.")
    require(name in cache, f"There is no state {name!r}; the class's states(config) must have it.")
    assert info.cache_index
    return info.cache_index


def read_state(cache: Arrays, name: str, info: BatchInfo) -> Array:
    """The rows' states [B, ...]. A new row gets zeros, even if its slot was left with a NaN."""
    index = _index_for(name, cache, info)
    rows = cache[name].at[info.layer, index.slots].get(mode="clip")
    return jnp.where(jnp.expand_dims(index.cached > 0, range(1, rows.ndim)), rows, 0)


def write_states(cache: Arrays, states: Arrays, info: BatchInfo) -> Arrays:
    """The cache with these states [B, ...] in it, for the rows that have a new token."""
    require(
        not info.has_drafts,
        f"The states {sorted(states)} cannot be rolled back past a rejected draft, so this model "
        "cannot speculate; leave `speculate` unset.",
    )
    written = {}
    for name, rows in states.items():
        index = _index_for(name, cache, info)
        assert info.segment_ids is not None
        slots = jnp.where(info.segment_ids.any(1), index.slots, cache[name].shape[1])
        written[name] = cache[name].at[info.layer, slots].set(rows, mode="drop")
    return cache | written


def attend_to_entries(
    q: Array, entries: Array, value_size: int, info: BatchInfo, cache: Arrays
) -> tuple[Array, Arrays]:
    """Appends `entries` [B, T, W] to the rows' pages, and has q [B, T, H, W] attend to them all.

    An entry is every head's key, and its first `value_size` channels are every head's value.
    Returns the output [B, T, H, value_size] and the new cache.
    """
    pages = append(entries, info, cache)
    return attend_to_pages(q, pages, value_size, **info.kernel_options), cache | {POOL: pages.pool}


def append(entries: Array, info: BatchInfo, cache: Arrays) -> Pages:
    """Writes `entries` [B, T, W] to the rows' pages. The result holds the new pool."""
    require(
        POOL in cache and entries.shape[-1] <= cache[POOL].shape[-1],
        f"This sublayer caches {entries.shape[-1]} values for each token; its class's "
        "entry_width(config) must return that number.",
    )
    assert info.cache_index
    positions = jnp.where(info.real(entries), info.positions(entries), -1)
    layer, table = jnp.asarray(info.pool_layer), info.cache_index.pages
    pool = append_entries(cache[POOL], layer, table, entries, positions)
    return Pages(pool, layer, table, positions)
