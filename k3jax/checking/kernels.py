"""Checks a kernel against its reference on the host, and times it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from k3jax.checking.accuracy import (
    KERNEL_LIMITS,
    LIMITS_AGAINST_XLA,
    Arrays,
    compare,
    host,
    with_repeat,
)
from k3jax.checking.kernel_jobs import KernelJob, noise
from k3jax.checking.report import Row
from k3jax.checking.timing import milliseconds
from k3jax.checking.worker import Timer

REPEATS = 20  # Of a timed job, since a race may show in few of its runs.

type Function = Callable[..., tuple[jax.Array, ...]]


def on_this_device(job: KernelJob, implementation: str) -> Function:
    interpret = jax.default_backend() == "cpu"
    return functools.partial(job.run, implementation=implementation, interpret=interpret)


def cotangents_for(job: KernelJob, run: Function) -> tuple[np.ndarray, ...]:
    outputs = jax.eval_shape(run, job.constants, *job.inputs)
    return tuple(noise(*x.shape, seed=9).astype(x.dtype) for x in outputs)


def with_backward(run: Function) -> Callable[..., Arrays]:
    def both(cotangents: Any, constants: Any, *inputs: Any) -> Arrays:
        outputs, pullback = jax.vjp(functools.partial(run, constants), *inputs)
        return Arrays(outputs, pullback(cotangents))

    return both


def everything(job: KernelJob, run: Function) -> Callable[..., Arrays]:
    """The outputs are taken twice, since a pass with no gradient can run other kernels."""

    def results(cotangents: Any, *arguments: Any) -> Arrays:
        if not job.has_gradients:
            return Arrays(run(*arguments))
        outputs, gradients = with_backward(run)(cotangents, *arguments)
        return Arrays([*outputs, *run(*arguments)], gradients)

    return results


def check_kernel(job: KernelJob, implementation: str) -> Row:
    run = on_this_device(job, implementation)
    cotangents = cotangents_for(job, run)
    program = jax.jit(everything(job, run))
    runs = [jax.device_get(program(cotangents, job.constants, *job.inputs)) for _ in range(2)]
    cotangents, inputs = jax.tree.map(lambda x: x.astype(np.float32), (cotangents, job.inputs))
    with jax.default_device(host()):
        want = jax.jit(everything(job, job.reference))(cotangents, job.constants, *inputs)
    row = compare(runs, want, KERNEL_LIMITS)
    return with_repeat(row, runs[0], runs[1], must_repeat=implementation != "xla")


def _compile_for_timing(job: KernelJob, implementation: str, cotangents: Any) -> tuple[Any, Any]:
    """The forward pass, and the same with the backward pass, if there is one."""
    run, arguments = on_this_device(job, implementation), (job.constants, *job.inputs)
    donated = [len(job.inputs)] if job.is_in_place else []
    forward = jax.jit(run, donate_argnums=donated).lower(*arguments).compile()
    if not job.has_gradients:
        return forward, None
    return forward, jax.jit(with_backward(run)).lower(cotangents, *arguments).compile()


@jax.jit
def _differ(first: Arrays, second: Arrays) -> jax.Array:
    pairs = zip(*map(jax.tree.leaves, (first, second)), strict=True)
    bits = ([x.view(f"uint{8 * x.dtype.itemsize}") for x in pair] for pair in pairs)
    return jnp.stack([jnp.any(a != b) for a, b in bits]).any()


def time_kernel(job: KernelJob, implementation: str) -> Timer:
    """The timed job fills the whole device, and is too large for the host's reference.

    So it is also compared with XLA's results on the device, and repeated.
    """
    cotangents = cotangents_for(job, on_this_device(job, "xla")) if job.has_gradients else ()
    names = dict.fromkeys([implementation, "xla"])
    programs = {name: _compile_for_timing(job, name, cotangents) for name in names}

    def results(name: str, arguments: Any) -> Arrays:
        forward, both = programs[name]
        return both(*arguments) if both else Arrays(forward(*arguments[1:]))

    def timer() -> Row:
        arguments = (cotangents, job.constants, *job.inputs)
        if not job.is_in_place:
            arguments = jax.device_put(arguments)
        first = results(implementation, arguments)
        for _ in range(1 if jax.default_backend() == "cpu" else REPEATS):
            if _differ(first, again := results(implementation, arguments)):
                break
        *runs, want = jax.device_get([first, again, results("xla", arguments)])
        del first, again, arguments
        row = compare(runs, want, LIMITS_AGAINST_XLA) | {"Job": job.summary}
        row = with_repeat(row, runs[0], runs[1], must_repeat=implementation != "xla")
        d_outputs, constants, inputs = jax.device_put((cotangents, job.constants, list(job.inputs)))
        forward, both = programs[implementation]

        def run_forward() -> Any:
            outputs = forward(constants, *inputs)
            if job.is_in_place:
                inputs[-1] = outputs[-1]
            return outputs

        row["Forward ms"] = milliseconds(run_forward)
        if both:
            row["With backward ms"] = milliseconds(lambda: both(d_outputs, constants, *inputs))
        return row

    return timer
