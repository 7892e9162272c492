"""Which chip a computation is being traced for."""

import importlib
from types import ModuleType
from typing import Any

import jax
from jax.experimental.pallas import tpu as pltpu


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


def lacks_triton() -> str | None:
    """Says that the GPU kernels cannot even be interpreted, if they cannot."""
    try:
        import_triton()
    except ImportError:
        return f"the GPU kernel needs Pallas's Triton backend, which jax {jax.__version__} lacks"
    return None


def unfit_device(platform: str) -> str | None:
    """Says why our kernels for "tpu" or "gpu" cannot be compiled here, if they cannot."""
    name, kind = platform.upper(), _target_device().device_kind
    if target_platform() != platform:
        return f"the {name} kernel needs a mesh of {name}s, or interpret=True"
    if platform == "tpu" and tpu_generation() < 5:
        return f"the TPU kernel needs the VMEM of a v5e or later, not a {kind}"
    if platform == "gpu" and gpu_capability() < 80:
        too_old = f"the GPU kernel needs a chip that Pallas knows as Ampere or later, not a {kind}"
        return lacks_triton() or too_old
    return None


def tpu_or_xla() -> str:
    """The implementation of an op that has a kernel of ours for TPUs alone."""
    return "xla" if unfit_device("tpu") else "tpu"
