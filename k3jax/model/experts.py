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
from k3jax.model.sorting import sort_by_expert
from k3jax.model.types import BatchInfo
from k3jax.model.weights import Bits, Matrix, key_stream, sharded_param, storage
from k3jax.parallel.experts import usual_groups, with_balanced_experts
from k3jax.parallel.sharding import all_gather, own_shard, reduce_scatter, spec
from pallas_kernels.arrays import ceil_div
from pallas_kernels.devices import target_platform
from pallas_kernels.experts.api import grouped_matmul, layer_matmul
from pallas_kernels.experts.mxfp4 import GROUP, Packed
from pallas_kernels.recomputation import kept_from
from pallas_kernels.scopes import part

LEAST_WINDOW = 1024  # Rows. Fewer cost too little to be worth a loop.
GPU_LEAST_WINDOW = 8192  # A GPU waits for its host at each turn.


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

        multiply = functools.partial(
            grouped_matmul, groups_in_use=usual_groups(self.config.experts), **info.kernel_options
        )
        # "reference" has no hand-written derivative.
        sorting = sort_by_expert(experts, self.config.experts, info.kernels == "reference")
        rows = with_balanced_experts(
            functools.partial(self._compute, multiply),
            sorting.spread(x),
            sorting.in_order(weights),
            self._matrices(),
            sorting.sizes,
        )
        return sorting.summed(rows)

    def decode(self, x: Array, experts: Array, weights: Array, info: BatchInfo) -> Array:
        """The same for decoding, where a token is too cheap to be worth borrowing an expert for.

        Each device along `expert` sees all their tokens, and computes its own experts' part. An
        expert of -1 costs nothing. The weights may still be all the layers', [layers, E, in, out].
        """
        rank, ranks = own_shard("expert")
        count = self.config.experts // ranks
        x, experts, weights = (all_gather(z, "expert", axis=0) for z in (x, experts, weights))
        is_own = experts // count == rank

        sorting = sort_by_expert(jnp.where(is_own, experts % count, count), count)
        multiply = functools.partial(
            layer_matmul, layer=jnp.asarray(info.layer), **info.kernel_options
        )
        # Most pairs are other devices'. So the sorted rows are taken a window at a time, and one
        # window holds all of this device's unless they are well above its share.
        least = GPU_LEAST_WINDOW if target_platform() == "gpu" else LEAST_WINDOW
        size = min(experts.size, max(5 * experts.size // (4 * ranks), least))

        def window(start: Array | int) -> Array:
            own = sorting.window(start, size)
            rows = own.spread(x)
            with part("chosen_experts"):
                rows = self._compute(multiply, rows, None, self._matrices(), own.sizes)
            is_inside = is_own & (start <= sorting.place) & (sorting.place < start + size)
            terms = jnp.where(is_inside[..., None], own.by_token(rows) * weights[..., None], 0)
            # A CPU's reduction over a middle axis takes many times as long as adding its slices.
            is_cpu = target_platform() == "cpu"
            return functools.reduce(jnp.add, jnp.unstack(terms, axis=1)) if is_cpu else terms.sum(1)

        if size == experts.size:
            total = window(0)
        else:
            windows, zeros = ceil_div(is_own.sum(), size), jnp.zeros(x.shape, jnp.float32)
            total = jax.lax.fori_loop(0, windows, lambda i, y: y + window(i * size), zeros)
        return reduce_scatter(total, "expert", axis=0).astype(x.dtype)

    def _matrices(self) -> list[Array | Packed]:
        def as_used(matrix: Any) -> Array | Packed:
            if self.config.packed_experts:
                return Packed(matrix.codes[...], matrix.scales[...])
            return as_mxfp4(matrix[...]) if self.config.quantize_experts else matrix[...]

        return [as_used(matrix) for matrix in (self.gate, self.up, self.down)]

    def _compute(
        self,
        matmul: Callable[..., Array],
        rows: Array,
        weights: Array | None,
        matrices: list[Any],
        sizes: Array,
    ) -> Array:
        """The `weights` [C] go in before the last matmul, so that no gradient needs its result."""
        is_quantized = self.config.quantize_experts

        def multiply(rows: Array, matrix: Array | Packed) -> Array:
            return kept_from(
                "matmuls", matmul(as_mxfp8(rows) if is_quantized else rows, matrix, sizes)
            )

        def weighted(rows: Array) -> Array:
            return rows if weights is None else (rows * weights[:, None]).astype(rows.dtype)

        gate, up, down = matrices
        hidden = activate(self.config, multiply(rows, gate), multiply(rows, up))
        # Rounding to MXFP8 must see the values that it will see in decoding.
        return (
            weighted(multiply(hidden, down)) if is_quantized else multiply(weighted(hidden), down)
        )
