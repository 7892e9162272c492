"""A grouped matmul on a TPU, through JAX's megablox kernel."""

import functools
from typing import Any

from jax import Array
from jax.experimental.pallas.ops.tpu import megablox

from pallas_kernels.arrays import LANES, pad_to_multiple

MOST_ROWS = 512
MOST_COLUMNS = 1024


def _row_tile(rows: int) -> int:
    return min(MOST_ROWS, -(-rows // LANES) * LANES)


def _column_tile(size: int, most: int) -> int:
    """The widest that leaves no remainder, if any does."""
    return max((n for n in range(LANES, most + 1, LANES) if size % n == 0), default=min(size, most))


def _tiling(most: int, m: int, k: int, n: int) -> tuple[int, int, int]:
    return _row_tile(m), _column_tile(k, most), _column_tile(n, most)


# By the operands' bytes. Built once, because the kernel is traced anew for each function.
_TILINGS: dict[int, Any] = {
    size: functools.partial(_tiling, MOST_COLUMNS * 2 // size) for size in (2, 4)
}


def megablox_matmul(x: Array, weights: Array, sizes: Array, interpret: bool) -> Array:
    """See `grouped_matmul`."""
    padded = pad_to_multiple(x, _row_tile(len(x)), axis=0)
    tiling = _TILINGS[x.dtype.itemsize]
    return megablox.gmm(padded, weights, sizes, x.dtype, tiling, interpret=interpret)[: len(x)]
