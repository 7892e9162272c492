"""Picks the grouped matmul for the mesh's device."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import precision
from pallas_kernels.devices import target_platform, tpu_generation
from pallas_kernels.experts import tpu, tpu_packed, xla
from pallas_kernels.experts.mxfp4 import Packed, unpack


def choose_grouped_matmul() -> str:
    """`ragged_dot` runs everywhere, but on a CPU it multiplies every row by every group's matrix,
    and inside a whole training step it aborts the compiler for TPU v6e (libtpu 0.0.53)."""
    if target_platform() == "gpu":
        return "ragged_dot"
    return "tpu" if tpu_generation() >= 4 else "xla"  # megablox does not compile before v4.


def grouped_matmul(
    x: Array,
    weights: Array | Packed,
    sizes: Array,
    implementation: str | None = None,
    interpret: bool = False,
) -> Array:
    """x [N, K], sorted into groups of `sizes` [E] rows, times weights [E, K, M] -> [N, M].

    `implementation` is "xla", "tpu" or "ragged_dot". None picks by the mesh's device. Packed
    weights get no gradient.
    """
    implementation = implementation or choose_grouped_matmul()
    if isinstance(weights, Packed):
        return _packed_matmul(implementation, interpret, x, weights, sizes)
    weights = weights.astype(x.dtype)
    match implementation:
        case "xla":
            return xla.tiled_matmul(x, weights, sizes)
        case "tpu":
            return tpu.megablox_matmul(x, weights, sizes, interpret)
        case _:
            return jax.lax.ragged_dot(x, weights, sizes, precision=precision(x.dtype))


def layer_matmul(
    x: Array,
    weights: Array | Packed,
    sizes: Array,
    layer: Array,
    implementation: str | None = None,
    interpret: bool = False,
) -> Array:
    """`grouped_matmul` for decoding, with no gradient. Rows past the last group get any values.

    It takes one layer's weights, or else finds the `layer` in weights [L, E, K, M]: to slice that
    out for a kernel would copy every expert, where a few tokens read only a few.
    """
    implementation = implementation or choose_grouped_matmul()
    count, shape = len(sizes), jax.tree.leaves(weights)[0].shape
    first = layer * count if len(shape) == 4 else 0
    weights = jax.tree.map(lambda part: part.reshape(-1, *part.shape[-2:]), weights)
    sizes = sizes.at[0].add(sizes.sum() == 0)  # So that no kernel's grid is empty.
    if isinstance(weights, Packed):
        if implementation == "tpu" and (interpret or tpu_packed.supports(weights)):
            return tpu_packed.packed_matmul(x, weights, sizes, interpret, first)
    elif implementation == "tpu":
        every = jax.lax.dynamic_update_slice(jnp.zeros(len(weights), sizes.dtype), sizes, [first])
        return tpu.megablox_matmul(x, weights.astype(x.dtype), every, interpret)
    if implementation == "ragged_dot" and len(x) >= count:
        own = jax.tree.map(lambda part: jax.lax.dynamic_slice_in_dim(part, first, count), weights)
        return grouped_matmul(x, own, sizes, implementation)
    return xla.multiply(x, weights, sizes, first=first)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _packed_matmul(
    implementation: str, interpret: bool, x: Array, weights: Packed, sizes: Array
) -> Array:
    """Decodes only the matrices that have rows, unless nearly all will."""
    if implementation == "tpu" and (interpret or tpu_packed.supports(weights)):
        return tpu_packed.packed_matmul(x, weights, sizes, interpret)
    if implementation == "xla" or len(x) < len(sizes):
        return xla.multiply(x, weights, sizes)
    return grouped_matmul(x, unpack(weights, x.dtype), sizes, implementation)


def _packed_backward(
    implementation: str, interpret: bool, arguments: tuple, d_out: Array
) -> tuple[Array, None, None]:
    x, weights, sizes = arguments
    # Or XLA may decode during the forward pass, and hold every matrix until now.
    weights, d_out = jax.lax.optimization_barrier((weights, d_out))
    decoded = unpack(weights, x.dtype)
    _, pullback = jax.vjp(lambda x: grouped_matmul(x, decoded, sizes, implementation, interpret), x)
    return pullback(d_out)[0], None, None


_packed_matmul.defvjp(
    lambda *arguments: (_packed_matmul(*arguments), arguments[2:]), _packed_backward
)
