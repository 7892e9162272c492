"""Picks the grouped matmul for the mesh's device."""

import jax
from jax import Array

from pallas_kernels.arrays import precision
from pallas_kernels.devices import target_platform
from pallas_kernels.experts import xla


def choose_grouped_matmul() -> str:
    # On a CPU, ragged_dot multiplies every row by every group's matrix.
    return "tiled" if target_platform() == "cpu" else "ragged_dot"


def grouped_matmul(x: Array, weights: Array, sizes: Array) -> Array:
    """x [N, K], sorted into groups of `sizes` [E] rows, times weights [E, K, M] -> [N, M]."""
    weights = weights.astype(x.dtype)
    if choose_grouped_matmul() == "tiled":
        return xla.tiled_matmul(x, weights, sizes)
    return jax.lax.ragged_dot(x, weights, sizes, precision=precision(x.dtype))
