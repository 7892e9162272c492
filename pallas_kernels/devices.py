"""Which chip a computation is being traced for."""

from typing import Any

import jax
from jax.experimental.pallas import triton


def _target_device() -> Any:
    """The mesh comes first so that compiling for an absent chip picks that chip's kernels."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.jax_default_device
    return jax.devices(device)[0] if device is None or isinstance(device, str) else device


def target_platform() -> str:
    """Returns "cpu", "gpu" or "tpu": the mesh's platform, or with no mesh the default device's."""
    platform = _target_device().platform
    return "gpu" if platform in ("cuda", "rocm") else platform


def gpu_capability() -> int:
    """The target's CUDA compute capability, as 90 for an H100, or 0 if it has none."""
    try:
        return triton.get_gpu_info().compute_capability
    except ValueError:
        return 0


def unfit_device(platform: str) -> str | None:
    """Says why the Pallas kernels for "tpu" or "gpu" cannot be compiled here, if they cannot."""
    name = platform.upper()
    if target_platform() != platform:
        return f"the {name} kernel needs a mesh of {name}s, or interpret=True"
    if platform == "gpu" and gpu_capability() < 80:
        kind = _target_device().device_kind
        return f"the GPU kernel needs NVIDIA's Ampere or later, for bfloat16, not a {kind}"
    return None
