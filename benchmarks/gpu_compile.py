"""Compiles the GPU kernels for GPUs that are not there, and reports what each needs.

    python -m benchmarks.gpu_compile H100 A100 L4

It needs the `cuda-compiler` dependency group, and no driver. It yields no times.
"""

import argparse
import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.tables import markdown_table


class Gpu(NamedTuple):
    capability: str
    shared_bytes: int  # The most that one block may have.
    cores: int


GPUS = {
    "H100": Gpu("major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES", 232_448, 132),
    "A100": Gpu("major: 8 minor: 0", 166_912, 108),
    "L4": Gpu("major: 8 minor: 9", 101_376, 58),
}


def _target_config(name: str) -> str:
    """XLA's description of a GPU. Its clock and memory only steer fusion, and are an H100's."""
    gpu = GPUS[name]
    return f"""
        gpu_device_info {{
          cuda_compute_capability {{ {gpu.capability} }}
          core_count: {gpu.cores}  fpus_per_core: 128  clock_rate_ghz: 1.98
          threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
          registers_per_block_limit: 65536  registers_per_core_limit: 65536
          shared_memory_per_block: 49152  shared_memory_per_block_optin: {gpu.shared_bytes}
          shared_memory_per_core: {gpu.shared_bytes + 1024}
          block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
          memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 80000000000
        }}
        platform_name: "CUDA"  device_description_str: "NVIDIA {name}"
    """


def _compile(name: str, dtype: str, size: int, launches: dict[str, list[int]]) -> None:
    import jax
    from jax.experimental import topologies

    from benchmarks.kda_job import Job, with_gradients
    from pallas_kernels.delta_attention import gpu

    jax.devices()  # Loads the plugin.
    config = _target_config(name)
    topology = topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x1")
    mesh = jax.sharding.Mesh(topology.devices, ("x",))
    job = Job(dtype=dtype, size=size, packed=True)
    shapes = job.shapes(jax.NamedSharding(mesh, jax.P()))

    def forward(segment_ids: Any, *inputs: Any) -> Any:
        blocks = gpu.choose_blocks(dtype)._replace(
            **{k: gpu.Launch(*v) for k, v in launches.items()}
        )
        return job.ours(inputs, segment_ids, "gpu", blocks)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        jax.jit(with_gradients(forward)).lower(*shapes, shapes[3]).compile()


def find_toolkit() -> Path | None:
    nvidia = importlib.util.find_spec("nvidia")
    folders = (Path(path, "cu13") for path in (nvidia and nvidia.submodule_search_locations) or ())
    return next((path for path in folders if (path / "bin" / "ptxas").exists()), None)


def resources(
    name: str, dtype: str = "bfloat16", size: int = 128, launches: dict[str, Any] | None = None
) -> list[dict[str, Any]]:
    """Compiles in another process, whose log has the figures. Raises RuntimeError if it fails."""
    toolkit = find_toolkit()
    if toolkit is None:
        raise RuntimeError(
            "There is no CUDA compiler; run `sh scripts/setup.sh --group cuda-compiler`."
        )
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "TPU_SKIP_MDS_QUERY": "1",
        "CUDA_ROOT": str(toolkit),
        "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={toolkit} --xla_gpu_force_compilation_parallelism=1",
        "TF_CPP_MIN_LOG_LEVEL": "0",
        "TF_CPP_VMODULE": "subprocess_compilation=3,xtile_compiler=3",
    }
    request = json.dumps([name, dtype, size, launches or {}])
    command = [sys.executable, "-m", "benchmarks.gpu_compile", "--here", request]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        causes = re.findall(r"^[\w.]*Error.*", done.stderr, re.MULTILINE)
        raise RuntimeError(f"{name}: {causes[-1] if causes else done.stderr[-2000:]}")
    pattern = r"Function properties for (kda_\w+).*?(\d+) bytes spill stores.*?Used (\d+) registers"
    kernels = re.findall(pattern, done.stderr, re.DOTALL)
    shared = re.findall(r"Shared memory usage: (\d+) B", done.stderr)
    return [
        {
            "GPU": name,
            "Kernel": kernel,
            "Registers": int(registers),
            "Spilled bytes": int(spills),
            "Shared bytes": int(size),
        }
        for (kernel, spills, registers), size in zip(kernels, shared, strict=True)
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpus", nargs="*", choices=GPUS, help="(default: all)")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--size", type=int, default=128, help="of a head")
    parser.add_argument(
        "--launches",
        type=json.loads,
        help="block, warps and stages to try, as in '{\"scan\": [32, 2, 3]}'",
    )
    parser.add_argument("--here", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.here:
        return _compile(*options.here)
    try:
        settings = (options.dtype, options.size, options.launches)
        rows = [row for name in options.gpus or GPUS for row in resources(name, *settings)]
    except RuntimeError as error:
        sys.exit(str(error))
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
