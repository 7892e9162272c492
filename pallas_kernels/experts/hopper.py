"""A grouped matmul for NVIDIA's Hopper, in Mosaic GPU, with the programs of `gpu.py`.

The copy engine takes rows in eights, so a tile may begin in the group before its own. Those rows
are multiplied too, and not stored. MXFP4 is decoded into shared memory, 128 rows of a matrix at a
time: the 64 even ones, then the 64 odd ones. XLA puts the other operand's columns in that order.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.arrays import ceil_div, pad_to_multiple
from pallas_kernels.experts.mxfp4 import GROUP, Packed, decode, matrix_shape, scale_factors
from pallas_kernels.experts.tiles import Tiles, cut_into_tiles, usual_tiles
from pallas_kernels.hopper import ROW_UNIT, SIDE, Index, Ref, block, place, product, spread, tiles
from pallas_kernels.scopes import repeated

WIDE = 2 * SIDE


def unsupported(depth: int, columns: int, dtype: Any) -> str | None:
    if depth % WIDE or columns % WIDE:
        return (
            f"the Hopper kernel needs sides that are multiples of {WIDE}, not {depth} x {columns}"
        )
    return None if dtype == jnp.bfloat16 else f"the Hopper kernel needs bfloat16, not {dtype}"


def _decode(codes: Ref, scales: Ref, decoded: Ref, met: Ref | None) -> Ref:
    """[64, 128] and [4, 128] -> [128, 128]. Two warpgroups decode half of the columns each."""

    def decode_half(number: Array) -> None:
        columns, shape = block(number), (SIDE, SIDE)
        group = jax.lax.div(hopper.indices(shape, 0), GROUP // 2)
        own, *others = (
            spread(hopper.load_vector(scales.at[row, columns], 1).astype(jnp.int32), shape, 1)
            for row in range(WIDE // GROUP)
        )
        for row, other in enumerate(others, 1):
            own = jnp.where(group == row, other, own)
        both, factors = codes[:, columns].astype(jnp.int32), scale_factors(own)
        for parity in range(2):
            hopper.share(decoded.at[block(parity), columns], decode(both >> 4 * parity) * factors)

    if met is None:
        pl.loop(0, 2)(decode_half)
    else:
        decode_half(place("warpgroup"))
        hopper.meet(met)
    return decoded


class _Shared(NamedTuple):
    left: Ref  # [slots, the tile's height, depth]
    right: Any  # [slots, ...]: a block of the matrix, or of both parts of a packed one.
    decoded: Ref | None
    outgoing: Ref  # [warpgroups, 64, 64]
    arrived: Ref
    met: Ref | None


def _multiply_kernel(
    cut: Tiles, x: Ref, weights: Any, out: Ref, *, shared: _Shared, transpose: bool
) -> None:
    matrix, start, end = (each[place("tile")] for each in cut)
    height, depth = shared.left.shape[1:]
    own_rows = height // shared.outgoing.shape[0]
    top = pl.multiple_of(jnp.minimum(start & -ROW_UNIT, x.shape[0] - height), ROW_UNIT)
    end, warpgroup = jnp.minimum(end, (start & -ROW_UNIT) + height), place("warpgroup")

    def copies(step: Index, slot: Index) -> hopper.Copies:
        row, column = (place("columns"), step) if transpose else (step, place("columns"))
        found = [(x.at[pl.ds(top, height), block(step, depth)], shared.left.at[slot])]
        for part, ref in zip(_parts(weights), _parts(shared.right), strict=True):
            rows, columns = ref.shape[1:]
            found.append((part.at[matrix, block(row, rows), block(column, columns)], ref.at[slot]))
        return found

    def add(_: Array, slot: Array, total: Array) -> Array:
        right, *scales = (ref.at[slot] for ref in _parts(shared.right))
        if scales:
            right = _decode(right, scales[0], shared.decoded, shared.met)
        left = shared.left.at[slot, block(warpgroup, own_rows)]
        return product((left, right.T if transpose else right), start=total)

    @pl.when(start < end)
    def _() -> None:
        total, steps = hopper.zeros(own_rows, WIDE), x.shape[1] // depth
        total = hopper.pipelined(steps, copies, add, total, shared.arrived, shared.met)
        for row, column in itertools.product(range(0, own_rows, SIDE), range(0, WIDE, SIDE)):
            first = top + warpgroup * own_rows + row
            span = [jnp.minimum(jnp.maximum(edge - first, 0), SIDE) for edge in (start, end)]
            target = out.at[pl.ds(first, SIDE), pl.ds(place("columns") * WIDE + column, SIDE)]
            part = total[row : row + SIDE, column : column + SIDE]
            hopper.send_rows(shared.outgoing.at[warpgroup], target, part, *span)
        hopper.await_sent(is_last=True)


def _parts(weights: Any) -> tuple[Any, ...]:
    return tuple(weights) if isinstance(weights, Packed) else (weights,)


def _regroup(x: Array, *order: int) -> Array:
    """Transposes each run of 128 columns, seen as a matrix of this shape."""
    return x.reshape(len(x), -1, *order).swapaxes(2, 3).reshape(x.shape)


@functools.partial(jax.jit, static_argnames=("transpose", "interpret"))
def multiply(
    x: Array,
    weights: Array | Packed,
    sizes: Array,
    first: Array | int = 0,
    transpose: bool = False,
    interpret: bool = False,
) -> Array:
    """See `xla.multiply`. Rows past the last group are left unwritten."""
    rows, is_packed = len(x), isinstance(weights, Packed)
    columns = matrix_shape(weights)[0 if transpose else 1]
    # Two programs fit a multiprocessor, and one multiplies while the other waits. But many rows on
    # MXFP4 get one program of two warpgroups, which decodes each block half as often.
    own_rows = SIDE if rows <= SIDE * len(sizes) else WIDE
    warpgroups = 2 if is_packed and own_rows == WIDE else 1
    height, (slots, depth) = warpgroups * own_rows, (2, WIDE) if is_packed else (3, SIDE)
    right: Any = tiles(slots, WIDE, depth) if transpose else tiles(slots, depth, WIDE)
    if is_packed:
        scales = plgpu.SMEM((slots, WIDE // GROUP, WIDE), jnp.uint8)
        right = Packed._make([tiles(slots, SIDE, WIDE, dtype=jnp.uint8), scales])
    shared = _Shared(
        left=tiles(slots, height, depth),
        right=right,
        decoded=tiles(WIDE, WIDE) if is_packed else None,
        outgoing=plgpu.SMEM((warpgroups, SIDE, SIDE), x.dtype),
        arrived=hopper.barrier(2 + is_packed, slots),
        met=hopper.barrier(2) if warpgroups == 2 else None,
    )
    cut = cut_into_tiles(sizes, rows, height, ROW_UNIT)
    if is_packed and not transpose:
        x = _regroup(x, SIDE, 2)
    x = pad_to_multiple(x, ROW_UNIT if rows > height else height, axis=0)
    # Neighbouring programs share their rows, and then their matrix, in the L2 cache.
    grid = {"tile": len(cut.group), "columns": columns // WIDE}
    kernel = functools.partial(_multiply_kernel, transpose=transpose)
    results = [ShapeDtypeStruct((len(x), columns), x.dtype)]
    call = hopper.launch(
        kernel, "grouped_matmul", results, {"shared": shared}, grid, interpret, warpgroups
    )
    with repeated("tiles", usual_tiles(rows, len(sizes), height), of=len(cut.group)):
        [out] = call(cut._replace(group=first + cut.group), x, weights)
    return _regroup(out[:rows], 2, SIDE) if is_packed and transpose else out[:rows]


def _gradient_kernel(
    edges: Ref, x: Ref, d_out: Ref, out: Ref, *, slots: list[Ref], arrived: Ref
) -> None:
    group, columns = place("group"), [block(place(axis), WIDE) for axis in ("rows", "columns")]
    start, end = edges[group], edges[group + 1]
    first = jax.lax.div(start, SIDE)

    def copies(step: Index, slot: Index) -> hopper.Copies:
        sources = (
            ref.at[block(first + step), own] for ref, own in zip((x, d_out), columns, strict=True)
        )
        return [(source, ref.at[slot]) for source, ref in zip(sources, slots, strict=True)]

    def add(step: Array, slot: Array, total: Array) -> Array:
        top, (left, right) = (first + step) * SIDE, (ref.at[slot] for ref in slots)

        def is_own(shape: tuple[int, ...]) -> Array:
            row = top + hopper.indices(shape, 0)
            return (start <= row) & (row < end)

        @pl.when((top < start) | (end < top + SIDE))
        def _() -> None:
            hopper.clear_rows(left, is_own)
            hopper.clear_rows(right, is_own)

        return product((left.T, right), start=total)

    steps = jnp.where(start < end, jax.lax.div(end + SIDE - 1, SIDE) - first, 0)
    total = hopper.pipelined(steps, copies, add, hopper.zeros(WIDE, WIDE), arrived)
    for half in range(2):  # The slots are free now.
        target = out.at[group, block(2 * place("rows") + half), columns[1]]
        hopper.send(slots[half].at[0], target, total[half * SIDE : (half + 1) * SIDE])
    hopper.await_sent(is_last=True)


@functools.partial(jax.jit, static_argnames="interpret")
def weight_gradient(x: Array, d_out: Array, sizes: Array, interpret: bool = False) -> Array:
    """See `xla.weight_gradient`."""
    shape = (len(sizes), x.shape[1], d_out.shape[1])
    grid = {"group": len(sizes), "rows": shape[1] // WIDE, "columns": shape[2] // WIDE}
    scratch = {"slots": [tiles(3, SIDE, WIDE)] * 2, "arrived": hopper.barrier(2, 3)}
    results = [ShapeDtypeStruct(shape, x.dtype)]
    call = hopper.launch(
        _gradient_kernel, "grouped_weight_gradient", results, scratch, grid, interpret
    )
    edges = jnp.cumulative_sum(sizes, include_initial=True, dtype=jnp.int32)
    with repeated("tiles", ceil_div(len(x), SIDE) + len(sizes), of=len(sizes)):
        return call(edges, *(pad_to_multiple(y, SIDE, axis=0) for y in (x, d_out)))[0]
