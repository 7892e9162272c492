"""A grouped matmul on a TPU, through JAX's megablox kernel."""

import functools
from collections.abc import Callable

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu import megablox

from pallas_kernels.arrays import (
    LANES,
    ceil_div,
    divisor_for_cores,
    pad_to_multiple,
    with_precision,
)
from pallas_kernels.devices import tpu_cores
from pallas_kernels.scopes import repeated

MOST_ROWS = 512
MOST_COLUMN_BYTES = 2048


def _row_tile(rows: int, groups: int) -> int:
    """Every group pays for all the rows of each tile that it touches, and each visit to a tile
    reads the group's matrix. About an average group is the balance between the two."""
    return min(MOST_ROWS, max(LANES, pl.next_power_of_2(ceil_div(rows, groups))))


def column_tile(size: int, most: int, cores: int = 1) -> int:
    """Whole registers that leave no remainder, if any do, in tiles that the `cores` can share."""
    if size % LANES:
        return min(size, most)
    return LANES * divisor_for_cores(size // LANES, most // LANES, cores)


@functools.cache  # The kernel is traced anew for each function that it is given.
def _tiling(
    height: int, itemsize: int, cores: int
) -> Callable[[int, int, int], tuple[int, int, int]]:
    """Only the tiles of the last axis, n, run in parallel."""
    most = MOST_COLUMN_BYTES // itemsize
    return lambda m, k, n: (height, column_tile(k, most), column_tile(n, most, cores))


def megablox_matmul(x: Array, weights: Array, sizes: Array, groups: int, interpret: bool) -> Array:
    """See `grouped_matmul`. About so many `groups` have rows."""
    height = _row_tile(len(x), groups)
    tiling = _tiling(height, x.dtype.itemsize, tpu_cores())

    def multiply(x: Array, weights: Array, sizes: Array) -> Array:
        # A tile of rows is visited once for each group that has rows in it.
        with repeated("tiles", len(x) // height + min(groups, len(x)) - 1):
            return megablox.gmm(x, weights, sizes, x.dtype, tiling, interpret=interpret)

    padded = pad_to_multiple(x, height, axis=0)
    return with_precision(multiply, x.dtype)(padded, weights, sizes)[: len(x)]
