"""Muon's Newton-Schulz iteration, on whole matrices that the devices trade their slices for."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.parallel.sharding import Axes, innermost_first, shard_map, shards, spec_of
from pallas_kernels.arrays import largest_divisor, matmul, pad_to_multiple, round_to
from pallas_kernels.devices import target_platform

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
UPDATE_RMS = 0.2  # About that of AdamW's updates, so the two share a learning rate and decay.
CPU_CACHE_BYTES = 2**21


def orthogonalize(x: Array, dtype: jnp.dtype) -> Array:
    """Brings the singular values of each matrix in x [N, n, m] near 1, with matmuls in `dtype`."""
    count, rows, columns = x.shape
    if rows > columns:
        return orthogonalize(x.mT, dtype).mT
    at_once = largest_divisor(count, CPU_CACHE_BYTES // (4 * rows * columns))
    if target_platform() == "cpu" and at_once < count:
        parts = x.reshape(-1, at_once, rows, columns)
        return jax.lax.map(lambda part: orthogonalize(part, dtype), parts).reshape(x.shape)
    a, b, c = NEWTON_SCHULZ

    def step(_: int, x: Array) -> Array:
        gram = matmul(x, x.mT, dtype)
        return a * x + matmul(b * gram + c * matmul(gram, gram, dtype), x, dtype)

    x = x / (jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) + 1e-12)
    if dtype == jnp.float32 and columns >= 2 * rows:
        return matmul(_product_of_steps(matmul(x, x.mT, dtype)), x, dtype)
    return jax.lax.fori_loop(0, NEWTON_SCHULZ_STEPS, step, x)


def _product_of_steps(gram: Array) -> Array:
    """A step multiplies x by a polynomial of x x', so all of them can be found from that alone.

    For a wide x that takes fewer FLOPs. It squares the condition number, so it needs float32.
    """
    (a, b, c), identity = NEWTON_SCHULZ, jnp.eye(gram.shape[-1])
    times = functools.partial(matmul, dtype=gram.dtype)

    def factor_of(gram: Array) -> Array:
        return a * identity + b * gram + c * times(gram, gram)

    def step(_: int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        gram, factor, product = carry
        gram = times(times(factor, gram), factor)
        return gram, (factor := factor_of(gram)), times(factor, product)

    first = factor_of(gram)
    return jax.lax.fori_loop(1, NEWTON_SCHULZ_STEPS, step, (gram, first, first))[2]


@jax.jit(static_argnames=("heads", "dtype"))
def muon_update(momentum: Array, heads: int, dtype: str) -> Array:
    """Takes [..., in, heads * out], and treats every [in, out] block as a matrix of its own."""
    rows, columns = spec_of(momentum)[-2:]
    if heads > 1:  # The columns are split between heads, never inside one.
        heads, columns = heads // shards(columns), None
    local = functools.partial(_update_shard, heads=heads, dtype=dtype, splits=(rows, columns))
    return shard_map(local, spec_of(momentum))(momentum)


def _update_shard(momentum: Array, heads: int, dtype: str, splits: tuple[Axes, Axes]) -> Array:
    """The devices trade their slices of all the matrices for a few whole ones each, and back."""
    by_head = momentum.reshape(*momentum.shape[:-1], heads, -1).swapaxes(-2, -3)
    # They travel in the dtype that the matmuls round them to.
    blocks = round_to(by_head.reshape(-1, *by_head.shape[-2:]), jnp.dtype(dtype))
    trades = innermost_first((None, *splits))
    count = len(blocks)
    blocks = pad_to_multiple(
        blocks, math.prod(jax.lax.axis_size(name) for _, name in trades), axis=0
    )
    for axis, name in trades:
        blocks = jax.lax.all_to_all(blocks, name, 0, axis, tiled=True)
    scale = UPDATE_RMS * max(blocks.shape[1:]) ** 0.5
    blocks = round_to(orthogonalize(blocks.astype(momentum.dtype), blocks.dtype), blocks.dtype)
    for axis, name in reversed(trades):
        blocks = jax.lax.all_to_all(blocks, name, axis, 0, tiled=True)
    blocks = scale * blocks[:count].astype(momentum.dtype)
    return blocks.reshape(by_head.shape).swapaxes(-2, -3).reshape(momentum.shape)
