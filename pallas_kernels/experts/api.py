"""Picks the grouped matmul for the mesh's device."""

import jax
from jax import Array

from pallas_kernels.arrays import precision
from pallas_kernels.devices import target_platform, tpu_generation
from pallas_kernels.experts import tpu, xla


def choose_grouped_matmul() -> str:
    """`ragged_dot` runs everywhere, but on a CPU it multiplies every row by every group's matrix,
    and inside a whole training step it aborts the compiler for TPU v6e (libtpu 0.0.53)."""
    if target_platform() == "gpu":
        return "ragged_dot"
    return "tpu" if tpu_generation() >= 4 else "xla"  # megablox does not compile before v4.


def grouped_matmul(
    x: Array,
    weights: Array,
    sizes: Array,
    implementation: str | None = None,
    interpret: bool = False,
) -> Array:
    """x [N, K], sorted into groups of `sizes` [E] rows, times weights [E, K, M] -> [N, M].

    `implementation` is "xla", "tpu" or "ragged_dot". None picks by the mesh's device.
    """
    weights = weights.astype(x.dtype)
    match implementation or choose_grouped_matmul():
        case "xla":
            return xla.tiled_matmul(x, weights, sizes)
        case "tpu":
            return tpu.megablox_matmul(x, weights, sizes, interpret)
        case _:
            return jax.lax.ragged_dot(x, weights, sizes, precision=precision(x.dtype))
