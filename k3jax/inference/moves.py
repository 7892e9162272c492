"""The programs that copy blocks and states. Each acts on one replica, and leaves the others alone.

Their `order` is the replica, then a `Move`'s source, then its target.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.model.cache import POOL
from k3jax.model.types import Cache
from k3jax.parallel.sharding import BATCH, own_shard, per_shard, row_major


def _states(cache: Cache) -> list[str]:
    return sorted(cache.keys() - {POOL})


def _to_words(x: Array, word: Any) -> Array:
    """The bits of x, flat. A TPU would pad an axis of two halves to 128, so they are kept apart."""
    bits = jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    parts = [bits] if bits.dtype == word else [bits >> 16, bits & 0xFFFF]
    return jnp.concatenate([part.astype(word).ravel() for part in parts])


def _from_words(words: Array, like: Array) -> Array:
    parts = words.reshape(-1, *like.shape)
    bits = parts[0] if len(parts) == 1 else parts[0].astype(jnp.uint32) << 16 | parts[1]
    return jax.lax.bitcast_convert_type(bits, like.dtype)


def _one(stack: Array, index: Any) -> Array:
    return row_major(jax.lax.dynamic_index_in_dim(stack, index, axis=1))


def _with_one(stack: Array, index: Array, new: Array, is_own: Any) -> Array:
    """A loop of one trip or none: unlike a conditional, it updates the stack in place."""
    new = row_major(jax.lax.optimization_barrier(new))

    def put(_: Array, stack: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(stack, new, index, axis=1)

    return jax.lax.fori_loop(0, jnp.int32(is_own), put, stack)


def _in_replica(function: Callable[..., Cache], cache: Cache, order: Array, *rest: Array) -> Cache:
    def local(_: None, cache: Cache, order: Array, *rest: Array) -> tuple[Cache, None]:
        return cache | function(cache, order[0] == own_shard(BATCH)[0], order[1:], *rest), None

    return per_shard(local, None, cache, order, *rest)[0]


def copy(cache: Cache, order: Array) -> Cache:
    def local(cache: Cache, is_own: Array, blocks: Array) -> Cache:
        return {POOL: _with_one(cache[POOL], blocks[1], _one(cache[POOL], blocks[0]), is_own)}

    return _in_replica(local, cache, order)


def save(cache: Cache, order: Array) -> Cache:
    def local(cache: Cache, is_own: Array, places: Array) -> Cache:
        pool, slot, blocks = cache[POOL], places[0], places[1:]
        words = jnp.concatenate(
            [_to_words(_one(cache[x], slot), pool.dtype) for x in _states(cache)]
        )
        shape = (len(blocks), *_one(pool, 0).shape)
        parts = jnp.pad(words, (0, math.prod(shape) - len(words))).reshape(shape)

        def put(i: Array, pool: Array) -> Array:
            return jax.lax.dynamic_update_index_in_dim(pool, row_major(parts[i]), blocks[i], axis=1)

        return {POOL: jax.lax.fori_loop(0, is_own * len(blocks), put, pool)}

    return _in_replica(local, cache, order)


def restore(cache: Cache, order: Array) -> Cache:
    def local(cache: Cache, is_own: Array, places: Array) -> Cache:
        pool, blocks, slot = cache[POOL], places[:-1], places[-1]
        words, new = jax.lax.map(lambda block: _one(pool, block), blocks).ravel(), {}
        for name in _states(cache):
            like = _one(cache[name], slot)
            own, words = jnp.split(words, [like.size * like.itemsize // pool.itemsize])
            new[name] = _with_one(cache[name], slot, _from_words(own, like), is_own)
        return new

    return _in_replica(local, cache, order)


def read_block(cache: Cache, order: Array) -> Array:
    """That block of every replica."""

    def local(_: None, pool: Array, order: Array) -> tuple[Array, None]:
        return _one(pool, order[1]), None

    return per_shard(local, None, cache[POOL], order)[0]


def write_block(cache: Cache, order: Array, data: Array) -> Cache:
    """`data` is shaped as `read_block` gives it."""

    def local(cache: Cache, is_own: Array, blocks: Array, data: Array) -> Cache:
        return {POOL: _with_one(cache[POOL], blocks[1], data, is_own)}

    return _in_replica(local, cache, order, data)
