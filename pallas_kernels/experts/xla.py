"""A grouped matmul as a loop over tiles of rows, whose work follows the rows and not the groups."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import matmul
from pallas_kernels.experts.mxfp4 import Packed, unpack


def _tile_rows(rows: int, groups: int) -> int:
    """About half an average group, since each group wastes half a tile."""
    return (
        1 if rows <= groups else min(256, max(4, 1 << max(rows // groups // 2, 1).bit_length() - 1))
    )


def _over_tiles(
    sizes: Array, rows: int, tile: int, update: Callable[..., Array], carry: Array
) -> Array:
    """Folds `update(group, first row, end of the group, carry)` over the tiles, in order."""
    tiles = -(-sizes // tile)
    most = rows // tile + min(len(sizes), rows)
    group = jnp.repeat(jnp.arange(len(sizes)), tiles, total_repeat_length=most)
    end = jnp.cumsum(sizes)[group]
    start = end - sizes[group] + tile * (jnp.arange(most) - (jnp.cumsum(tiles) - tiles)[group])
    return jax.lax.fori_loop(
        0, tiles.sum(), lambda i, carry: update(group[i], start[i], end[i], carry), carry
    )


def multiply(
    x: Array, weights: Array | Packed, sizes: Array, transpose: bool = False, first: Any = 0
) -> Array:
    """`tiled_matmul` with no gradient. The groups' matrices begin at `first`."""

    def matrix_of(group: Any) -> Array:
        one = jax.tree.map(lambda part: part[first + group], weights)
        matrix = unpack(one, x.dtype) if isinstance(one, Packed) else one
        return matrix.T if transpose else matrix

    rows, tile = len(x), _tile_rows(len(x), len(sizes))
    x = jnp.pad(x, [(0, tile), (0, 0)])

    def update(group: Array, start: Array, _: Array, out: Array) -> Array:
        # Rows past the group's end get wrong values, which the next group overwrites.
        product = matmul(jax.lax.dynamic_slice_in_dim(x, start, tile), matrix_of(group), x.dtype)
        return jax.lax.dynamic_update_slice_in_dim(out, product, start, 0)

    out = jnp.zeros((len(x), jax.eval_shape(matrix_of, 0).shape[1]), jnp.float32)
    return _over_tiles(sizes, rows, tile, update, out)[:rows].astype(x.dtype)


@jax.custom_vjp
def tiled_matmul(x: Array, weights: Array, sizes: Array) -> Array:
    """See `grouped_matmul`."""
    return multiply(x, weights, sizes)


def _backward(residuals: tuple[Array, ...], d_out: Array) -> tuple[Any, ...]:
    x, weights, sizes = residuals
    rows, tile = len(x), _tile_rows(len(x), len(sizes))
    padded = [jnp.pad(y, [(0, tile), (0, 0)]) for y in (x, d_out)]

    def update(group: Array, start: Array, end: Array, d_weights: Array) -> Array:
        left, right = (jax.lax.dynamic_slice_in_dim(y, start, tile) for y in padded)
        left = jnp.where(start + jnp.arange(tile)[:, None] < end, left, 0)
        total = d_weights[group] + matmul(left.T, right, x.dtype)
        return jax.lax.dynamic_update_index_in_dim(d_weights, total, group, 0)

    d_weights = _over_tiles(sizes, rows, tile, update, jnp.zeros(weights.shape, jnp.float32))
    return multiply(d_out, weights, sizes, transpose=True), d_weights.astype(weights.dtype), None


tiled_matmul.defvjp(lambda *arguments: (multiply(*arguments), arguments), _backward)
