"""The job that every KDA benchmark runs.

It normalises q and k, turns the gate into a decay bounded at -5, and starts from an empty state.
Each implementation gets its arrays in the layout that it reads, so none pays for a transpose.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from pallas_kernels import kda
from pallas_kernels.delta_attention import gpu, hopper, tpu

LOWER_BOUND = -5.0

# The TPU's block sizes for each direction, or Triton's, or Hopper's pieces to a row.
type Blocks = tuple[tpu.Blocks, tpu.Blocks] | gpu.Blocks | int


def with_gradients(forward: Callable[..., Array]) -> Callable[..., Any]:
    """f(segment_ids, *inputs) -> g(segment_ids, *inputs, cotangent), which adds the gradients."""

    def both(segment_ids: Array, *arrays: Array) -> tuple[Array, ...]:
        out, pullback = jax.vjp(lambda *inputs: forward(segment_ids, *inputs), *arrays[:-1])
        return out, *pullback(arrays[-1])

    return both


@dataclasses.dataclass(frozen=True)
class KdaJob:
    batch: int = 1
    tokens: int = 8192
    heads: int = 32
    size: int = 128
    dtype: str = "bfloat16"
    packed: bool = False

    def shapes(self, sharding: jax.sharding.Sharding | None = None) -> list[jax.ShapeDtypeStruct]:
        """Of the segment ids; q, k, v and the gate as [B, T, H * D]; beta, a_log and dt_bias."""
        rows = (self.batch, self.tokens)
        shapes = [
            (rows, "int32"),
            *[((*rows, self.heads * self.size), self.dtype)] * 4,
            ((*rows, self.heads), self.dtype),
            ((self.heads,), "float32"),
            ((self.heads, self.size), "float32"),
        ]
        return [jax.ShapeDtypeStruct(*shape, sharding=sharding) for shape in shapes]

    def arrays(self) -> list[np.ndarray]:
        """Random values of those shapes, and a cotangent. The channels' memories differ widely."""
        rng = np.random.default_rng(0)
        ids, *shapes = self.shapes()
        q, k, v, gate, beta, a_log, bias, cotangent = (
            rng.standard_normal(like.shape, np.float32) for like in (*shapes, shapes[2])
        )
        documents = 1 + np.cumsum(rng.random(ids.shape) < 24 / self.tokens, axis=1, dtype=np.int32)
        values = (q, k, v, gate, 1 / (1 + np.exp(-beta)), 0.2 * a_log, 3 * bias - 3, cotangent)
        dtypes = [like.dtype for like in (*shapes, shapes[2])]
        return [documents, *(x.astype(dtype) for x, dtype in zip(values, dtypes, strict=True))]

    def ours(
        self,
        inputs: Sequence[Array],
        segment_ids: Array,
        implementation: str,
        blocks: Blocks | None = None,
        interpret: bool = False,
    ) -> Array:
        """`blocks` replaces a kernel's own block sizes."""
        by_head = (self.batch, self.tokens, self.heads, self.size)
        q, k, v, gate = (x.reshape(by_head) for x in inputs[:4])
        beta, a_log, dt_bias = inputs[4:]
        arrays = (q, k, v, gate, beta, a_log, dt_bias)
        ids = segment_ids if self.packed else None
        if blocks is None:
            out, _ = kda(*arrays, LOWER_BOUND, None, ids, implementation, interpret)
        elif isinstance(blocks, int):
            out, _ = hopper.fused_kda(*arrays, None, ids, LOWER_BOUND, interpret, blocks)
        elif isinstance(blocks, gpu.Blocks):
            out, _ = gpu.fused_kda(*arrays, None, ids, LOWER_BOUND, interpret, blocks)
        else:
            out, _ = tpu.fused_kda(*arrays, None, ids, LOWER_BOUND, interpret, blocks)
        return out.reshape(inputs[2].shape)
