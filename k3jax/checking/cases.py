"""The cases for this machine, most important first. The supervisor runs this module."""

import dataclasses
import importlib.metadata
import importlib.util
import os
import platform
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

import k3jax
from k3jax.checking import kda_rivals, kernel_jobs
from k3jax.checking.exchange import check_exchange
from k3jax.checking.kernel_jobs import KernelJob, Size
from k3jax.checking.kernels import check_kernel, time_kernel
from k3jax.checking.preset_speed import time_serving, time_training
from k3jax.checking.report import NO_ACCELERATOR, TIMING, Row
from k3jax.checking.supervisor import ONE_HOST_ALONE
from k3jax.checking.whole_model import CONFIG, check_engine, check_model
from k3jax.checking.worker import Case, Refusal, Timer, work
from k3jax.model.accounting import describe_kernels
from pallas_kernels import choose_kda
from pallas_kernels.delta_attention.step import step_kernels
from pallas_kernels.devices import choose, lacks_triton, tpu_or_xla
from pallas_kernels.experts.api import choose_grouped_matmul
from pallas_kernels.hopper import lacks_interpreter
from pallas_kernels.paged_attention.api import choose_paged_attention
from pallas_kernels.softmax_attention.api import choose_attention

USE_XLA = (
    "To avoid the Pallas kernels, train with --config.model.kernels=xla, serve with --kernels=xla, "
    'and load with kernels="xla".'
)
KEEP_EXPERTS_HOME = "To exchange no tokens, train with --config.mesh.expert=1."
USE_TRITON = (
    "To avoid the Hopper kernels, train with --config.model.kernels=triton, serve with "
    '--kernels=triton, and load with kernels="triton". With xla in its place there are no kernels.'
)
LACKS = {"gpu": lacks_triton, "hopper": lacks_interpreter}
BLAME_PEER = "That is another project's kernel, which k3jax does not use."


class Kernel(NamedTuple):
    name: str
    chosen: str  # The implementation that this device gets.
    checked: Callable[[Size], KernelJob]
    timed: Callable[[Size], KernelJob] | None
    for_gpus: tuple[str, ...] = ()  # The implementations that it has for them.

    def implementations(self, is_toy: bool) -> list[str]:
        """A CPU has no kernel of its own, so it interprets them all."""
        if not is_toy:
            return [self.chosen]
        return ["tpu", *(name for name in self.for_gpus if not LACKS[name]())]

    def timed_implementations(self, is_toy: bool) -> list[str]:
        """Ours first. Where Mosaic GPU is chosen, Triton is timed beside it."""
        if is_toy:
            return [[x for x in self.implementations(is_toy) if x != "hopper"][-1], "xla"]
        has_both = self.chosen == "hopper" and "gpu" in self.for_gpus and not lacks_triton()
        return list(dict.fromkeys([self.chosen, *["gpu"] * has_both, "xla"]))


def kernels() -> list[Kernel]:
    jobs, plain, dtype = kernel_jobs, tpu_or_xla(), jnp.bfloat16
    both, hopper = ("hopper", "gpu"), ("hopper",)
    kda, step = choose_kda(128, 128, dtype, -5.0)[0], choose(step_kernels(128, 128, dtype))[0]
    mla, sparse = (choose_attention(192, 128, dtype, has_mask)[0] for has_mask in (False, True))
    grouped, paged = (
        choose_grouped_matmul(128, 128, dtype)[0],
        choose_paged_attention(576, 512, dtype)[0],
    )
    experts: dict[str, Callable[[Size], KernelJob]] = {
        "experts": jobs.experts,
        "MXFP4 experts": partial(jobs.experts, is_packed=True),
        "experts in decode": partial(jobs.experts, is_decoding=True),
        "MXFP4 experts in decode": partial(jobs.experts, is_packed=True, is_decoding=True),
    }
    return [
        Kernel("KDA", kda, jobs.kda_with_states, jobs.kda_benchmark, both),
        Kernel("KDA in pieces", kda, jobs.kda_in_pieces, None, hopper),
        Kernel("KDA in decode", step, jobs.kda_decoding, jobs.kda_decoding, hopper),
        Kernel("KDA in slots", step, jobs.kda_in_slots, jobs.kda_in_slots, hopper),
        Kernel("convolution", plain, jobs.convolution, jobs.convolution),
        Kernel("norm", plain, jobs.norm, jobs.norm),
        Kernel("MLA", mla, jobs.mla, jobs.mla, both),
        Kernel("MLA in blocks", mla, jobs.mla_in_blocks, None, both),
        Kernel("MLA in prefill", mla, jobs.mla_in_prefill, None, both),
        Kernel("sparse MLA", sparse, jobs.sparse_mla, None, hopper),
        *(Kernel(name, grouped, job, job, both) for name, job in experts.items()),
        Kernel("paged attention", paged, jobs.paged, jobs.paged, hopper),
        *(
            [Kernel("KDA on many heads", kda, jobs.kda_on_many_heads, None)]
            if kda == "hopper"
            else []
        ),
    ]


def _with_job(
    action: Callable[[KernelJob, str], Row | Timer],
    make_job: Callable[[Size], KernelJob],
    size: Size,
    implementation: str,
) -> Row | Timer:
    return action(make_job(size), implementation)


def _mend(implementation: str) -> str | None:
    return {"xla": None, "hopper": USE_TRITON}.get(implementation, USE_XLA)


def _checks(is_toy: bool) -> Iterator[Case]:
    size = Size.TOY if is_toy else Size.CHECKED
    for kernel in kernels():
        for name in kernel.implementations(is_toy):
            run = partial(_with_job, check_kernel, kernel.checked, size, name)
            is_slow = is_toy and name == "hopper"  # Its interpreter calls Python for each load.
            yield Case(f"{kernel.name} ({name})", run, _mend(name), is_optional=is_slow)
    if jax.local_device_count() > 1:
        yield Case("token exchange", partial(check_exchange, size), KEEP_EXPERTS_HOME)
    by_dtype = {"bfloat16": "auto", "float32": "auto"}
    if is_toy:
        by_dtype = {
            "bfloat16": "xla" if lacks_triton() else "interpret_gpu",
            "float32": "interpret",
        }
    for dtype, setting in by_dtype.items():
        yield Case(f"model in {dtype}", partial(check_model, size, dtype, setting), USE_XLA)
        yield Case(f"engine in {dtype}", partial(check_engine, size, dtype, setting), USE_XLA)


def _timings(is_toy: bool) -> Iterator[Case]:
    size = Size.TOY if is_toy else Size.TIMED
    yield Case("training of small", partial(time_training, size), USE_XLA)
    yield Case("prefill of small", partial(time_serving, size, is_prefill=True), USE_XLA)
    yield Case("decode of small", partial(time_serving, size, is_prefill=False), USE_XLA)
    for kernel in kernels():
        for name in kernel.timed_implementations(is_toy):
            if kernel.timed:
                run = partial(_with_job, time_kernel, kernel.timed, size, name)
                yield Case(f"{kernel.name} ({name})", run, _mend(name))

    # These compile as they run, so each is a timer from the start.
    def alone(name: str, timer: Timer, mend: str | None, is_optional: bool = False) -> Case:
        return Case(name, lambda: timer, mend, is_optional)

    job, backend = kernel_jobs.benchmark_job(size), jax.default_backend()
    if backend == "tpu" and importlib.util.find_spec("tokamax"):
        yield alone("KDA (tokamax)", partial(kda_rivals.time_tokamax, job), BLAME_PEER)
    if backend == "gpu" and importlib.util.find_spec("fla"):
        yield alone("KDA (fla)", partial(kda_rivals.time_fla, job), BLAME_PEER)
    if (own := kernels()[0].timed_implementations(is_toy)[0]) != "xla":
        for label, blocks in kda_rivals.other_blocks(own).items():
            timer = partial(kda_rivals.time_blocks, job, own, blocks)
            yield alone(f"blocks of {label}", timer, None, is_optional=True)


def _machine(is_toy: bool) -> dict[str, str]:
    device = jax.local_devices()[0]
    packages = ", ".join(f"{x} {importlib.metadata.version(x)}" for x in ("jax", "jaxlib", "flax"))
    machine = {
        "Device": f"{jax.local_device_count()} x {device.device_kind}",
        "Runtime": " ".join(device.client.platform_version.split()),
        "Software": f"k3jax {k3jax.__version__}, {packages}, Python {platform.python_version()}",
        "Host": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "Kernels": describe_kernels(dataclasses.replace(CONFIG, dtype="bfloat16")),
    }
    if is_toy:
        machine["Device"] = NO_ACCELERATOR
        machine["Kernels"] = "interpreted, at toy sizes whose times mean nothing"
    flags = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "JAX_DEFAULT_MATMUL_PRECISION")
    return machine | {name: os.environ[name] for name in flags if os.environ.get(name)}


def describe() -> tuple[dict[str, str], list[Case]]:
    if jax.config.jax_num_cpu_devices < 2:
        jax.config.update("jax_num_cpu_devices", 2)  # So that a CPU has tokens to exchange.
    if jax.process_count() > 1:
        raise Refusal(f"k3jax check works on one host at a time. {ONE_HOST_ALONE}")
    is_toy = jax.default_backend() == "cpu"
    timings = (case._replace(name=TIMING + case.name) for case in _timings(is_toy))
    return _machine(is_toy), [*_checks(is_toy), *timings]


if __name__ == "__main__":
    work(describe)
