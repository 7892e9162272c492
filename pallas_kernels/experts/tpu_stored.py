"""A grouped matmul on a TPU that reads matrices where they are stored, packed in MXFP4 or not.

Only those whose groups have rows are read, from a stack that may hold every layer's.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.arrays import LANES, ceil_div, matmul, pad_to_multiple
from pallas_kernels.devices import tpu_cores
from pallas_kernels.experts.mxfp4 import GROUP, LARGEST_SCALE, Packed, matrix_shape, row_pairs
from pallas_kernels.experts.tpu import column_tile
from pallas_kernels.scopes import repeated

STEP = 256  # The inputs that are decoded at once.
INPUT_BYTES = 2**22  # Of a tile of rows or of columns, which holds all their inputs.


def supports(weights: Array | Packed) -> bool:
    return all(size % LANES == 0 for size in matrix_shape(weights))


def _product(x: Any, codes: Any, scales: Any) -> Array:
    """Of references to a tile of rows and to the two parts of a packed matrix."""
    all_scales, total = scales[...].astype(jnp.int32), jnp.zeros((), jnp.float32)
    for start in range(0, x.shape[1], STEP):
        stop = min(start + STEP, x.shape[1])
        part = Packed(codes[start // 2 : stop // 2], all_scales[start // GROUP : stop // GROUP])
        total += matmul(x[:, start:stop], pltpu.bitcast(row_pairs(part), jnp.bfloat16), x.dtype)
    largest = all_scales.astype(jnp.float32).max(0, keepdims=True)
    return jnp.where(largest > LARGEST_SCALE, jnp.nan, total)


def _kernel(_: Any, tiles: Any, groups: Any, edges: Any, x: Any, matrix: Any, out: Any) -> None:
    """One group's part of one tile of rows. The visits to a tile follow each other."""
    is_packed = isinstance(matrix, Packed)
    total = _product(x, *matrix) if is_packed else matmul(x[...], matrix[...], x.dtype)
    group, tile = groups[pl.program_id(1)], tiles[pl.program_id(1)]
    row = tile * out.shape[0] + jax.lax.broadcasted_iota(jnp.int32, out.shape, 0)
    is_own = (row >= edges[group]) & (row < edges[group + 1])
    out[...] = jnp.where(is_own, total, out[...].astype(jnp.float32)).astype(out.dtype)


@functools.partial(jax.jit, static_argnames=("groups_in_use", "interpret"))
def stored_matmul(
    x: Array,
    weights: Array | Packed,
    sizes: Array,
    groups_in_use: int,
    interpret: bool,
    first: Array | int = 0,
) -> Array:
    """See `grouped_matmul`. The groups' matrices begin at `first`."""
    (rows, inputs), count, outputs = x.shape, len(sizes), matrix_shape(weights)[1]
    # Every group that touches a tile pays for all its rows, and decodes its matrix again. Up to the
    # height of the matrix unit, rows cost less than that does.
    average = ceil_div(rows, groups_in_use)
    wanted = max(min(4 * average, LANES), average)
    wanted = max(min(wanted, 512, INPUT_BYTES // (inputs * x.dtype.itemsize)), 16)
    height = 1 << wanted.bit_length() - 1
    column_bytes = sum(part.shape[1] * part.dtype.itemsize for part in jax.tree.leaves(weights))
    most_columns = max(min(4 * LANES, INPUT_BYTES // column_bytes), LANES)
    width = column_tile(outputs, most_columns, tpu_cores()) if outputs % LANES == 0 else outputs
    x = pad_to_multiple(x, height, axis=0)

    edges = jnp.cumulative_sum(sizes, include_initial=True)
    first_tile = edges[:-1] // height
    visits = jnp.where(sizes > 0, ceil_div(edges[1:], height) - first_tile, 0)
    most = len(x) // height + min(count, rows)
    groups = jnp.repeat(jnp.arange(count), visits, total_repeat_length=most)
    tiles = (first_tile - jnp.cumsum(visits) + visits)[groups] + jnp.arange(most)

    def matrix_block(part: Array) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, part.shape[1], width), lambda j, i, matrices, *_: (matrices[i], 0, j)
        )

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=4,
        grid=(outputs // width, visits.sum()),
        in_specs=[
            pl.BlockSpec((height, inputs), lambda j, i, _, tiles, *__: (tiles[i], 0)),
            jax.tree.map(matrix_block, weights),
        ],
        out_specs=pl.BlockSpec((height, width), lambda j, i, _, tiles, *__: (tiles[i], j)),
    )
    call = pl.pallas_call(
        _kernel,
        jax.ShapeDtypeStruct((len(x), outputs), x.dtype),
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=2**25
        ),
        interpret=interpret,
        name="packed_matmul" if isinstance(weights, Packed) else "stacked_matmul",
    )
    with repeated("tiles", len(x) // height + min(groups_in_use, rows) - 1):
        return call(first + groups, tiles, groups, edges, x, weights)[:rows]
