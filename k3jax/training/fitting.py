"""Settles `model.remat="auto"`: a step keeps as much for its backward pass as the device can hold.

The trace gives an estimate of a step's memory in seconds, and so a first choice. The compiler has
the last word: a step that it finds too large is compiled again with less kept.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from k3jax.costs.liveness import peak_bytes
from k3jax.costs.program import read_program
from k3jax.costs.tasks import group_into_tasks
from k3jax.errors import UserError
from k3jax.model.config import KEEPING, ModelConfig
from k3jax.parallel.async_flags import Flags
from k3jax.parallel.chips import CHIPS, GIB
from pallas_kernels.devices import target_platform

# Of a compiled step's memory over the estimate, by platform. See docs/planning.md.
USUAL_EXCESS = {"tpu": 1.15, "gpu": 1.4, "cpu": 1.15}
MOST_FULL = 0.98  # The next batch and the other compiled programs stay in memory during a step.
CPU_BYTES = 4 * GIB  # A CPU shares its memory with everything else, so a step counts on little.
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}

type Trace = Callable[[str], jax.stages.Traced]  # Of a step, with this value of `model.remat`.


class Fitted(NamedTuple):
    remat: str
    traced: jax.stages.Traced
    compiled: jax.stages.Compiled | None = None  # None: not compiled, or the compiler ran out.
    bytes: int = 0  # That the compiler asked of each device.


def device_bytes() -> int:
    """What a step may take of each of the mesh's devices. Every host must find the same."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is None or device.platform == "cpu":
        return CPU_BYTES
    listed = [chip.hbm_bytes for chip in CHIPS.values() if chip.kind == device.device_kind]
    here = jax.local_devices()[0]
    stats = here.memory_stats() if here.device_kind == device.device_kind else None
    if stats and not (listed and jax.process_count() > 1):
        listed.append(stats["bytes_limit"] >> 27 << 27)  # Hosts may differ by a little.
    return min(listed, default=CPU_BYTES)


def estimated_bytes(traced: jax.stages.Traced) -> int:
    return peak_bytes(group_into_tasks(read_program(traced)))


def likely_fullness(estimate: int, limit: int, platform: str) -> float:
    """Up to 1, a step of that estimate should be accepted once it is compiled."""
    return USUAL_EXCESS[platform] * estimate / (MOST_FULL * limit)


def choices(model: ModelConfig, trace: Trace) -> Iterator[Fitted]:
    """Those that should fit, from the fastest. The one that keeps the least always comes last."""
    if not model.remat.endswith("auto"):
        yield Fitted(model.remat, trace(model.remat))
        return
    device = (device_bytes(), target_platform())
    for name in reversed(KEEPING):
        remat = model.keeping(name).remat
        traced = trace(remat)
        if name == KEEPING[0] or likely_fullness(estimated_bytes(traced), *device) <= 1:
            yield Fitted(remat, traced)


def compile_first_fit(model: ModelConfig, trace: Trace, options: Flags) -> Fitted:
    """The last choice is returned even if it does not fit."""
    for choice in choices(model, trace):
        compiled, needed = compile_and_measure(choice.traced.lower(), options)
        if compiled and needed <= MOST_FULL * device_bytes():
            break
    return choice._replace(compiled=compiled, bytes=needed)


def compile_and_measure(
    lowered: jax.stages.Lowered, options: Flags | None = None
) -> tuple[jax.stages.Compiled | None, int]:
    """The compiled program, or None if it ran out of HBM, and the bytes that a device needs."""
    try:
        compiled = lowered.compile(dict(options or {}))
    except jax.errors.JaxRuntimeError as error:
        if options and "compile option" in str(error):
            raise UserError(
                f"This compiler does not take the flags of async_collectives ({error}); turn it "
                "off, and see docs/pods.md for setting flags yourself."
            ) from error
        return None, needed_bytes(str(error))
    sizes = compiled.memory_analysis()
    assert sizes is not None
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return compiled, held + sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes


def needed_bytes(message: str) -> int:
    """From the compiler's complaint that HBM is full, in the words of libtpu's recent versions."""
    for pattern in (
        r"\(([\d.]+)([KMGT])\) exceeds available HBM",
        r"Used ([\d.]+)([KMGT]) of \S+ hbm",
        r"Allocation \(size=(\d+)()\) would exceed memory.*hbm",
    ):
        if found := re.search(pattern, message):
            return int(float(found[1]) * _UNITS[found[2]])
    raise UserError(
        f"The compiler refused this step ({message.splitlines()[0][:400]}); try another mesh, "
        "or model.kernels=xla."
    )
