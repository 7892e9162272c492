"""A grouped matmul as a loop over tiles of rows, whose work follows the rows and not the groups."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import ceil_div, matmul
from pallas_kernels.devices import target_platform
from pallas_kernels.experts.mxfp4 import Packed, unpack
from pallas_kernels.experts.tiles import cut_into_tiles, usual_tiles
from pallas_kernels.scopes import repeated


def _tile_height(rows: int, groups: int) -> int:
    """About half an average group, since each group wastes half a tile."""
    if rows <= groups:
        return 1
    half = max(4, 1 << max(rows // groups // 2, 1).bit_length() - 1)
    if target_platform() != "cpu":
        return min(half, 4096)
    # A CPU copies the matrix for each tile, which for a small group takes longer than the product.
    if rows // groups < 16:
        return max(4, 1 << (rows // groups).bit_length())
    # Its matmul is slow below 128 rows, and above 256 a tile leaves its cache.
    return min(256, 2 * half if half < 128 and rows // groups >= 32 else half)


def multiply(
    x: Array,
    weights: Array | Packed,
    sizes: Array,
    first: Array | int = 0,
    transpose: bool = False,
) -> Array:
    """Multiplies each group's rows by matrix `first + group`, or by its transpose."""

    def matrix_of(group: Array | int) -> Array:
        one = jax.tree.map(lambda part: part[first + group], weights)
        matrix = unpack(one, x.dtype) if isinstance(one, Packed) else one
        return matrix.T if transpose else matrix

    rows, height = len(x), _tile_height(len(x), len(sizes))
    tiles = cut_into_tiles(sizes, rows, height)
    x = jnp.pad(x, [(0, height), (0, 0)])

    def add_tile(i: Array, out: Array) -> Array:
        # Rows past the group's end get wrong values, which the next group overwrites.
        own = jax.lax.dynamic_slice_in_dim(x, tiles.start[i], height)
        product = matmul(own, matrix_of(tiles.group[i]), x.dtype)
        return jax.lax.dynamic_update_slice_in_dim(out, product, tiles.start[i], 0)

    out = jnp.zeros((len(x), jax.eval_shape(matrix_of, 0).shape[1]), jnp.float32)
    with repeated("tiles", usual_tiles(rows, len(sizes), height)):
        out = jax.lax.fori_loop(0, ceil_div(sizes, height).sum(), add_tile, out)
    return out[:rows].astype(x.dtype)


def weight_gradient(x: Array, d_out: Array, sizes: Array) -> Array:
    """Each group's x' d_out: [E, K, M]. Only one group's sum is held in float32 at a time."""
    height = _tile_height(len(x), len(sizes))
    padded = [jnp.pad(y, [(0, height), (0, 0)]) for y in (x, d_out)]

    def of_group(bounds: tuple[Array, Array]) -> Array:
        size, end = bounds

        def add_tile(i: Array, total: Array) -> Array:
            start = end - size + i * height
            is_own = start + jnp.arange(height)[:, None] < end
            left, right = (
                jnp.where(is_own, jax.lax.dynamic_slice_in_dim(y, start, height), 0) for y in padded
            )
            return total + matmul(left.T, right, x.dtype)

        zeros = jnp.zeros((x.shape[1], d_out.shape[1]), jnp.float32)
        with repeated("tiles", usual_tiles(len(x), len(sizes), height), of=len(sizes)):
            return jax.lax.fori_loop(0, ceil_div(size, height), add_tile, zeros).astype(x.dtype)

    return jax.lax.map(of_group, (sizes, jnp.cumsum(sizes)))
