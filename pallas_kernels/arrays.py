"""Array helpers that the ops share."""

import jax.numpy as jnp
from jax import Array

LANES = 128  # Of a TPU's vector registers.


def lane_groups(x: Array) -> list[slice]:
    """Cuts the last axis into registers' widths. Worked one at a time, they spill less."""
    return [slice(start, start + LANES) for start in range(0, x.shape[-1], LANES)]


def largest_divisor(n: int, limit: int) -> int:
    return max(d for d in range(1, max(limit, 1) + 1) if n % d == 0)


def matmul(a: Array, b: Array, dtype: jnp.dtype) -> Array:
    """Rounds the operands to `dtype` and sums in float32, alike on every device."""
    wide = jnp.promote_types(dtype, jnp.float32)
    return jnp.matmul(
        a.astype(dtype), b.astype(dtype), precision=precision(dtype), preferred_element_type=wide
    )


def precision(dtype: jnp.dtype) -> str | None:
    """Stops accelerators from rounding float32 operands, as they do by default."""
    return None if dtype == jnp.bfloat16 else "highest"


def split_for_matmul(x: Array, dtype: jnp.dtype) -> list[Array]:
    """Parts that add up to x and, each rounded to `dtype`, still hold 16 bits of it or more."""
    return [x] if dtype == jnp.float32 else [x, x - x.astype(dtype)]


def pad_to_multiple(x: Array, multiple: int, axis: int = 1) -> Array:
    """Appends zeros, which as segment ids mark padding, up to a multiple of `multiple`."""
    return jnp.pad(x, [(0, -size % multiple * (i == axis)) for i, size in enumerate(x.shape)])
