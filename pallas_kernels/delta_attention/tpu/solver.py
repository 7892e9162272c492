"""Inverts a chunk's triangular system.

Blocks of 8 on the diagonal are solved by substitution, and then merged in pairs by matmuls. Neither
has the large cancelling terms of a power series. Blocks of n rows are held folded, side by side in
[G, n, C], so that the vector unit's lanes are full and the matmuls have few rows.
"""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.delta_attention.tpu.registers import (
    CHUNK,
    indices,
    keep,
    operand,
    short_matmul,
    stack_rows,
)
from pallas_kernels.delta_attention.tpu.stagger import Stages

SMALLEST_BLOCK = 8


def _fold(x: Array, size: int, blocks: range, below: int) -> Array:
    """From each of these columns of blocks, takes the one `below` blocks under the diagonal."""
    column = indices(size)[1] // size
    folded = jnp.zeros_like(x[:, :size])
    for i in blocks:
        start = (i + below) * size
        folded = jnp.where(column == i, x[:, start : start + size], folded)
    return folded


def _unfold(x: Array, below: int, dtype: jnp.dtype) -> Array:
    """Undoes `_fold` for the even blocks: [G, C, C], with zeros elsewhere."""
    size = x.shape[1]
    column = indices(size)[1] // size
    if size % 16 == 0:
        x = operand(x, dtype)
    blocks = [
        keep(column == i - below, x) if i % 2 == below else jnp.zeros_like(x)
        for i in range(CHUNK // size)
    ]
    return stack_rows(blocks)


def _substitute(n: Array, beta: Array) -> Array:
    """Solves folded blocks n [G, 8, C] in float32."""
    t, lane = indices(SMALLEST_BLOCK)
    s = lane % SMALLEST_BLOCK

    def spread(x: Array, column: Array | int) -> Array:
        """Fills each block with one of its columns."""
        index = jnp.concatenate([lane - s + column] * len(x))
        rows = jnp.take_along_axis(x.reshape(-1, CHUNK), index, axis=1, mode="promise_in_bounds")
        return rows.reshape(x.shape)

    beta = jnp.broadcast_to(beta, n.shape)
    solver, lower = keep(t == s, beta), keep(s < t, n) * spread(beta, t)
    for j in range(SMALLEST_BLOCK - 1):
        solver -= spread(lower, j) * solver[:, j : j + 1]
    return solver


def solve(n: Array, beta: Array, dtype: jnp.dtype) -> Stages[Array]:
    """Returns (I + beta N)^-1 beta from N [G, C, C] and beta [G, 1, C]. Reads only N's s < t."""
    size = SMALLEST_BLOCK
    solver = _substitute(_fold(n, size, range(CHUNK // size), below=0), beta)
    while size < CHUNK:
        yield
        between = _fold(n, size, range(0, CHUNK // size, 2), below=1)
        right = short_matmul(between, _unfold(solver, 0, dtype), dtype)
        yield
        corner = short_matmul(solver, _unfold(right, 1, dtype), dtype)
        even = indices(size)[1] // size % 2 == 0
        solver = stack_rows([keep(even, solver), jnp.where(even, -corner, solver)])
        size *= 2
    return operand(solver, dtype)
