"""Other people's KDA on the job of `kda_job.py`. Neither package is needed for anything else."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas import tpu as pltpu

from k3jax.checking.kda_job import LOWER_BOUND, KdaJob, with_gradients


def to_heads_first(job: KdaJob, x: Array) -> Array:
    """[B, T, H * D] -> [H, B, T, D], and [B, T, H] -> [H, B, T]: tokamax's layout."""
    by_head = x if x.shape[-1] == job.heads else x.reshape(*x.shape[:2], job.heads, job.size)
    return jnp.moveaxis(by_head, 2, 0)


def from_heads_first(x: Array) -> Array:
    return jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1)


def tokamax(job: KdaJob, backward: bool) -> Callable[..., Any]:
    """tokamax 0.0.18's TPU kernels, with the fastest settings found for them.

    Those are one bfloat16 pass for the state's matmuls, as many heads a step as fit in VMEM, and
    no saved states unless there is a backward pass. Its arguments are `to_heads_first`.
    """
    from tokamax._src import config
    from tokamax._src.ops.kda import pallas_mosaic_tpu as mosaic

    widest = 32 if pltpu.get_tpu_info().generation >= 6 else 16
    heads = max(n for n in range(1, widest + 1) if job.heads % n == 0)
    tuning = mosaic.Config(mini_batch=heads, rematerialize_for_backward=not backward)
    op = mosaic.PallasMosaicTpuKimiDeltaAttention(
        config=tuning, vjp=mosaic.PallasMosaicTpuKimiDeltaAttentionVjp(config=tuning)
    )

    def forward(_: Array, *inputs: Array) -> Array:
        *tokens, a_log, dt_bias = inputs
        options = {"use_qk_l2norm": True, "use_gate_in_kernel": True, "lower_bound": LOWER_BOUND}
        return op(*tokens, a_log=a_log, delta_time_bias=dt_bias.ravel(), **options)[0]

    def configured(*arrays: Array) -> Any:
        # Cross-compiling skips its check that the chip is v6e or later.
        with config.cross_compile(True), config.kda_chain_precision("default"):
            return (with_gradients(forward) if backward else forward)(*arrays)

    return configured


def fla(job: KdaJob, arrays: list[np.ndarray], backward: bool) -> Callable[[], list[Any]]:
    """flash-linear-attention's `chunk_kda`, ready to run on `job.arrays()`. It returns tensors."""
    import torch
    from fla.ops.kda import chunk_kda

    def tensor(x: np.ndarray) -> Any:
        return torch.from_numpy(x.astype(np.float32)).to("cuda", getattr(torch, x.dtype.name))

    by_head = (job.batch, job.tokens, job.heads, job.size)
    *inputs, cotangent = map(tensor, arrays[1:])
    inputs = [x.requires_grad_(backward) for x in inputs]

    def run() -> list[Any]:
        *tokens, beta, a_log, dt_bias = inputs
        out, _ = chunk_kda(
            *(x.view(by_head) for x in tokens),
            beta,
            A_log=a_log,
            dt_bias=dt_bias.view(-1),
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            safe_gate=True,
            lower_bound=LOWER_BOUND,
        )
        out = out.view(cotangent.shape)
        return [out, *(torch.autograd.grad(out, inputs, cotangent) if backward else ())]

    return run
