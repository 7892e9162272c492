"""A grouped matmul on a TPU, through JAX's megablox kernel."""

import functools
from collections.abc import Callable

from jax import Array
from jax.experimental.pallas.ops.tpu import megablox

from pallas_kernels.arrays import (
    LANES,
    ceil_div,
    divisor_for_cores,
    pad_to_multiple,
    with_precision,
)
from pallas_kernels.devices import tpu_cores
from pallas_kernels.experts.tiles import usual_tiles
from pallas_kernels.scopes import repeated

MOST_ROWS = 512
MOST_COLUMN_BYTES = 2048


def _row_tile(rows: int) -> int:
    return min(MOST_ROWS, ceil_div(rows, LANES) * LANES)


def column_tile(size: int, most: int, cores: int = 1) -> int:
    """Whole registers that leave no remainder, if any do, in tiles that the `cores` can share."""
    if size % LANES:
        return min(size, most)
    return LANES * divisor_for_cores(size // LANES, most // LANES, cores)


@functools.cache  # The kernel is traced anew for each function that it is given.
def _tiling(itemsize: int, cores: int) -> Callable[[int, int, int], tuple[int, int, int]]:
    """Only the tiles of the last axis, n, run in parallel."""
    most = MOST_COLUMN_BYTES // itemsize
    return lambda m, k, n: (_row_tile(m), column_tile(k, most), column_tile(n, most, cores))


def megablox_matmul(x: Array, weights: Array, sizes: Array, interpret: bool) -> Array:
    """See `grouped_matmul`."""
    tiling = _tiling(x.dtype.itemsize, tpu_cores())

    def multiply(x: Array, weights: Array, sizes: Array) -> Array:
        # A tile of rows is visited once for each group that has rows in it.
        with repeated("tiles", usual_tiles(len(x), len(sizes), _row_tile(len(x)))):
            return megablox.gmm(x, weights, sizes, x.dtype, tiling, interpret=interpret)

    padded = pad_to_multiple(x, _row_tile(len(x)), axis=0)
    return with_precision(multiply, x.dtype)(padded, weights, sizes)[: len(x)]
