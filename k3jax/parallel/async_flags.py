"""The compiler flags that let collectives run beside computation. None has met a device yet.

The TPUs' are those that MaxText trains with. They are given to the one compile of the training
step and not to the process, since libtpu aborts at an unknown flag in its environment.
"""

from collections.abc import Mapping

import jax

from k3jax.parallel.chips import chip_name

type Flags = Mapping[str, bool | int | str]

_TPU = {
    "xla_enable_async_all_gather": "true",
    "xla_enable_async_collective_permute": "true",
    "xla_tpu_enable_async_ragged_all_to_all": "true",
    "xla_tpu_overlap_compute_collective_tc": "true",
}
# A gather advances inside the fusions that it runs under.
_FUSED = {
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
}
# The SparseCores take the gathers, scatters and all-reduces, and leave the exchange of tokens.
_SPARSE_CORES = {
    f"xla_tpu_enable_sparse_core_collective_offload_{name}": value
    for name, value in [
        ("all_gather", "true"),
        ("reduce_scatter", "true"),
        ("all_reduce", "true"),
        ("ragged_all_to_all", "false"),
    ]
}
FLAGS: dict[str, Flags] = {
    "v5e": _TPU | _FUSED,
    "v5p": _TPU | {"xla_tpu_enable_async_collective_fusion": "false"},  # It refuses that fusion.
    "v6e": _TPU | _FUSED,
    "tpu7x": _TPU | _SPARSE_CORES,
    # One collective is in flight at a time, so each sublayer's weights had better make one.
    "gpu": {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        "xla_gpu_all_gather_combine_threshold_bytes": 2**31,
        "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**31,
    },
}


def async_flags() -> Flags | None:
    """For the current mesh's device, or None if there are none for it."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is None or device.platform in ("gpu", "cuda"):
        return device and FLAGS["gpu"]
    return FLAGS.get(chip_name(device.device_kind) or "")
