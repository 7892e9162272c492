"""Checks on the device what the timed job leaves out: states, padding and the other kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.kda_job import Job
from k3jax.model.quantization import pack
from pallas_kernels import kda, kda_step
from pallas_kernels.convolution.api import short_convolution
from pallas_kernels.devices import target_platform
from pallas_kernels.experts.api import grouped_matmul
from pallas_kernels.experts.mxfp4 import unpack
from pallas_kernels.gated_norm.api import gated_norm

LIMITS = {"Output error": 1e-2, "Gradient error": 3e-2}  # Relative L2, as in the tests.

type Results = tuple[Sequence[Any], Sequence[Any]]  # Outputs, and gradients.


def compare(got: Results, want: Results) -> dict[str, Any]:
    """A table's row, with the worst error among the outputs and among the gradients."""

    def error(a: Any, b: Any) -> float:
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        return float(f"{np.linalg.norm(a - b) / np.linalg.norm(b):.1e}")

    errors = {
        name: float(np.max([error(a, b) for a, b in zip(ours, theirs, strict=True)]))
        for name, ours, theirs in zip(LIMITS, got, want, strict=True)
        if ours
    }
    exact = all(x <= LIMITS[name] for name, x in errors.items())
    finite = {name: x if np.isfinite(x) else "not finite" for name, x in errors.items()}
    return {"Result": "ok" if exact else "inexact", **finite}


def _results(function: Callable[..., Any], *inputs: Any) -> Results:
    """The outputs are taken twice, since a pass with no gradient runs other kernels."""

    @jax.jit
    def with_gradients(*inputs: Any) -> Any:
        outputs, pullback = jax.vjp(function, *inputs)
        noise = [jax.random.normal(jax.random.key(0), x.shape, jnp.bfloat16) for x in outputs]
        return outputs, pullback(
            tuple(c.astype(x.dtype) for c, x in zip(noise, outputs, strict=True))
        )

    outputs, gradients = with_gradients(*inputs)
    return [*outputs, *jax.jit(function)(*inputs)], gradients


def _inputs(job: Job) -> tuple[Any, list[Any]]:
    """Segment ids, and the other arrays that `kda` takes, ending with a state."""
    ids, *inputs, _ = job.arrays()
    inputs[:4] = (x.reshape(*ids.shape, job.heads, job.size) for x in inputs[:4])
    shape = (job.batch, job.heads, job.size, job.size)
    return ids, [*inputs, np.random.default_rng(1).standard_normal(shape, np.float32)]


def _wide(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [x.astype(np.float32) for x in arrays]


def states_and_padding() -> dict[str, Any]:
    """Every result and gradient of `kda`, over several grid steps and a part of a chunk."""
    ids, inputs = _inputs(Job(batch=2, tokens=700, heads=1 if target_platform() == "cpu" else 6))
    ids[0], ids[0, :5], ids[1, 120:140], ids[1, -150:] = 1, 0, 0, 0

    def run(implementation: str | None, *inputs: Any) -> Any:
        options: Any = {"initial_state": inputs[-1], "segment_ids": ids}
        return kda(*inputs[:-1], **options | {"implementation": implementation})

    want = _results(functools.partial(run, "reference"), *_wide(inputs))
    return compare(_results(functools.partial(run, None), *inputs), want)


def step() -> dict[str, Any]:
    """`kda_step` in place, with a row that is reset, an idle one, and a block that is not full."""
    _, inputs = _inputs(Job(batch=7, tokens=1, heads=10))
    reset, active = np.arange(7) == 1, np.arange(7) != 2
    options: Any = {"segment_ids": active[:, None].astype(np.int32), "implementation": "reference"}
    start = inputs[-1] * ~reset[:, None, None, None]
    wide: Any = _wide(inputs[:-1])
    out, state = kda(*wide, **options | {"initial_state": start})
    token = jax.device_put([*(x[:, 0] for x in inputs[:5]), *inputs[5:]])
    got = jax.jit(kda_step, donate_argnums=7)(*token, reset=reset, active=active)
    return compare((got, ()), ((out[:, 0], state), ()))


def convolution_and_norm() -> dict[str, Any]:
    """The kernels on either side of KDA, against their XLA paths."""
    on_cpu = target_platform() == "cpu"
    job = Job(batch=2, tokens=150, heads=1) if on_cpu else Job(batch=2, tokens=2200, heads=12)
    ids, x, gate, history, taps, _, _, bias, _ = jax.device_put(job.arrays())
    inputs = (x, gate, history[:, :3], *_wide([taps[0, :4]]), bias[0])

    def run(options: Any, x: Any, gate: Any, history: Any, taps: Any, weight: Any) -> Any:
        x = short_convolution(x, taps, history, ids, **options)
        return x, gated_norm(x, gate, weight, 1e-5, **options)

    kernels = {"implementation": "tpu", "interpret": True} if on_cpu else {}
    want = _results(functools.partial(run, {"implementation": "xla"}), *inputs)
    return compare(_results(functools.partial(run, kernels), *inputs), want)


def packed_experts() -> dict[str, Any]:
    """The grouped matmul on MXFP4, against XLA's on the decoded matrices."""
    on_cpu = target_platform() == "cpu"
    rng, (inputs, outputs) = np.random.default_rng(0), (128, 128) if on_cpu else (3584, 3072)
    sizes = jnp.array([1, 0, 150, 7, 42])
    packed = jax.jit(pack)(rng.standard_normal((len(sizes), inputs, outputs), np.float32))
    x = jnp.asarray(rng.standard_normal((200, inputs)), jnp.bfloat16)
    kernel = ("tpu", True) if on_cpu else (None, False)
    decoded = unpack(packed, x.dtype)
    want = _results(lambda x: (grouped_matmul(x, decoded, sizes, "xla"),), x)
    return compare(_results(lambda x: (grouped_matmul(x, packed, sizes, *kernel),), x), want)
