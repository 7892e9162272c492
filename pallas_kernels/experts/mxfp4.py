"""MXFP4 matrices: 4-bit floats, with a power-of-two scale for every 32 inputs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

GROUP = 32
LARGEST_SCALE = 252  # Above it, a group's largest value is past the range of float32.


class Packed(NamedTuple):
    """A matrix [..., K, M]. Both parts are uint8."""

    codes: Array  # [..., K / 2, M]. The low nibble is the even row.
    scales: Array  # [..., K / 32, M], as a float32's exponent bits. 255 is NaN.


def matrix_shape(weights: Array | Packed) -> tuple[int, int]:
    """(K, M)."""
    if isinstance(weights, Packed):
        return 2 * weights.codes.shape[-2], weights.codes.shape[-1]
    return weights.shape[-2], weights.shape[-1]


def power_of_two(biased: Array) -> Array:
    """2^(biased - 127). A TPU has no subnormal numbers, so 0 gives 0."""
    return jax.lax.bitcast_convert_type(biased.astype(jnp.int32) << 23, jnp.float32)


def scale_factors(scales: Array) -> Array:
    """Of scales in int32."""
    return jnp.where(scales == 255, jnp.nan, power_of_two(scales))


def decode(code: Array) -> Array:
    """The low nibble of an int32. From 1 up, its three bits continue a float32's exponent and
    mantissa."""
    size = code & 7
    bits = jnp.where(size < 2, size * (126 << 23), (size << 22) + (126 << 23))
    return jax.lax.bitcast_convert_type(bits | (code & 8) << 28, jnp.float32)


def even_and_odd_rows(weights: Packed) -> tuple[Array, Array]:
    """Each float32 [..., K / 2, M], and exact in bfloat16."""
    codes, scales = (x.astype(jnp.int32) for x in weights)
    *leading, groups, columns = scales.shape
    by_row = (*leading, groups, GROUP // 2, columns)
    factor = jnp.broadcast_to(scale_factors(scales)[..., None, :], by_row).reshape(codes.shape)
    return decode(codes) * factor, decode(codes >> 4) * factor


def row_pairs(weights: Packed) -> Array:
    """The matrix in bfloat16, as words [K / 2, M] that hold an even row and then an odd one.

    Both halves of a word are decoded by the same 13 integer ops, with the scale added to their
    exponents. That is exact for scales up to `LARGEST_SCALE`, and means nothing above it.
    """
    codes, scales = (x.astype(jnp.int32).astype(jnp.uint32) for x in weights)

    def halves(bits: int) -> Array:
        return jnp.uint32(bits * 0x10001)

    def by_row(x: Array) -> Array:
        groups, columns = x.shape
        return jnp.broadcast_to(x[:, None], (groups, GROUP // 2, columns)).reshape(codes.shape)

    half_scale = jnp.where(scales == 0, 0, scales - 1) << 7
    both = codes | (codes << 12)
    size = both & by_row(jnp.where(scales == 0, 0, halves(7)))
    # A subtraction that borrows fills the bits above with ones, which makes a mask. Size 0 takes
    # no exponent, 1 takes that of half the scale, and from 2 up the size's bits are added to that.
    exponent = by_row(half_scale | (half_scale << 16)) & (halves(0x8000) - size)
    steps = size & ((halves(0x8001) - size) >> 3)
    return (exponent + (steps << 6)) | ((both << 12) & halves(0x8000))


def unpack(weights: Packed, dtype: Any) -> Array:
    pairs = jnp.stack([x.astype(dtype) for x in even_and_odd_rows(weights)], axis=-2)
    return pairs.reshape(*pairs.shape[:-3], -1, pairs.shape[-1])
