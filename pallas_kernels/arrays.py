"""Array helpers that the ops share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

LANES = 128  # Of a TPU's vector registers.


def lane_groups(x: Array) -> list[slice]:
    """Cuts the last axis into registers' widths. Worked one at a time, they spill less."""
    return [slice(start, start + LANES) for start in range(0, x.shape[-1], LANES)]


def ceil_div[T: (int, Array)](a: T, b: int) -> T:
    return -(-a // b)


def largest_divisor(n: int, limit: int) -> int:
    return max(d for d in range(1, max(limit, 1) + 1) if n % d == 0)


def divisor_for_cores(n: int, limit: int, cores: int) -> int:
    """The size, up to `limit`, of equal tiles of `n` that leave the busiest core the least to do.

    Of sizes that do equally well it is the largest, so with one core it is `largest_divisor`.
    """
    divisors = (d for d in range(1, max(limit, 1) + 1) if n % d == 0)
    return min(divisors, key=lambda d: (ceil_div(n // d, cores) * d, -d))


def matmul(a: Array, b: Array, dtype: jnp.dtype) -> Array:
    """Rounds the operands to `dtype` and sums in float32, alike on every device."""
    wide = jnp.promote_types(dtype, jnp.float32)
    return jnp.matmul(
        a.astype(dtype), b.astype(dtype), precision=precision(dtype), preferred_element_type=wide
    )


def matmul_transposed(a: Array, b: Array) -> Array:
    """a [M, K] times the transpose of b [N, K], in float32. A TPU needs no transpose for it."""
    contracted = (((1,), (1,)), ((), ()))
    return jax.lax.dot_general(a, b, contracted, precision(a.dtype), jnp.float32)


def precision(dtype: jnp.dtype) -> str:
    """The precision that every matmul names, so that JAX's default never applies.

    By default an accelerator rounds float32 operands. And where a user has asked for "highest",
    the TPU's kernel compiler has refused it on bfloat16 operands (jax#21408).
    """
    return "default" if jnp.dtype(dtype) == jnp.bfloat16 else "highest"


def with_precision(function: Callable[..., Any], dtype: jnp.dtype) -> Callable[..., Any]:
    """Gives `precision(dtype)` to the matmuls of a function of arrays that name none.

    A context around the call would miss its backward pass, which is traced after it has returned.
    """

    def pinned(function: Callable[..., Any], *arguments: Any) -> Any:
        with jax.default_matmul_precision(precision(dtype)):
            return function(*arguments)

    wrapped = jax.custom_vjp(lambda *arguments: pinned(function, *arguments))
    wrapped.defvjp(lambda *arguments: pinned(jax.vjp, function, *arguments), pinned)
    return wrapped


def round_to(x: Array, dtype: jnp.dtype) -> Array:
    """`astype` for values that are widened again: XLA may drop a cast that a later one undoes."""
    limits = jnp.finfo(dtype)
    return jax.lax.reduce_precision(x, limits.nexp, limits.nmant).astype(dtype)


def split_for_matmul(x: Array, dtype: jnp.dtype) -> list[Array]:
    """Parts that add up to x and, each rounded to `dtype`, still hold 16 bits of it or more."""
    return [x] if dtype == jnp.float32 else [x, x - x.astype(dtype)]


def pad_to_multiple(x: Array, multiple: int, axis: int = 1) -> Array:
    """Appends zeros, which as segment ids mark padding, up to a multiple of `multiple`."""
    return jnp.pad(x, [(0, -size % multiple * (i == axis)) for i, size in enumerate(x.shape)])
