"""The grouped matmul as a plain product, which JAX can differentiate in any mode, to any order."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import matmul
from pallas_kernels.experts.mxfp4 import Packed, unpack


def multiply(x: Array, weights: Array | Packed, sizes: Array) -> Array:
    """Multiplies every row by every group's matrix, and keeps the product with its own group's."""
    matrices = unpack(weights, x.dtype) if isinstance(weights, Packed) else weights
    row, ends = jnp.arange(len(x)), jnp.cumsum(sizes)[:, None]
    is_own = (ends - sizes[:, None] <= row) & (row < ends)  # [E, N]
    products = jnp.where(is_own[..., None], matmul(x, matrices, x.dtype), 0)
    return products.sum(0).astype(x.dtype)
