"""The cases of `benchmarks.device`, most important first, and the worker that runs them."""

import dataclasses
import functools
import importlib.util
import json
import os
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import device_checks, peers
from benchmarks.kda_job import Job, with_gradients
from benchmarks.timing import median_seconds
from pallas_kernels import choose_kda, kda_step
from pallas_kernels.delta_attention import gpu, tpu
from pallas_kernels.devices import target_platform

type Row = dict[str, Any]
# Takes a job and whether to add the backward pass. What it returns runs that, and gives the arrays.
type Runner = Callable[[Job, bool], Callable[[], Any]]


def _on_cpu() -> bool:
    return target_platform() == "cpu"


def _main_job() -> Job:
    return Job(tokens=128, heads=1) if _on_cpu() else Job()


@functools.cache
def _arrays(job: Job) -> list[np.ndarray]:
    return job.arrays()


def ours(implementation: str, blocks: Any = None) -> Runner:
    def runner(job: Job, backward: bool) -> Callable[[], Any]:
        def forward(segment_ids: Any, *inputs: Any) -> Any:
            return job.ours(inputs, segment_ids, implementation, blocks, interpret=_on_cpu())

        arrays = jax.device_put(_arrays(job))
        if implementation == "reference":
            arrays[1:] = (x.astype(jnp.float32) for x in arrays[1:])
        if backward:
            return functools.partial(jax.jit(with_gradients(forward)), *arrays)
        return functools.partial(jax.jit(forward), *arrays[:-1])

    return runner


def _tokamax(job: Job, backward: bool) -> Callable[[], Any]:
    arrays = jax.device_put(_arrays(job))
    for i in (1, 2, 3, 4, 5, 8):
        arrays[i] = peers.to_heads_first(job, arrays[i])
    return functools.partial(jax.jit(peers.tokamax(job, backward)), *arrays[: 8 + backward])


def _fla(job: Job, backward: bool) -> Callable[[], Any]:
    return peers.fla(job, _arrays(job), backward)


def _errors(got: Any, want: Any) -> Row:
    """Of the output, and the worst of the gradients of q, k, v, the gate and beta."""
    return device_checks.compare((got[:1], got[1:6]), (want[:1], want[1:6]))


def _milliseconds(run: Callable[[], Any]) -> float:
    """Calls are queued ten at a time, which hides the time that the host takes over each."""
    calls = 1 if _on_cpu() else 10

    def several() -> Any:
        for _ in range(calls):
            results = run()
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.synchronize()
        return results

    return round(1000 * median_seconds({"": several}, rounds=5)[""] / calls, 3)


@functools.cache
def _results(implementation: str, job: Job) -> Any:
    return jax.device_get(ours(implementation)(job, True)())


def _times(runner: Runner, job: Job, both: Callable[[], Any]) -> Row:
    forward = {} if job.packed else {"Forward ms": _milliseconds(runner(job, False))}
    return forward | {"With backward ms": _milliseconds(both)}


def _check_and_time(implementation: str, packed: bool = False) -> Row:
    job = dataclasses.replace(_main_job(), packed=packed)
    # The reference keeps every token's state for its backward pass, so the check is shorter.
    short = dataclasses.replace(job, tokens=min(job.tokens, 512))
    runner = ours(implementation)
    both = runner(job, True)
    got = both() if short == job else runner(short, True)()
    return _errors(got, _results("reference", short)) | _times(runner, job, both)


def _peer(runner: Runner, implementation: str, convert: Callable[[Any], Any]) -> Row:
    """Its errors are against our results on the whole job, since it tunes itself for each size."""
    job = _main_job()
    both = runner(job, True)
    got = [convert(x) for x in both()[:6]]
    return _errors(got, _results(implementation, job)) | _times(runner, job, both)


def _try_blocks(implementation: str, blocks: Any) -> Row:
    """Its errors are against the kernel's own block sizes."""
    run = ours(implementation, blocks)(_main_job(), True)
    try:
        got = run()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {"Result": "does not fit"}
    row = _errors(got, _results(implementation, _main_job()))
    return row | {"With backward ms": _milliseconds(run)}


def _decode() -> Row:
    job = Job(batch=2, tokens=1, heads=2) if _on_cpu() else Job(batch=32, tokens=1, heads=96)
    _, *inputs, _ = jax.device_put(job.arrays())
    inputs[:5] = (*(x.reshape(job.batch, job.heads, -1) for x in inputs[:4]), inputs[4][:, 0])
    state = jnp.zeros((job.batch, job.heads, job.size, job.size))
    step = jax.jit(kda_step, donate_argnums=7)

    def run() -> Any:
        nonlocal state
        out, state = step(*inputs, state)
        return out

    return device_checks.step() | {"Forward ms": _milliseconds(run)}


def _training_step() -> Row:
    """One micro-batch of the preset on one device, with the optimiser's update."""
    import k3jax
    from k3jax.training.optimizer import init_optimizer
    from k3jax.training.presets import freeze
    from k3jax.training.step import TrainState, train_step

    config = freeze("small")
    rows = config.data.batch_size // config.accumulation_steps
    shape = (1, rows, config.data.sequence_length)
    sizes = dataclasses.replace(config.model, vocab_size=config.data.vocab_size)
    if _on_cpu():
        shape = (1, 1, 16)
        sizes = dataclasses.replace(sizes, vocab_size=64, width=32, layers="K", kda_heads=1)
    ids = np.random.default_rng(0).integers(sizes.vocab_size or 1, size=shape, dtype=np.int32)
    batch = jax.device_put(
        {
            "tokens": ids,
            "targets": np.roll(ids, -1, axis=-1),
            "segment_ids": np.ones_like(ids),
            "weights": np.ones(shape, np.float32),
        }
    )
    model = k3jax.create_model(sizes)
    state = TrainState(model, jax.jit(init_optimizer)(model))
    losses: list[Any] = []

    def run() -> Any:
        nonlocal state
        state, metrics = train_step(state, batch, len(losses) + 1, config.optimizer, config.steps)
        losses.append(metrics["loss"])
        return state

    seconds = median_seconds({"": run}, rounds=5)[""]
    return {
        "Result": "ok" if losses[-1] < losses[0] else "inexact: the loss did not fall",
        "With backward ms": round(1000 * seconds, 1),
        "Tokens/s": round(ids.size / seconds),
    }


def _other_blocks(implementation: str) -> dict[str, Any]:
    """Each changes the block sizes of one kernel."""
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


def cases() -> dict[str, Callable[[], Row]]:
    platform, chosen = target_platform(), choose_kda(128, 128, jnp.bfloat16, -5.0)[0]
    kernels = ["tpu", "gpu"] if _on_cpu() else [chosen] * (chosen != "xla")
    partial = functools.partial
    found: dict[str, Any] = {name: partial(_check_and_time, name) for name in (*kernels, "xla")}
    found[f"{chosen}, packed"] = partial(_check_and_time, chosen, packed=True)
    found[f"{chosen}, states"] = device_checks.states_and_padding
    found["decode"] = _decode
    if platform != "gpu":
        found["convolution and norm"] = device_checks.convolution_and_norm
    found["MXFP4 experts"] = device_checks.packed_experts
    found["training"] = _training_step
    if platform == "tpu" and importlib.util.find_spec("tokamax"):
        found["tokamax"] = partial(_peer, _tokamax, chosen, peers.from_heads_first)
    if platform == "gpu" and importlib.util.find_spec("fla"):
        found["fla"] = partial(_peer, _fla, chosen, lambda x: x.detach().float().cpu().numpy())
    for name in kernels[-1:]:
        for label, blocks in list(_other_blocks(name).items())[: 1 if _on_cpu() else None]:
            found[f"{name} blocks: {label}"] = partial(_try_blocks, name, blocks)
    return found


def main(only: str, *done: str) -> None:
    # Libraries print too, so the messages get standard output to themselves.
    with os.fdopen(os.dup(1), "w", buffering=1) as messages:
        os.dup2(2, 1)
        try:
            chosen = {name: case for name, case in cases().items() if re.search(only, name)}
            job, (kernel, reason) = _main_job(), choose_kda(128, 128, jnp.bfloat16, -5.0)
            machine = {
                "device": jax.devices()[0].device_kind,
                "jax": jax.__version__,
                "job": f"{job.tokens} tokens x {job.heads} heads of {job.size} in {job.dtype}",
                "kda picks": kernel + (f" ({reason})" if reason else ""),
                "kernels": "interpreted" if _on_cpu() else "compiled",
            }
            print(json.dumps({"machine": machine, "cases": list(chosen)}), file=messages)
            for name, case in chosen.items():
                if name not in done:
                    print(json.dumps({"Case": name, **case()}), file=messages)
        except Exception as error:  # The device may be unusable now, so a new worker carries on.
            traceback.print_exc()
            cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            print(json.dumps({"error": cause}), file=messages)


if __name__ == "__main__":
    main(*sys.argv[1:])
