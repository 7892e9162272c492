"""The routed experts, whose weights are plain or packed in MXFP4."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.model.config import ModelConfig
from k3jax.model.mlp import activate
from k3jax.model.quantization import as_mxfp4, as_mxfp8
from k3jax.model.types import BatchInfo
from k3jax.model.weights import Bits, Matrix, key_stream, sharded_param, storage
from k3jax.parallel.experts import with_balanced_experts
from k3jax.parallel.sharding import all_gather, own_shard, reduce_scatter, spec
from pallas_kernels.experts.api import grouped_matmul, layer_matmul
from pallas_kernels.experts.mxfp4 import GROUP, Packed


@jax.custom_vjp
def _take_rows(x: Array, rows: Array, copies: Array) -> Array:
    """x[rows]. `copies` [N, c] says where each row went, so the gradient needs no scatter."""
    return x.at[rows].get(mode="promise_in_bounds")


def _sum_copies(copies: Array, cotangent: Array) -> tuple[Array, None, None]:
    return cotangent.at[copies].get(mode="promise_in_bounds").sum(1), None, None


_take_rows.defvjp(lambda x, rows, copies: (_take_rows(x, rows, copies), copies), _sum_copies)


def _by_expert(
    run: Callable[[Array, Array], Array], x: Array, experts: Array, count: int, info: BatchInfo
) -> Array:
    """Calls `run(rows, sizes)` on copies of x [N, L], sorted by `experts` [N, k]: -> [N, k, L]."""
    order = jnp.argsort(experts.ravel())
    place = jnp.argsort(order)
    sizes = jnp.sum(experts[..., None] == jnp.arange(count), (0, 1), jnp.int32)
    take = _take_rows.fun if info.kernels == "reference" else _take_rows  # JAX's own derivative.
    rows = run(take(x, order // experts.shape[1], place.reshape(experts.shape)), sizes)
    return take(rows, place, order[:, None]).reshape(*experts.shape, -1)


class PackedMatrices(nnx.Module):
    """Random matrices [E, in, out], as the two parts of `Packed`."""

    def __init__(self, key: Array, shape: tuple[int, int, int], *split: str | None):
        count, inputs, outputs = shape
        codes, scales = (count, inputs // 2, outputs), (count, inputs // GROUP, outputs)
        layouts = [spec(*storage(each, split, thin=True)) for each in (codes, scales)]
        exponent = 127 + round(math.log2(inputs**-0.5 / 3))  # Random codes have an RMS near 3.
        random = jax.random.bits(key, codes, jnp.uint8, out_sharding=layouts[0])
        self.codes = Bits(random, stays_split=split)
        self.scales = Bits(
            jnp.full(scales, exponent, jnp.uint8, out_sharding=layouts[1]), stays_split=split
        )


class Experts(nnx.Module):
    """The routed experts' weights, each [E, in, out]."""

    def __init__(self, config: ModelConfig, key: Array):
        keys = key_stream(key)
        width, hidden = config.expert_width or config.width, config.expert_hidden

        def stack(inputs: int, outputs: int, *axes: str | None) -> Any:
            shape = (config.experts, inputs, outputs)
            if config.packed_experts:
                return PackedMatrices(next(keys), shape, "expert", *axes)
            return sharded_param(Matrix, next(keys), shape, inputs**-0.5, "expert", *axes, heads=1)

        self.config = config
        self.gate = stack(width, hidden, None, "tensor")
        self.up = stack(width, hidden, None, "tensor")
        self.down = stack(hidden, width, "tensor", None)

    def __call__(self, x: Array, experts: Array, weights: Array, info: BatchInfo) -> Array:
        """Sums the outputs of each token's `experts` [N, k] on x [N, L], with `weights` [N, k]."""

        multiply = functools.partial(grouped_matmul, **info.kernel_options)

        def compute(rows: Array, matrices: list[Any], sizes: Array) -> Array:
            return self._compute(multiply, rows, matrices, sizes)

        def run(rows: Array, sizes: Array) -> Array:
            return with_balanced_experts(compute, rows, self._matrices(), sizes)

        rows = _by_expert(run, x, experts, self.config.experts, info)
        return jnp.sum(rows * weights[..., None], axis=1).astype(x.dtype)

    def decode(self, x: Array, experts: Array, weights: Array, info: BatchInfo) -> Array:
        """The same for decoding, where a token is too cheap to be worth borrowing an expert for.

        Each device along `expert` sees all their tokens, and computes its own experts' part. An
        expert of -1 costs nothing. The weights may still be all the layers', [layers, E, in, out].
        """
        rank, ranks = own_shard("expert")
        count = self.config.experts // ranks
        x, experts, weights = (all_gather(z, "expert", axis=0) for z in (x, experts, weights))
        is_own = experts // count == rank

        def run(rows: Array, sizes: Array) -> Array:
            multiply = functools.partial(
                layer_matmul, layer=jnp.asarray(info.layer), **info.kernel_options
            )
            return self._compute(multiply, rows, self._matrices(), sizes)

        rows = _by_expert(run, x, jnp.where(is_own, experts % count, count), count, info)
        total = jnp.sum(rows * weights[..., None], axis=1, where=is_own[..., None])
        return reduce_scatter(total, "expert", axis=0).astype(x.dtype)

    def _matrices(self) -> list[Array | Packed]:
        def as_used(matrix: Any) -> Array | Packed:
            if self.config.packed_experts:
                return Packed(matrix.codes[...], matrix.scales[...])
            return as_mxfp4(matrix[...]) if self.config.quantize_experts else matrix[...]

        return [as_used(matrix) for matrix in (self.gate, self.up, self.down)]

    def _compute(
        self, matmul: Callable[..., Array], rows: Array, matrices: list[Any], sizes: Array
    ) -> Array:
        def multiply(rows: Array, matrix: Array | Packed) -> Array:
            rows = as_mxfp8(rows) if self.config.quantize_experts else rows
            return matmul(rows, matrix, sizes)

        gate, up, down = matrices
        return multiply(activate(self.config, multiply(rows, gate), multiply(rows, up)), down)
