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
LOWERED = "Lowered for Mosaic:"


def _expert_programs(dtype: str, implementation: str) -> dict[str, tuple[Any, ...]]:
    """Each is a function, then the shapes and dtypes of its arguments. The matrices are K3's."""
    from pallas_kernels.experts import gpu, hopper
    from pallas_kernels.experts.mxfp4 import GROUP, Packed

    kernels: Any = hopper if implementation == "hopper" else gpu
    multiply, weight_gradient = kernels.multiply, kernels.weight_gradient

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


def _attention_program(dtype: str, implementation: str) -> tuple[Any, ...]:
    import jax

    from pallas_kernels.softmax_attention.api import causal_attention

    def both_passes(*arrays: Any) -> Any:
        out, pullback = jax.vjp(
            lambda q, k, v: causal_attention(q, k, v, None, implementation)[0], *arrays
        )
        return pullback(out)

    return both_passes, *(((1, 32, 8192, size), dtype) for size in (192, 192, 128))


def _programs_of_hopper_alone() -> dict[str, tuple[Any, ...]]:
    from k3jax.checking.kda_job import KdaJob
    from pallas_kernels import kda_step
    from pallas_kernels.paged_attention.api import paged_attention
    from pallas_kernels.softmax_attention.api import Flash
    from pallas_kernels.softmax_attention.ranges import Ranges

    def masked(q: Any, k: Any, v: Any, first: Any, last: Any, mask: Any) -> Any:
        flash, ranges = Flash("hopper", False), Ranges(first, last, True, mask)
        out, peak, log_total = flash.forward(q, k, v, ranges)
        return flash.backward(q, k, v, ranges, log_total, peak, out)

    def whole_rows(segment_ids: Any, *inputs: Any) -> Any:
        return job.ours(inputs, segment_ids, "hopper")

    job, half, bounds = KdaJob(heads=96, packed=True), "bfloat16", ((1, 2048), "int32")
    attended = [((1, 32, 2048, size), half) for size in (192, 192, 128)]
    token = [*[((32, 96, 128), half)] * 4, ((32, 96), half), ((96,), half), ((96, 128), half)]
    pool, pages = ((24, 512, 256, 576), "uint16"), [((32, n), "int32") for n in (64, 96)]
    paged = functools.partial(paged_attention, value_size=512)
    return {
        "KDA, 96 heads": (whole_rows, *((x.shape, x.dtype) for x in job.shapes())),
        "KDA in decode": (kda_step, *token, ((32, 96, 128, 128), "float32")),
        "sparse MLA": (masked, *attended, bounds, bounds, ((1, 2048, 2048), "bool")),
        "MLA in decode": (paged, ((32, 96, 576), half), pool, ((), "int32"), *pages),
    }


def _compile(
    name: str, implementation: str, dtype: str, size: int, launches: dict[str, list[int]]
) -> None:
    import jax

    from k3jax.checking.kda_job import KdaJob, with_gradients
    from pallas_kernels.delta_attention import gpu

    mesh = jax.sharding.Mesh(absent_gpus(GPUS[name], 1), ("x",))
    job, whole = KdaJob(dtype=dtype, size=size, packed=True), jax.NamedSharding(mesh, jax.P())
    shapes = job.shapes(whole)

    def forward(segment_ids: Any, *inputs: Any) -> Any:
        if implementation == "hopper":
            return job.ours(inputs, segment_ids, implementation)
        changes = {kernel: gpu.Launch(*launch) for kernel, launch in launches.items()}
        return job.ours(
            inputs, segment_ids, "gpu", gpu.choose_blocks(inputs[0].dtype)._replace(**changes)
        )

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        arguments = [(x.shape, x.dtype) for x in (*shapes, shapes[3])]
        programs: dict[str, Any] = {"KDA": (with_gradients(forward), *arguments)}
        programs |= _expert_programs(dtype, implementation)
        if dtype == "bfloat16":
            programs["MLA"] = _attention_program(dtype, implementation)
        if implementation == "hopper":
            programs |= _programs_of_hopper_alone()
        for label, (function, *arguments) in programs.items():
            print(f"{MARK}{label}", file=sys.stderr, flush=True)
            shapes = [jax.ShapeDtypeStruct(*each, sharding=whole) for each in arguments]
            lowered = jax.jit(function).lower(*shapes)
            # Mosaic reports its shared memory in this order, with no names.
            print(LOWERED, *re.findall(r"(\w+)_mosaic_gpu\\", lowered.as_text()), flush=True)
            lowered.compile()


def resources(
    name: str,
    implementation: str,
    dtype: str = "bfloat16",
    size: int = 128,
    launches: dict[str, Any] | None = None,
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
    if implementation == "hopper":
        environment["MOSAIC_GPU_DUMP_RESOURCES"] = "1"
    request = json.dumps([name, implementation, dtype, size, launches or {}])
    command = [sys.executable, "-u", "-m", "benchmarks.gpu_compile", "--here", request]
    streams: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, env=environment, text=True, check=False, **streams)
    if done.returncode:
        causes = re.findall(r"^[\w.]*Error.*", done.stdout, re.MULTILINE)
        raise RuntimeError(f"{name}: {causes[-1] if causes else done.stdout[-2000:]}")
    ours = r"((?:kda|grouped|attention|paged)_\w+?)(?:_mosaic_gpu_kernel)?\b"
    pattern = rf"properties for {ours}.*?(\d+) bytes spill stores.*?Used (\d+) regis"
    rows = []
    for log in done.stdout.split(MARK)[1:]:
        kernels = re.findall(pattern, log, re.DOTALL)
        if implementation == "hopper":
            names = re.findall(ours, log.partition(LOWERED)[2].partition("\n")[0])
            sizes = dict(zip(names, re.findall(r"smem_scratch_bytes=(\d+)", log), strict=True))
            shared = [sizes[kernel] for kernel, *_ in kernels]
        else:  # XLA's own reductions go through Triton too, and use next to none.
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
    parser.add_argument("--triton", action="store_true", help="on an H100 too, not Mosaic GPU")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--size", type=int, default=128, help="of a head")
    parser.add_argument(
        "--launches",
        type=json.loads,
        help="Triton's block, warps and stages to try, as in '{\"scan\": [32, 2, 3]}'",
    )
    parser.add_argument("--here", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.here:
        return _compile(*options.here)
    try:
        settings = (options.dtype, options.size, options.launches)
        suits_hopper = not options.triton and settings == ("bfloat16", 128, None)
        rows = [
            row
            for name in options.gpus or GPUS
            for row in resources(
                name, "hopper" if name == "H100" and suits_hopper else "gpu", *settings
            )
        ]
    except RuntimeError as error:
        sys.exit(str(error))
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
