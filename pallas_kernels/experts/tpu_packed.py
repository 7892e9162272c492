"""A grouped matmul on a TPU that reads MXFP4 from HBM, and only for the groups that have rows."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.arrays import LANES, ceil_div, matmul, pad_to_multiple
from pallas_kernels.devices import tpu_cores
from pallas_kernels.experts.mxfp4 import GROUP, Packed, even_and_odd_rows
from pallas_kernels.experts.tpu import column_tile
from pallas_kernels.scopes import repeated

STEP = 256  # The inputs that are decoded at once.
INPUT_BYTES = 2**22  # Of a tile of rows, which holds all their inputs.


def supports(weights: Packed) -> bool:
    _, half, outputs = weights.codes.shape
    return 2 * half % LANES == 0 and outputs % LANES == 0


def _decode(weights: Packed) -> Array:
    """A 32-bit word holds two bfloat16 rows, so the nibbles are interleaved at no cost."""
    even, odd = (jax.lax.bitcast_convert_type(x, jnp.uint32) for x in even_and_odd_rows(weights))
    return pltpu.bitcast(even >> 16 | odd & jnp.uint32(0xFFFF0000), jnp.bfloat16)


def _kernel(
    _: Array,
    tiles: Array,
    groups: Array,
    edges: Array,
    x: Array,
    codes: Array,
    scales: Array,
    out: Array,
) -> None:
    """One group's part of one tile of rows. The visits to a tile follow each other."""
    all_scales, total = scales[...].astype(jnp.int32), jnp.zeros(out.shape, jnp.float32)
    for start in range(0, x.shape[1], STEP):
        stop = min(start + STEP, x.shape[1])
        part = Packed(codes[start // 2 : stop // 2], all_scales[start // GROUP : stop // GROUP])
        total += matmul(x[:, start:stop], _decode(part), x.dtype)
    group, tile = groups[pl.program_id(1)], tiles[pl.program_id(1)]
    row = tile * out.shape[0] + jax.lax.broadcasted_iota(jnp.int32, out.shape, 0)
    is_own = (row >= edges[group]) & (row < edges[group + 1])
    out[...] = jnp.where(is_own, total, out[...].astype(jnp.float32)).astype(out.dtype)


@functools.partial(jax.jit, static_argnames=("groups_in_use", "interpret"))
def packed_matmul(
    x: Array,
    weights: Packed,
    sizes: Array,
    groups_in_use: int,
    interpret: bool,
    first: Array | int = 0,
) -> Array:
    """See `grouped_matmul`. The groups' matrices begin at `first`."""
    (rows, inputs), count, outputs = x.shape, len(sizes), weights.codes.shape[2]
    # About an average group, since every group that touches a tile pays for all its rows.
    wanted = min(
        max(rows // groups_in_use, 16), 512, max(INPUT_BYTES // (inputs * x.dtype.itemsize), 16)
    )
    height = 1 << wanted.bit_length() - 1
    width = column_tile(outputs, 4 * LANES, tpu_cores()) if outputs % LANES == 0 else outputs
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
            *map(matrix_block, weights),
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
        name="packed_matmul",
    )
    with repeated("tiles", len(x) // height + min(groups_in_use, rows) - 1):
        return call(first + groups, tiles, groups, edges, x, *weights)[:rows]
