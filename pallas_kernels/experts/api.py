"""Picks the grouped matmul for the mesh's device.

`lax.ragged_dot` is not among the choices. On a CPU or a GPU it multiplies every row by every
group's matrix, and inside a training step it aborts the compiler for TPU v6e (libtpu 0.0.53).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.devices import Kernel, Kernels, choose, lacks_triton, resolve
from pallas_kernels.experts import gpu, hopper, reference, tpu, tpu_stored, xla
from pallas_kernels.experts.mxfp4 import Packed, matrix_shape, unpack

_GPU_KERNELS: dict[str, Any] = {"hopper": hopper, "gpu": gpu}


def _kernels(depth: int, columns: int, dtype: Any) -> Kernels:
    return {
        "tpu": Kernel(oldest_tpu=4),  # JAX's megablox.
        "hopper": Kernel(hopper.unsupported(depth, columns, jnp.dtype(dtype))),
        "gpu": Kernel(lacks_triton()),
    }


def choose_grouped_matmul(depth: int, columns: int, dtype: Any) -> tuple[str, str | None]:
    """Returns what `grouped_matmul` picks for matrices of this size, and why if it falls back."""
    return choose(_kernels(depth, columns, dtype))


def grouped_matmul(
    x: Array,
    weights: Array | Packed,
    sizes: Array,
    implementation: str | None = None,
    interpret: bool = False,
    groups_in_use: int | None = None,
) -> Array:
    """x [N, K], sorted into groups of `sizes` [E] rows, times weights [E, K, M] -> [N, M].

    `implementation` is "reference", "xla", "tpu", "hopper" or "gpu". None picks by the device.
    Packed weights get no gradient. If most groups are empty, `groups_in_use` says about how many
    are not, so that a TPU's tiles can suit their size.
    """
    kernels = _kernels(*matrix_shape(weights), x.dtype)
    implementation = resolve("grouped_matmul", kernels, implementation, interpret)
    if implementation == "reference":
        return reference.multiply(x, weights, sizes)
    groups = groups_in_use or len(sizes)
    if not isinstance(weights, Packed):
        weights = weights.astype(x.dtype)
        if implementation == "tpu":  # It has gradients of its own.
            return tpu.megablox_matmul(x, weights, sizes, groups, interpret)
    return _differentiable(implementation, interpret, groups, x, weights, sizes)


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
    out for a kernel would copy every expert, where a few tokens read only a few. With no
    derivative to take, "reference" is XLA's form.
    """
    kernels = _kernels(*matrix_shape(weights), x.dtype)
    implementation = resolve("layer_matmul", kernels, implementation, interpret)
    first = layer * len(sizes) if jax.tree.leaves(weights)[0].ndim == 4 else 0
    weights = jax.tree.map(lambda part: part.reshape(-1, *part.shape[-2:]), weights)
    sizes = sizes.at[0].add(sizes.sum() == 0)  # So that no kernel's grid is empty.
    return _multiply(implementation, interpret, len(sizes), x, weights, sizes, first)


def _multiply(
    implementation: str,
    interpret: bool,
    groups: int,
    x: Array,
    weights: Array | Packed,
    sizes: Array,
    first: Array | int = 0,
) -> Array:
    """The groups' matrices begin at `first`. Only those that have rows are read, or decoded."""
    if kernels := _GPU_KERNELS.get(implementation):
        return kernels.multiply(x, weights, sizes, first, interpret=interpret)
    if implementation == "tpu" and (interpret or tpu_stored.supports(weights)):
        return tpu_stored.stored_matmul(x, weights, sizes, groups, interpret, first)
    return xla.multiply(x, weights, sizes, first)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _differentiable(
    implementation: str,
    interpret: bool,
    groups: int,
    x: Array,
    weights: Array | Packed,
    sizes: Array,
) -> Array:
    return _multiply(implementation, interpret, groups, x, weights, sizes)


def _backward(
    implementation: str, interpret: bool, groups: int, arguments: tuple, d_out: Array
) -> tuple[Array, Array | None, None]:
    x, weights, sizes = arguments
    is_packed = isinstance(weights, Packed)
    if kernels := _GPU_KERNELS.get(implementation):
        d_x = kernels.multiply(d_out, weights, sizes, transpose=True, interpret=interpret)
        return d_x, None if is_packed else kernels.weight_gradient(x, d_out, sizes, interpret), None
    if implementation == "xla":
        d_x = xla.multiply(d_out, weights, sizes, transpose=True)
        return d_x, None if is_packed else xla.weight_gradient(x, d_out, sizes), None
    # The TPU's packed kernel has no transpose, so megablox gets the decoded matrices. Without the
    # barrier, XLA may decode them during the forward pass and hold them until now.
    weights, d_out = jax.lax.optimization_barrier((weights, d_out))
    decoded = unpack(weights, x.dtype)
    _, pullback = jax.vjp(lambda x: tpu.megablox_matmul(x, decoded, sizes, groups, interpret), x)
    return pullback(d_out)[0], None, None


_differentiable.defvjp(lambda *arguments: (_differentiable(*arguments), arguments[3:]), _backward)
