"""Times other ways to do KDA's benchmark job: peers' kernels, and ours with other block sizes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from k3jax.checking import peers
from k3jax.checking.accuracy import LIMITS_AGAINST_XLA, Arrays, compare
from k3jax.checking.kda_job import Blocks, KdaJob, with_gradients
from k3jax.checking.report import Row
from k3jax.checking.timing import milliseconds
from pallas_kernels.delta_attention import gpu, tpu


def _ours(job: KdaJob, implementation: str, blocks: Blocks | None = None) -> Callable[[], Any]:
    def forward(segment_ids: Any, *inputs: Any) -> Any:
        return job.ours(inputs, segment_ids, implementation, blocks, jax.default_backend() == "cpu")

    return functools.partial(jax.jit(with_gradients(forward)), *jax.device_put(job.arrays()))


@functools.cache
def _by_xla(job: KdaJob) -> Any:
    return jax.device_get(_ours(job, "xla")())


def _row(job: KdaJob, got: Any) -> Row:
    """Compares the output, and the gradients of q, k, v, the gate and beta, with XLA's.

    So a fault in our own kernel cannot cost a peer its row.
    """
    got, want = (Arrays(each[:1], each[1:6]) for each in (got, _by_xla(job)))
    return {"Job": f"{job.tokens:,} tokens, {job.heads} heads"} | compare(
        [got], want, LIMITS_AGAINST_XLA
    )


def time_tokamax(job: KdaJob) -> Row:
    arrays = jax.device_put(job.arrays())
    for i in (1, 2, 3, 4, 5, 8):
        arrays[i] = peers.to_heads_first(job, arrays[i])
    forward = functools.partial(jax.jit(peers.tokamax(job, backward=False)), *arrays[:-1])
    both = functools.partial(jax.jit(peers.tokamax(job, backward=True)), *arrays)
    row = _row(job, [peers.from_heads_first(x) for x in both()[:6]])
    return row | {"Forward ms": milliseconds(forward), "With backward ms": milliseconds(both)}


def time_fla(job: KdaJob) -> Row:
    import torch

    arrays, wait = job.arrays(), torch.cuda.synchronize
    forward, both = peers.fla(job, arrays, backward=False), peers.fla(job, arrays, backward=True)
    return _row(job, [x.detach().float().cpu().numpy() for x in both()[:6]]) | {
        "Forward ms": milliseconds(forward, wait),
        "With backward ms": milliseconds(both, wait),
    }


def time_blocks(job: KdaJob, implementation: str, blocks: Blocks) -> Row:
    run = _ours(job, implementation, blocks)
    try:
        got = run()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {"Result": "ok", "Job": "these blocks do not fit"}
    return _row(job, got) | {"With backward ms": milliseconds(run)}


def other_blocks(implementation: str) -> dict[str, Blocks]:
    """Each changes the block sizes of one kernel."""
    if implementation == "hopper":
        return {f"{count} piece(s) to a row": count for count in (1, 2, 8)}
    if implementation == "tpu":
        forward = [
            (tpu.Blocks(*x), tpu.BACKWARD) for x in ((16, 8, 0.25), (64, 8, 0.25), (32, 32, 0))
        ]
        backward = [(tpu.FORWARD, tpu.Blocks(*x)) for x in ((8, 4, 0.5), (32, 4, 0.5))]
        names = ("forward", "backward")
        return {
            f"{names[i]} {dataclasses.astuple(pair[i])}": pair
            for i, pairs in enumerate((forward, backward))
            for pair in pairs
        }
    launches = {
        "scan": [(32, 4, 2), (64, 4, 1), (32, 4, 3), (16, 2, 2)],
        "prepare": [(32, 4, 1), (32, 8, 1), (64, 4, 1), (16, 4, 2)],
        "gradients": [(32, 4, 1), (32, 8, 1), (16, 8, 1)],
    }
    default = gpu.choose_blocks(jnp.bfloat16)
    return {
        f"{kernel} {launch}": default._replace(**{kernel: gpu.Launch(*launch)})
        for kernel, choices in launches.items()
        for launch in choices
    }
