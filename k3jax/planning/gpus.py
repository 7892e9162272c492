"""NVIDIA GPUs that can be compiled for but not run on. This takes no driver."""

import importlib.metadata
import importlib.util
from pathlib import Path
from typing import Any

from k3jax.errors import require
from k3jax.extras import pip_command
from k3jax.parallel.chips import GIB, GPUS_A_HOST, Chip


def has_cuda_compiler() -> bool:
    """XLA's half of it is JAX's CUDA plugin, and the other half is NVIDIA's ptxas."""
    has_plugin = any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13))
    nvidia = importlib.util.find_spec("nvidia")
    folders = (nvidia and nvidia.submodule_search_locations) or ()
    return has_plugin and any(list(Path(folder).glob("*/bin/ptxas")) for folder in folders)


def target_config(chip: Chip) -> str:
    """XLA's description of a GPU. The clock and the L2 only steer fusion, and are an H100's."""
    assert chip.cuda
    (major, minor), multiprocessors, shared_bytes = chip.cuda
    extension = "feature_extension: ACCELERATED_FEATURES" if major == 9 else ""
    return f"""
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
          core_count: {multiprocessors}  fpus_per_core: 128  clock_rate_ghz: 1.98
          threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
          registers_per_block_limit: 65536  registers_per_core_limit: 65536
          shared_memory_per_block: 49152  shared_memory_per_block_optin: {shared_bytes}
          shared_memory_per_core: {shared_bytes + 1024}
          block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
          memory_bandwidth: {int(chip.hbm_bytes_per_s)}  l2_cache_size: 52428800
          device_memory_size: {int(chip.hbm_gib * GIB)}
        }}
        platform_name: "CUDA"  device_description_str: "{chip.kind}"
    """


def absent_gpus(chip: Chip, count: int) -> list[Any]:
    """A process can compile for only one kind of GPU. JAX must be set to the CPU platform."""
    import jax
    from jax.experimental import topologies

    plugin = f"jax-cuda13-plugin=={importlib.metadata.version('jaxlib')}"
    require(
        has_cuda_compiler(),
        "The CUDA compiler is not installed. Add --nocompile for a rough plan, or install it. With "
        "no GPU, other commands then need JAX_PLATFORMS=cpu to start quietly. On Linux, run: "
        f"{pip_command(plugin, 'nvidia-cuda-nvcc')}",
    )
    jax.devices()  # Loads the plugin.
    each = min(count, GPUS_A_HOST)
    layout = f"1x{count // each}x{each}"
    config = target_config(chip)
    return topologies.get_topology_desc("", "cuda", target_config=config, topology=layout).devices
