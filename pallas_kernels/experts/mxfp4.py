"""MXFP4 matrices: 4-bit floats, with a power-of-two scale for every 32 inputs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

GROUP = 32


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


def even_and_odd_rows(weights: Packed) -> tuple[Array, Array]:
    """Each float32 [..., K / 2, M], and exact in bfloat16. Integer ops only, for Mosaic."""
    codes, scales = (x.astype(jnp.int32) for x in weights)
    factor = jnp.where(scales == 255, jnp.nan, power_of_two(scales))
    *leading, groups, columns = factor.shape
    factor = jnp.broadcast_to(factor[..., None, :], (*leading, groups, GROUP // 2, columns))

    def decode(code: Array) -> Array:
        # From 1 up, a code's three bits continue a float32's exponent and mantissa.
        size = code & 7
        bits = jnp.where(size < 2, size * (126 << 23), (size << 22) + (126 << 23))
        values = jax.lax.bitcast_convert_type(bits | (code & 8) << 28, jnp.float32)
        return values * factor.reshape(codes.shape)

    return decode(codes), decode(codes >> 4)


def unpack(weights: Packed, dtype: Any) -> Array:
    pairs = jnp.stack([x.astype(dtype) for x in even_and_odd_rows(weights)], axis=-2)
    return pairs.reshape(*pairs.shape[:-3], -1, pairs.shape[-1])
