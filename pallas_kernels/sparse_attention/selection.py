"""Which keys a query selects: exactly the k of highest score, with ties going to the earlier one.

Sorting is slow on a TPU, and `approx_max_k` is not exact there. So the k-th score is found a bit at
a time, by counting the keys that reach it. Counts add up over blocks and over devices.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

type Test = Callable[[Array, Array], Array]  # From keys' ranks and positions to booleans.


def without_negative_zero(scores: Array) -> Array:
    """The ReLU makes many exact zeros, of either sign, and they must tie."""
    return jnp.where(scores == 0, 0.0, scores)


def ranks_of(scores: Array, is_visible: Array) -> Array:
    """Unsigned integers in the order of the float32 scores. A hidden key's is 0, below them all."""
    bits = jax.lax.bitcast_convert_type(without_negative_zero(scores), jnp.uint32)
    sign = jnp.uint32(2**31)
    return jnp.where(is_visible, jnp.where(bits >= sign, ~bits, bits | sign), 0)


class Cut(NamedTuple):
    """Of the last key that each query selects: [B, T, 1]."""

    rank: Array
    position: Array

    def selects(self, ranks: Array, positions: Array) -> Array:
        is_early_tie = (ranks == self.rank) & (positions <= self.position)
        return (ranks > 0) & ((ranks > self.rank) | is_early_tie)


def find_cut(count: Callable[[Test], Array], k: int, length: int, shape: tuple[int, ...]) -> Cut:
    """`count(test)` says how many of each query's keys pass: an array of this `shape`, [B, T, 1].

    The keys' positions are below `length`.
    """

    def largest(bits: int, holds: Callable[[Array], Array]) -> Array:
        """The largest number of so many bits for which it holds. It must hold for all below."""

        def with_next_bit(found: Array, bit: Array) -> tuple[Array, None]:
            return jnp.where(holds(found | bit), found | bit, found), None

        values = jnp.array([1 << bit for bit in reversed(range(bits))], jnp.uint32)
        return jax.lax.scan(with_next_bit, jnp.zeros(shape, jnp.uint32), values)[0]

    rank = largest(32, lambda least: count(lambda ranks, _: ranks >= least) >= k)

    def leaves_room(position: Array) -> Array:
        return count(Cut(rank, position.astype(jnp.int32) - 1).selects) < k

    return Cut(rank, largest(length.bit_length(), leaves_room).astype(jnp.int32))


def select(scores: Array, is_visible: Array, k: int) -> Array:
    """Takes the scores [M, B, T, S] of M blocks of keys, and says which are selected."""
    blocks, batch, length, size = scores.shape
    if blocks * size <= k:
        return jnp.broadcast_to(is_visible, scores.shape)
    # So that every count sees the same numbers, and none a fused copy that rounds another way.
    ranks = jax.lax.optimization_barrier(ranks_of(jax.lax.stop_gradient(scores), is_visible))
    positions = jnp.arange(blocks * size).reshape(blocks, 1, 1, size)

    def count(test: Test) -> Array:
        return test(ranks, positions).sum((0, 3), jnp.int32)[..., None]

    return find_cut(count, k, blocks * size, (batch, length, 1)).selects(ranks, positions)
