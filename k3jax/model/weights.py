"""Weights: their kinds, how they are born on the mesh, and the two ops that every layer uses."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.parallel.sharding import Axes, dividing, is_variable, shards, spec
from pallas_kernels.arrays import precision


class Matrix(nnx.Param):
    """A hidden matrix [..., in, out], which Muon trains. Its output splits into `heads` blocks."""


class RouterMatrix(Matrix):
    """The one matrix that is always used in float32."""


class Table(nnx.Param):
    """The embedding or the output head: as large as a matrix, but trained by AdamW."""


class RouterBias(nnx.Variable):
    """Set by Quantile Balancing, not by gradients."""


def key_stream(key: Array) -> Iterator[Array]:
    return (jax.random.fold_in(key, i) for i in itertools.count())


def normal(key: Array, shape: tuple[int, ...], scale: float, *axes: Axes) -> Array:
    """Random weights, of which each device makes only its share."""
    return scale * jax.random.normal(key, shape, jnp.float32, out_sharding=spec(*axes))


def large[T: nnx.Variable](
    kind: type[T],
    key: Array,
    shape: tuple[int, ...],
    scale: float,
    *split: str | None,
    **facts: Any,
) -> T:
    """A weight [..., in, out] that is used split over the mesh axes `split`, or else whole.

    It is stored in smaller parts still, which `per_shard` gathers: its rows are spread over all the
    other axes but `data`, as far as they divide. A TPU would pad a few columns to 128.
    """
    layout: list[Any] = [(name,) if name else () for name in split or [None] * len(shape)]
    free = [name for name in ("fsdp", "expert", "context", "tensor") if name not in split]
    # A vocabulary can be of any size.
    axis = -1 if kind is Table and shape[-2] % shards(dividing(shape[-1], free)) else -2
    layout[axis] += dividing(shape[axis] // shards(layout[axis]), free)
    return kind(normal(key, shape, scale, *layout), stays_split=split, **facts)


def matrix(key: Array, inputs: int, outputs: int) -> Matrix:
    """A matrix that every device uses whole."""
    return large(Matrix, key, (inputs, outputs), inputs**-0.5, heads=1)


def input_matrix(key: Array, inputs: int, outputs: int, heads: int = 1) -> Matrix:
    """A matrix into heads or hidden channels, which the `tensor` axis splits."""
    return large(Matrix, key, (inputs, outputs), inputs**-0.5, None, "tensor", heads=heads)


def output_matrix(key: Array, inputs: int, outputs: int) -> Matrix:
    """A matrix out of them. Each device along `tensor` finds a part of the sum."""
    return large(Matrix, key, (inputs, outputs), inputs**-0.5, "tensor", None, heads=1)


def gain(size: int) -> nnx.Param:
    return nnx.Param(jnp.ones(size, jnp.float32))


def cast(tree: Any, dtype: Any) -> Any:
    """Casts the large weights. Norms, convolutions, decay rates and routers stay in float32."""

    def convert(variable: nnx.Variable) -> nnx.Variable:
        is_large = isinstance(variable, Matrix | Table) and not isinstance(variable, RouterMatrix)
        return jax.tree.map(lambda x: x.astype(dtype), variable) if is_large else variable

    return jax.tree.map(convert, tree, is_leaf=is_variable)


def project(x: Array, weight: nnx.Variable) -> Array:
    """[..., in] -> [..., out], in the dtype of x."""
    # With more than one batch axis, XLA's CPU backend transposes the activations for the gradient.
    rows = x.reshape(-1, x.shape[-1])
    y = jnp.matmul(rows, weight[...].astype(x.dtype), precision=precision(x.dtype))
    return y.reshape(*x.shape[:-1], -1)


def inverse_rms(x: Array, epsilon: float) -> Array:
    """[..., D] -> [..., 1], in float32."""
    mean_square = jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True)
    return jax.lax.rsqrt(mean_square + epsilon)


def rms_norm(x: Array, weight: nnx.Variable, epsilon: float) -> Array:
    """Rounds to the dtype of x before the gain is applied, as Moonshot's code does."""
    return (x * inverse_rms(x, epsilon)).astype(x.dtype) * weight[...].astype(x.dtype)
