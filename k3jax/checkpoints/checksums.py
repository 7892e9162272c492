"""Checksums of arrays, computed where they lie.

Each is the sum of a hash of every value's bits and index, modulo 2^32. Such a sum is the same on
any mesh and in any order, takes one pass over each device's own shard, and sends four bytes. The
hash is one-to-one in the bits, so a change to any one value always shows.
"""

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.model.types import Arrays

# Of an array as it is, and of the same rounded to bfloat16, which is how it may be read back.
type Checksums = dict[str, list[int]]


def _mix(x: Array) -> Array:
    """MurmurHash3's finaliser."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16


def _sum_of_hashes(bits: Array) -> Array:
    for axis, size in enumerate(bits.shape):
        places = _mix(jnp.arange(size, dtype=jnp.uint32) * bits.ndim + axis + 1)
        bits += jnp.expand_dims(places, [other for other in range(bits.ndim) if other != axis])
    return _mix(bits).sum()


@jax.jit
def _both(x: Array) -> Array:
    x = jax.device_put(x, jax.memory.Space.Device)  # The momentum may be offloaded.
    bits = jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}").astype(jnp.uint32)
    rounded = bits = bits << 16 if x.dtype == jnp.bfloat16 else bits
    if x.dtype == jnp.float32:  # In integers, since a device's own cast may flush tiny values.
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16
    return jnp.stack([_sum_of_hashes(bits), _sum_of_hashes(rounded)])


def checksums(arrays: Arrays) -> Checksums:
    """Every process must call it. Arrays of one shape share a program, so little is compiled."""
    return {name: _both(x).addressable_data(0).tolist() for name, x in arrays.items()}


def find_damage(arrays: Arrays, stored: Checksums) -> list[str]:
    """The names of the arrays that are not what was saved."""
    found = checksums(arrays)
    which = {name: int(x.dtype == jnp.bfloat16) for name, x in arrays.items()}
    return [name for name, i in which.items() if found[name][i] != stored.get(name, [None] * 2)[i]]
