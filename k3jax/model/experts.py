"""The routed experts, whose weights are plain or packed in MXFP4."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.model.config import ModelConfig
from k3jax.model.mlp import activate
from k3jax.model.quantization import as_mxfp4, as_mxfp8
from k3jax.model.weights import Bits, Matrix, key_stream, large, storage
from k3jax.parallel.experts import with_balanced_experts
from k3jax.parallel.sharding import spec
from pallas_kernels.experts.api import grouped_matmul
from pallas_kernels.experts.mxfp4 import GROUP, Packed


@jax.custom_vjp
def _take_rows(x: Array, rows: Array, copies: Array) -> Array:
    """x[rows]. `copies` [N, c] says where each row went, so the gradient needs no scatter."""
    return x.at[rows].get(mode="promise_in_bounds")


def _sum_copies(copies: Array, cotangent: Array) -> tuple[Array, None, None]:
    return cotangent.at[copies].get(mode="promise_in_bounds").sum(1), None, None


_take_rows.defvjp(lambda x, rows, copies: (_take_rows(x, rows, copies), copies), _sum_copies)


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
            return large(Matrix, next(keys), shape, inputs**-0.5, "expert", *axes, heads=1)

        self.config = config
        self.gate = stack(width, hidden, None, "tensor")
        self.up = stack(width, hidden, None, "tensor")
        self.down = stack(hidden, width, "tensor", None)

    def __call__(self, x: Array, experts: Array, weights: Array) -> Array:
        """Sums the outputs of each token's `experts` [N, k] on x [N, L], with `weights` [N, k]."""
        order = jnp.argsort(experts.ravel())
        place = jnp.argsort(order)
        sizes = jnp.sum(experts[..., None] == jnp.arange(self.config.experts), (0, 1), jnp.int32)
        rows = _take_rows(x, order // experts.shape[1], place.reshape(experts.shape))
        matrices = [self._as_used(matrix) for matrix in (self.gate, self.up, self.down)]
        rows = with_balanced_experts(self._compute, rows, matrices, sizes)
        rows = _take_rows(rows, place, order[:, None]).reshape(*experts.shape, -1)
        return jnp.sum(rows * weights[..., None], axis=1).astype(x.dtype)

    def _as_used(self, matrix: Any) -> Array | Packed:
        if self.config.packed_experts:
            return Packed(matrix.codes[...], matrix.scales[...])
        return as_mxfp4(matrix[...]) if self.config.quantize_experts else matrix[...]

    def _compute(self, rows: Array, matrices: list[Any], sizes: Array) -> Array:
        def multiply(rows: Array, matrix: Array | Packed) -> Array:
            rows = as_mxfp8(rows) if self.config.quantize_experts else rows
            return grouped_matmul(rows, matrix, sizes, **self.config.kernel_options)

        gate, up, down = matrices
        return multiply(activate(self.config, multiply(rows, gate), multiply(rows, up)), down)
