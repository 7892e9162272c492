"""Which chip a computation is being traced for, and the rule that picks an op's kernel for it.

Every op has the implementations "xla" and "reference", which run anywhere. "reference" is plain
jax.numpy with no hand-written derivative, so it alone allows `jax.jvp` and second derivatives.
"tpu", "hopper" and "gpu" are Pallas kernels, which each op describes to the rule as a `Kernel`.
"hopper" is in Mosaic GPU, for an H100 or an H200. "gpu" is in Triton, for Ampere or later.
"""

import importlib
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
from jax.experimental.pallas import tpu as pltpu

# As an `implementation`, it picks as None does, but gives an H100 or an H200 the Triton kernels.
WITHOUT_HOPPER = "triton"
# True runs a kernel in Pallas's interpreter. Its parameters simulate a TPU's memory and cores too.
type Interpret = bool | pltpu.InterpretParams


def _target_device() -> Any:
    """The mesh comes first so that compiling for an absent chip picks that chip's kernels."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.jax_default_device
    return jax.devices(device)[0] if device is None or isinstance(device, str) else device


def target_platform() -> str:
    """Returns "cpu", "gpu" or "tpu": the mesh's platform, or with no mesh the default device's."""
    platform = _target_device().platform
    return "gpu" if platform in ("cuda", "rocm") else platform


def tpu_generation() -> int:
    """The target's, as 6 for a v6e, or 0 if it is no TPU that Pallas knows."""
    return pltpu.get_tpu_info().generation if pltpu.is_tpu_device() else 0


def tpu_cores() -> int:
    """How many cores share a kernel's parallel axes: 2 on a v4 or a v5p, and otherwise 1."""
    return pltpu.get_tpu_info().num_cores if pltpu.is_tpu_device() else 1


def cores_per_row(rows: int) -> int:
    """The cores that a grid's second parallel axis must keep busy, after a first one of `rows`."""
    return tpu_cores() if rows % tpu_cores() else 1


def import_triton() -> ModuleType:
    """Pallas's Triton backend, which the GPU kernels use. Not every JAX has one."""
    return importlib.import_module("jax.experimental.pallas.triton")


def gpu_capability() -> int:
    """The target's CUDA compute capability, as 90 for an H100, or 0 if Pallas knows of none."""
    try:
        return import_triton().get_gpu_info().compute_capability
    except (ImportError, ValueError):
        return 0


def is_hopper() -> bool:
    """By its name, such as H100, H20 or GH200, which is all that is known of an absent GPU."""
    is_named = re.search(r"\bG?H[1-8]00?\b", _target_device().device_kind)
    return target_platform() == "gpu" and bool(is_named)


def is_large_gpu() -> bool:
    """Whether a block may have 227 kB of shared memory. The interpreter has no limit."""
    return target_platform() != "gpu" or 90 <= gpu_capability() < 110


def lacks_triton() -> str | None:
    """Says that the GPU kernels cannot even be interpreted, if they cannot."""
    try:
        import_triton()
    except ImportError:
        return f"the GPU kernel needs Pallas's Triton backend, which jax {jax.__version__} lacks"
    return None


class Kernel(NamedTuple):
    """What an op's Pallas kernel for one platform can do with the job at hand.

    Attributes:
        limit: Why it cannot do the job. Asking for it by name then raises.
        drawback: Why XLA is the better choice. Asking for it by name still gets it.
        left_to_xla: Why XLA does this job even if the kernel is named. A model names one
            implementation for all its ops and shapes, down to a single token.
        oldest_tpu: The first generation that runs it. Ours need the VMEM of a v5e.
    """

    limit: str | None = None
    drawback: str | None = None
    left_to_xla: str | None = None
    oldest_tpu: int = 5


type Kernels = Mapping[str, Kernel]  # By name: "tpu", "hopper" or "gpu".
NO_GPU_KERNEL = Kernel(left_to_xla="there is no GPU kernel")
HOPPER_ALONE = Kernel(left_to_xla="the only GPU kernel is for an H100 or an H200")


def tpu_only(is_suited: bool) -> Kernels:
    """For an op whose one kernel is for TPUs, and which suits some shapes only."""
    return {
        "tpu": Kernel(left_to_xla=None if is_suited else "the TPU kernel does not suit this shape"),
        "hopper": NO_GPU_KERNEL,
        "gpu": NO_GPU_KERNEL,
    }


def _unfit_device(platform: str, kernel: Kernel) -> str | None:
    """Says why a kernel for `platform` cannot be compiled for the target, if it cannot."""
    name, kind = platform.upper(), _target_device().device_kind
    if platform == "hopper":
        return None if is_hopper() else "the Hopper kernel needs H100s or H200s, or interpret=True"
    if target_platform() != platform:
        return f"the {name} kernel needs a mesh of {name}s, or interpret=True"
    if platform == "tpu" and tpu_generation() < kernel.oldest_tpu:
        oldest = "the VMEM of a v5e" if kernel.oldest_tpu == 5 else f"a v{kernel.oldest_tpu}"
        return f"the TPU kernel needs {oldest} or later, not a {kind}"
    if platform == "gpu" and gpu_capability() < 80:
        too_old = f"the GPU kernel needs a chip that Pallas knows as Ampere or later, not a {kind}"
        return lacks_triton() or too_old
    return None


def choose(kernels: Kernels) -> tuple[str, str | None]:
    """Returns the implementation that the target gets, and the reason if that is a fallback."""
    first_reason = None
    for name in ("hopper", "gpu") if is_hopper() else (target_platform(),):
        if kernel := kernels.get(name):
            reason = (
                kernel.left_to_xla or _unfit_device(name, kernel) or kernel.drawback or kernel.limit
            )
            if not reason:
                return name, first_reason
            first_reason = first_reason or reason
    return "xla", first_reason


def resolve(op: str, kernels: Kernels, implementation: str | None, interpret: Interpret) -> str:
    """Turns an op's `implementation` argument into the name of the one to run.

    Raises:
        ValueError: The op has none of that name, or that one cannot do the job.
    """
    if implementation is None:
        return choose(kernels)[0]
    if implementation == WITHOUT_HOPPER:
        return choose({name: kernel for name, kernel in kernels.items() if name != "hopper"})[0]
    names = ("reference", "xla", *kernels)
    if implementation not in names:
        raise ValueError(f"{op} has no {implementation!r} implementation; use one of {names}.")
    if implementation not in kernels:
        return implementation
    kernel = kernels[implementation]
    if kernel.left_to_xla:
        return "xla"
    if reason := kernel.limit or (None if interpret else _unfit_device(implementation, kernel)):
        raise ValueError(f"{op}: {reason}. implementation='xla' can do this job.")
    return implementation


def tpu_or_xla() -> str:
    """What the target gets of an op whose one kernel is for TPUs, on shapes that suit it."""
    return choose(tpu_only(is_suited=True))[0]
