"""A grouped matmul on an NVIDIA GPU, as Pallas kernels through Triton.

A program of `multiply` takes one tile of one group's rows, and reads that group's matrix where it
lies in the stack. MXFP4 is decoded in registers. A program of `weight_gradient` takes one block of
one group's matrix, and loops over the group's rows. Neither needs any working memory.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, Ref
from jax.experimental import pallas as pl

from pallas_kernels.arrays import ceil_div, matmul
from pallas_kernels.devices import import_triton
from pallas_kernels.experts.mxfp4 import GROUP, Packed, even_and_odd_rows, matrix_shape
from pallas_kernels.experts.tiles import Tiles, cut_into_tiles, usual_tiles
from pallas_kernels.scopes import repeated

LEAST_BLOCK = 16  # Triton's matmul takes nothing smaller.
# Pallas indexes an array of up to 4 GiB with signed 32-bit offsets, which reach only 2^31 elements.
OVERFLOWING_BYTES = range(2**31 + 1, 2**32 + 1)


class Blocks(NamedTuple):
    """Of a product [rows, depth] x [depth, columns]."""

    rows: int
    depth: int
    columns: int

    def compiler_params(self) -> Any:
        warps = 8 if self.rows * self.columns >= 128 * 128 else 4
        return import_triton().CompilerParams(num_warps=warps, num_stages=3)


def _block(size: int, most: int, least: int = LEAST_BLOCK) -> int:
    return max(least, min(most, pl.next_power_of_2(size)))


def _product_blocks(group_rows: int, depth: int, columns: int, dtype: jnp.dtype) -> Blocks:
    """Three stages of these fit an L4's shared memory. They are not tuned by timing."""
    if dtype == jnp.float32:  # Without tensor cores, larger blocks only spill.
        most = Blocks(32, 32, 64)
    elif group_rows <= 32:  # Bound by reading the matrices, so more programs with longer reads.
        most = Blocks(32, 128, 64)
    else:
        most = Blocks(128, 64, 128)
    return Blocks(
        _block(group_rows, most.rows),
        _block(depth, most.depth, least=GROUP),
        _block(columns, most.columns, least=GROUP),
    )


def _window(
    ref: Ref, corner: tuple[Any, ...], shape: tuple[int, int], end: Array | None
) -> tuple[Any, Array | None]:
    """The block of the last two axes at `corner`, and the mask of its part that exists.

    Only rows before `end` exist, if it is given. Without it, blocks begin at multiples of `shape`.
    """
    *leading, row, column = corner
    masks = []
    if end is not None or ref.shape[-2] % shape[0]:
        rows = ref.shape[-2] if end is None else end
        masks.append((row + jnp.arange(shape[0]) < rows)[:, None])
    if ref.shape[-1] % shape[1]:
        masks.append((column + jnp.arange(shape[1]) < ref.shape[-1])[None, :])
    mask = jnp.broadcast_to(functools.reduce(jnp.logical_and, masks), shape) if masks else None
    return ref.at[*leading, pl.ds(row, shape[0]), pl.ds(column, shape[1])], mask


def _load(
    ref: Ref, corner: tuple[Any, ...], shape: tuple[int, int], end: Array | None = None
) -> Array:
    window, mask = _window(ref, corner, shape, end)
    zero = None if mask is None else jnp.zeros(shape, ref.dtype)
    return import_triton().load(window, mask=mask, other=zero)


def _store(ref: Ref, corner: tuple[Any, ...], values: Array, end: Array | None = None) -> None:
    window, mask = _window(ref, corner, (values.shape[0], values.shape[1]), end)
    import_triton().store(window, values.astype(ref.dtype), mask=mask)


def _interleave(even: Array, odd: Array) -> Array:
    """Of columns: Triton can join arrays only along a new last axis."""
    return jnp.stack([even, odd], axis=-1).reshape(len(even), -1)


def _as_addressable(part: Array) -> Array:
    """Bytes that Pallas could not address are passed as 16-bit pairs, which copies nothing."""
    if part.size not in OVERFLOWING_BYTES:
        return part
    return jax.lax.bitcast_convert_type(part.reshape(*part.shape[:-1], -1, 2), jnp.uint16)


def _load_bytes(ref: Any, corner: tuple[Any, ...], shape: tuple[int, int]) -> Array:
    if ref.dtype == jnp.uint8:
        return _load(ref, corner, shape)
    pairs = _load(ref, (*corner[:-1], corner[-1] // 2), (shape[0], shape[1] // 2))
    return _interleave(pairs & 255, pairs >> 8)


def _load_matrix(
    weights: Any, corner: tuple[Array, Array, Array], shape: tuple[int, int], dtype: jnp.dtype
) -> Array:
    """A block of a plain or packed matrix [E, K, M]."""
    if not isinstance(weights, Packed):
        return _load(weights, corner, shape)
    matrix, row, column = corner
    codes, scales = (
        _load_bytes(part, (matrix, row // rows_a_byte, column), (shape[0] // rows_a_byte, shape[1]))
        for part, rows_a_byte in zip(weights, (2, GROUP), strict=True)
    )
    even, odd = (rows.astype(dtype) for rows in even_and_odd_rows(Packed(codes, scales)))
    return _interleave(even.T, odd.T).T


def _multiply_kernel(
    tiles: Tiles, x: Ref, weights: Any, out: Ref, *, blocks: Blocks, transpose: bool
) -> None:
    column = pl.program_id(0) * blocks.columns
    matrix, start, end = (each[pl.program_id(1)] for each in tiles)

    def add_block(i: Array, total: Array) -> Array:
        depth = i * blocks.depth
        left = _load(x, (start, depth), (blocks.rows, blocks.depth), end)
        if transpose:
            shape = (blocks.columns, blocks.depth)
            right = _load_matrix(weights, (matrix, column, depth), shape, x.dtype).T
        else:
            shape = (blocks.depth, blocks.columns)
            right = _load_matrix(weights, (matrix, depth, column), shape, x.dtype)
        return total + matmul(left, right, x.dtype)

    @pl.when(start < end)
    def _() -> None:
        zeros = jnp.zeros((blocks.rows, blocks.columns), jnp.float32)
        total = jax.lax.fori_loop(0, ceil_div(x.shape[1], blocks.depth), add_block, zeros)
        _store(out, (start, column), total, end)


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
    rows, depth = x.shape
    columns = matrix_shape(weights)[0 if transpose else 1]
    blocks = _product_blocks(ceil_div(rows, len(sizes)), depth, columns, x.dtype)
    tiles = cut_into_tiles(sizes, rows, blocks.rows)
    if isinstance(weights, Packed):
        weights = Packed(*map(_as_addressable, weights))
    call = pl.pallas_call(
        functools.partial(_multiply_kernel, blocks=blocks, transpose=transpose),
        jax.ShapeDtypeStruct((rows, columns), x.dtype),
        # Neighbouring programs share their rows, and then their matrix, in the L2 cache.
        grid=(ceil_div(columns, blocks.columns), len(tiles.group)),
        compiler_params=blocks.compiler_params(),
        interpret=interpret,
        name="grouped_matmul",
    )
    with repeated("tiles", usual_tiles(rows, len(sizes), blocks.rows), of=len(tiles.group)):
        return call(tiles._replace(group=first + tiles.group), x, weights)


def _gradient_kernel(edges: Ref, x: Ref, d_out: Ref, out: Ref, *, blocks: Blocks) -> None:
    column, row = pl.program_id(0) * blocks.columns, pl.program_id(1) * blocks.rows
    group = pl.program_id(2)
    start, end = edges[group], edges[group + 1]

    def add_block(i: Array, total: Array) -> Array:
        token = start + i * blocks.depth
        left = _load(x, (token, row), (blocks.depth, blocks.rows), end)
        right = _load(d_out, (token, column), (blocks.depth, blocks.columns), end)
        return total + matmul(left.T, right, x.dtype)

    zeros = jnp.zeros((blocks.rows, blocks.columns), jnp.float32)
    total = jax.lax.fori_loop(0, pl.cdiv(end - start, blocks.depth), add_block, zeros)
    _store(out, (group, row, column), total)


@functools.partial(jax.jit, static_argnames="interpret")
def weight_gradient(x: Array, d_out: Array, sizes: Array, interpret: bool = False) -> Array:
    """See `xla.weight_gradient`."""
    inputs, outputs = x.shape[1], d_out.shape[1]
    most, depth = (64, 16) if x.dtype == jnp.float32 else (128, 32)
    blocks = Blocks(_block(inputs, most), depth, _block(outputs, most))
    call = pl.pallas_call(
        functools.partial(_gradient_kernel, blocks=blocks),
        jax.ShapeDtypeStruct((len(sizes), inputs, outputs), x.dtype),
        grid=(ceil_div(outputs, blocks.columns), ceil_div(inputs, blocks.rows), len(sizes)),
        compiler_params=blocks.compiler_params(),
        interpret=interpret,
        name="grouped_weight_gradient",
    )
    with repeated("tiles", usual_tiles(len(x), len(sizes), depth), of=len(sizes)):
        return call(jnp.cumulative_sum(sizes, include_initial=True), x, d_out)
