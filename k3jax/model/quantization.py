"""Rounding to the Open Compute Project's MX formats: 32 small floats that share a power of two."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.experts.mxfp4 import GROUP, Packed, power_of_two, unpack


def _exponent(x: Array) -> Array:
    """Of a float32, with its bias of 127."""
    return jax.lax.bitcast_convert_type(x, jnp.int32) >> 23 & 255


def _scaled(groups: Array, axis: int, top: int) -> tuple[Array, Array]:
    """Brings each group's largest into [2^top, 2^(top + 1)). Returns the scales' exponents too."""
    exponent = _exponent(jnp.abs(groups).max(axis, keepdims=True))
    scale = jnp.where(exponent == 255, 255, jnp.maximum(exponent - top, 1))
    return groups * power_of_two(jnp.maximum(254 - scale, 0)), scale


def _steps(size: Array, mantissa_bits: int, least_exponent: int) -> tuple[Array, Array]:
    """The nearest small float, with ties to even, as a count of steps and a step's exponent."""
    step = jnp.maximum(_exponent(size), 127 + least_exponent) - mantissa_bits
    return jnp.round(size * power_of_two(254 - step)), step


def pack(weights: Array) -> Packed:
    """[..., K, M] to MXFP4. Going by way of bfloat16 gives one result for either dtype."""
    rounded = jax.lax.reduce_precision(weights.astype(jnp.float32), 8, 7)
    *leading, _, columns = weights.shape
    values, scales = _scaled(rounded.reshape(*leading, -1, GROUP, columns), axis=-2, top=2)
    count, step = _steps(jnp.minimum(jnp.abs(values), 6), mantissa_bits=1, least_exponent=0)
    codes = (count.astype(jnp.int32) + 2 * (step - 126)) & 7 | 8 * jnp.signbit(values)
    even, odd = jnp.unstack(codes.reshape(*leading, -1, 2, columns), axis=-2)
    return Packed((even | odd << 4).astype(jnp.uint8), scales[..., 0, :].astype(jnp.uint8))


@jax.custom_jvp
def as_mxfp4(weights: Array) -> Array:
    """Exactly what an export holds. The gradient passes straight through."""
    return unpack(pack(weights), weights.dtype)


@jax.custom_jvp
def as_mxfp8(x: Array) -> Array:
    """Rounds [..., K] to E4M3. The gradient passes straight through."""
    values, scales = _scaled(x.astype(jnp.float32).reshape(*x.shape[:-1], -1, GROUP), -1, top=8)
    count, step = _steps(jnp.minimum(jnp.abs(values), 448), mantissa_bits=3, least_exponent=-6)
    rounded = jnp.copysign(count * power_of_two(step), values) * power_of_two(scales)
    return rounded.reshape(x.shape).astype(x.dtype)


as_mxfp4.defjvps(lambda tangent, *_: tangent)
as_mxfp8.defjvps(lambda tangent, *_: tangent)
