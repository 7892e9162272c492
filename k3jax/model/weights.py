"""Weights: their kinds, how they are born on the mesh, and the two ops that every layer uses."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.errors import require
from k3jax.model.config import ModelConfig
from k3jax.model.trees import named_leaves, named_variables
from k3jax.parallel.sharding import Axes, all_gather, dividing, is_variable, shards, spec
from pallas_kernels.arrays import matmul, precision
from pallas_kernels.recomputation import kept_from


class Matrix(nnx.Param):
    """A hidden matrix [..., in, out], which Muon trains. Its output splits into `heads` blocks."""


class RouterMatrix(Matrix):
    """The one matrix that is always used in float32."""


class Embedding(nnx.Param):
    """The embedding or the output head: as large as a matrix, but trained by AdamW."""


class LowRank(nnx.Param):
    """One of LoRA's two factors."""


class Bits(nnx.Variable):
    """The codes or the scales of a packed matrix."""


class RouterBias(nnx.Variable):
    """Set by Quantile Balancing, not by gradients."""


def key_stream(key: Array) -> Iterator[Array]:
    return (jax.random.fold_in(key, i) for i in itertools.count())


def normal(key: Array, shape: tuple[int, ...], scale: float, *axes: Axes) -> Array:
    """Random weights, of which each device makes only its share."""
    return scale * jax.random.normal(key, shape, jnp.float32, out_sharding=spec(*axes))


def storage(shape: tuple[int, ...], split: tuple[str | None, ...], thin: bool = False) -> list[Any]:
    """The mesh axes of a weight [..., in, out] that is used split over `split`, or else whole.

    It is stored in smaller parts still, which `per_shard` gathers: its rows are spread over all the
    other axes but `data`, as far as they divide. A TPU would pad a few columns to 128, so columns
    are taken only for a weight that may be `thin`, when they divide better.
    """
    layout: list[Any] = [(name,) if name else () for name in split or [None] * len(shape)]
    free = [name for name in ("fsdp", "expert", "context", "tensor") if name not in split]
    spread = {axis: dividing(shape[axis] // shards(layout[axis]), free) for axis in (-2, -1)}
    axis = -1 if thin and shards(spread[-1]) > shards(spread[-2]) else -2
    layout[axis] += spread[axis]
    return layout


def sharded_param[T: nnx.Variable](
    kind: type[T],
    key: Array,
    shape: tuple[int, ...],
    scale: float,
    *split: str | None,
    **facts: Any,
) -> T:
    """A random weight in its `storage`."""
    layout = storage(shape, split, thin=kind in (Embedding, LowRank))  # A vocabulary has any size.
    return kind(normal(key, shape, scale, *layout), stays_split=split, **facts)


def matrix(key: Array, inputs: int, outputs: int, heads: int = 1) -> Matrix:
    """A matrix that every device uses whole. Muon treats each of its `heads` as a matrix apart."""
    return sharded_param(Matrix, key, (inputs, outputs), inputs**-0.5, heads=heads)


def input_matrix(key: Array, inputs: int, outputs: int, heads: int = 1) -> Matrix:
    """A matrix into heads or hidden channels, which the `tensor` axis splits."""
    return sharded_param(Matrix, key, (inputs, outputs), inputs**-0.5, None, "tensor", heads=heads)


def output_matrix(key: Array, inputs: int, outputs: int) -> Matrix:
    """A matrix out of them. Each device along `tensor` finds a part of the sum."""
    return sharded_param(Matrix, key, (inputs, outputs), inputs**-0.5, "tensor", None, heads=1)


def norm_scale(size: int) -> nnx.Param:
    return nnx.Param(jnp.ones(size, jnp.float32))


def cast(tree: Any, dtype: Any) -> Any:
    """Casts the large weights. Norms, convolutions, decay rates and routers stay in float32."""

    def convert(variable: nnx.Variable) -> nnx.Variable:
        is_large = isinstance(variable, Matrix | Embedding) and not isinstance(
            variable, RouterMatrix
        )
        return jax.tree.map(lambda x: x.astype(dtype), variable) if is_large else variable

    return jax.tree.map(convert, tree, is_leaf=is_variable)


def trained_leaves(tree: Any, config: ModelConfig) -> dict[str, Array]:
    """The arrays of a model, or of a part of one, that training may change."""
    variables = named_variables(tree)
    return {
        name: x
        for name, x in named_leaves(tree).items()
        if isinstance(variables[name], LowRank)
        or not (config.lora_rank or isinstance(variables[name], Bits))
    }


def differentiated_leaves(tree: Any, config: ModelConfig) -> dict[str, Array]:
    """Those of `trained_leaves` that gradients change, unlike the router's bias."""

    def learns(name: str, weight: nnx.Variable) -> bool:
        if is_indexer(weight) or config.indexer == "warm_up":
            return is_indexer(weight) and config.indexer != "frozen"
        if name.startswith("vision.") and config.tower in ("frozen", "projector"):
            return config.tower == "projector" and name.startswith("vision.projector.")
        return isinstance(weight, nnx.Param)

    variables, trained = named_variables(tree), trained_leaves(tree, config)
    return {name: x for name, x in trained.items() if learns(name, variables[name])}


def is_indexer(weight: Any) -> bool:
    return bool(getattr(weight, "is_indexer", False))


def whole_outputs(y: Array, weight: Any) -> Array:
    """A server splits the columns of a matrix that training uses whole. This joins its outputs."""
    return all_gather(y, "tensor", y.ndim - 1) if getattr(weight, "joins_outputs", False) else y


def project(x: Array, weight: Any) -> Array:
    """[..., in] -> [..., out], in the dtype of x. `weight` is a matrix, or LoRA's `Adapted`."""
    # With more than one batch axis, XLA's CPU backend transposes the activations for the gradient.
    rows = x.reshape(-1, x.shape[-1])
    if is_variable(weight):
        y = jnp.matmul(rows, weight[...].astype(x.dtype), precision=precision(x.dtype))
    else:
        require(
            hasattr(weight, "multiply"),
            f"project takes a weight that layers.matrix made, not a {type(weight).__name__}.",
        )
        y = weight.multiply(rows)
    return kept_from("projections", whole_outputs(y, weight)).reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def wide_product(x: Array, weight: Array) -> Array:
    """x [N, in] times a weight of its dtype, in float32. Its gradients multiply in that dtype too,
    whereas autodiff's would take a float32 operand, at half the rate on a GPU."""
    return matmul(x, weight, x.dtype)


@wide_product.defjvp
def _wide_product_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    (x, weight), (d_x, d_weight), y = primals, tangents, wide_product(*primals)
    multiply = functools.partial(jnp.matmul, precision=precision(x.dtype))
    return y, (multiply(d_x, weight) + multiply(x, d_weight)).astype(y.dtype)


def inverse_rms(x: Array, epsilon: float) -> Array:
    """[..., D] -> [..., 1], in float32."""
    mean_square = jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True)
    return jax.lax.rsqrt(mean_square + epsilon)


def rms_norm(x: Array, weight: nnx.Variable, epsilon: float) -> Array:
    """Rounds to the dtype of x before the scale is applied, as Moonshot's code does."""
    return (x * inverse_rms(x, epsilon)).astype(x.dtype) * weight[...].astype(x.dtype)
