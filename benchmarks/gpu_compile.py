"""Compiles the GPU kernels for GPUs that are not there, and reports what each needs.

    python -m benchmarks.gpu_compile H100 A100 L4

It needs the `cuda-compiler` dependency group, and no driver. It yields no times.
"""

import argparse
import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from k3jax.checking.report import markdown_table
from k3jax.parallel.chips import CHIPS
from k3jax.planning.gpus import absent_gpus, has_cuda_compiler

GPUS = {name.upper(): CHIPS[name] for name in ("h100", "a100", "l4")}
MARK = "Now compiling: "  # Divides the compiler's log.


def _expert_programs(dtype: str) -> dict[str, tuple[Any, ...]]:
    """Each is a function, then the shapes and dtypes of its arguments. The matrices are K3's."""
    from pallas_kernels.experts.gpu import multiply, weight_gradient
    from pallas_kernels.experts.mxfp4 import GROUP, Packed

    def packed(x: Any, codes: Any, scales: Any, sizes: Any, transpose: bool = False) -> Any:
        return multiply(x, Packed(codes, scales), sizes, transpose=transpose)

    def parts(matrices: int) -> list[Any]:
        return [((matrices, 3584 // n, 3072), "uint8") for n in (2, GROUP)]

    x, d_out, few = (((rows, n), dtype) for rows, n in ((16384, 3584), (16384, 3072), (64, 3584)))
    plain, sizes = ((14, 3584, 3072), dtype), ((14,), "int32")
    return {
        "forward": (multiply, x, plain, sizes),
        "transposed": (functools.partial(multiply, transpose=True), d_out, plain, sizes),
        "backward": (weight_gradient, x, d_out, sizes),
        "decode": (multiply, few, plain, sizes),
        "MXFP4 forward": (packed, x, *parts(14), sizes),
        "MXFP4 transposed": (functools.partial(packed, transpose=True), d_out, *parts(14), sizes),
        "MXFP4 decode": (packed, few, *parts(14), sizes),
        "MXFP4 decode, 3 GB stack": (packed, few, *parts(560), sizes),
    }


def _attention_program(dtype: str) -> tuple[Any, ...]:
    import jax

    from pallas_kernels.softmax_attention.api import causal_attention

    def both_passes(*arrays: Any) -> Any:
        out, pullback = jax.vjp(lambda q, k, v: causal_attention(q, k, v, None, "gpu")[0], *arrays)
        return pullback(out)

    return both_passes, *(((1, 32, 8192, size), dtype) for size in (192, 192, 128))


def _compile(name: str, dtype: str, size: int, launches: dict[str, list[int]]) -> None:
    import jax

    from k3jax.checking.kda_job import KdaJob, with_gradients
    from pallas_kernels.delta_attention import gpu

    mesh = jax.sharding.Mesh(absent_gpus(GPUS[name], 1), ("x",))
    job, whole = KdaJob(dtype=dtype, size=size, packed=True), jax.NamedSharding(mesh, jax.P())
    shapes = job.shapes(whole)

    def forward(segment_ids: Any, *inputs: Any) -> Any:
        changes = {kernel: gpu.Launch(*launch) for kernel, launch in launches.items()}
        return job.ours(
            inputs, segment_ids, "gpu", gpu.choose_blocks(inputs[0].dtype)._replace(**changes)
        )

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        print(f"{MARK}KDA", file=sys.stderr, flush=True)
        jax.jit(with_gradients(forward)).lower(*shapes, shapes[3]).compile()
        programs = _expert_programs(dtype)
        if dtype == "bfloat16":
            programs["MLA"] = _attention_program(dtype)
        for label, (function, *arguments) in programs.items():
            print(f"{MARK}{label}", file=sys.stderr, flush=True)
            shapes = [jax.ShapeDtypeStruct(*each, sharding=whole) for each in arguments]
            jax.jit(function).lower(*shapes).compile()


def resources(
    name: str, dtype: str = "bfloat16", size: int = 128, launches: dict[str, Any] | None = None
) -> list[dict[str, Any]]:
    """Compiles in another process, whose log has the figures. Raises RuntimeError if it fails."""
    if not has_cuda_compiler():
        raise RuntimeError(
            "There is no CUDA compiler; run `sh scripts/setup.sh --group cuda-compiler`."
        )
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "TPU_SKIP_MDS_QUERY": "1",
        "XLA_FLAGS": "--xla_gpu_force_compilation_parallelism=1",
        "TF_CPP_MIN_LOG_LEVEL": "0",
        "TF_CPP_VMODULE": "subprocess_compilation=3,xtile_compiler=3",
    }
    request = json.dumps([name, dtype, size, launches or {}])
    command = [sys.executable, "-m", "benchmarks.gpu_compile", "--here", request]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        causes = re.findall(r"^[\w.]*Error.*", done.stderr, re.MULTILINE)
        raise RuntimeError(f"{name}: {causes[-1] if causes else done.stderr[-2000:]}")
    ours = r"(?:kda|grouped|attention)_\w+"
    pattern = rf"properties for ({ours}).*?(\d+) bytes spill stores.*?Used (\d+) regis"
    rows = []
    for log in done.stderr.split(MARK)[1:]:
        kernels = re.findall(pattern, log, re.DOTALL)
        # XLA's own reductions go through Triton too, and use next to none.
        shared = [x for x in re.findall(r"Shared memory usage: (\d+) B", log) if int(x) > 4096]
        for (kernel, spills, registers), size in zip(kernels, shared, strict=True):
            rows.append(
                {
                    "GPU": name,
                    "Job": log.splitlines()[0],
                    "Kernel": kernel,
                    "Registers": int(registers),
                    "Spilled bytes": int(spills),
                    "Shared bytes": int(size),
                }
            )
    return rows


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
