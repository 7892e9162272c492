"""What the kernels do to whole programs on H100s, beside `kernels=xla`. It needs no GPU.

    python -m benchmarks.gpu_programs [small kimi_linear] [--only=decode]

It needs the `cuda-compiler` dependency group. Temporaries and host syncs are read from the compiled
program. Bytes moved are the planner's count from the trace, for one device. It yields no times.
"""

import argparse
import dataclasses
import functools
from typing import Any, NamedTuple

import jax

from k3jax.checking.kda_job import KdaJob
from k3jax.checking.report import markdown_table
from k3jax.costs.program import read_program
from k3jax.costs.tasks import group_into_tasks
from k3jax.costs.timing import every_task
from k3jax.inference.config import EngineConfig, choose_sizes
from k3jax.inference.placement import resident, serving_mesh
from k3jax.inference.programs import trace_programs
from k3jax.inference.shapes import Shape
from k3jax.model.accounting import abstract_model
from k3jax.model.trees import on_devices
from k3jax.parallel.chips import CHIPS
from k3jax.planning import hlo
from k3jax.planning.meshes import planned_mesh, planned_network
from k3jax.planning.plan import planned_model
from k3jax.planning.token_time import time_tokens
from k3jax.planning.topology import absent_devices
from k3jax.training.compiling import compiler_options, trace_step
from k3jax.training.presets import freeze, with_overrides

STREAMS = 64


class Job(NamedTuple):
    trained_on: str
    served_on: str
    settings: dict[str, str]


# `remat` is fixed, or the two would keep different activations.
JOBS = {
    "small": Job("h100:1", "h100:1", {"model.remat": "matmuls"}),
    "kimi_linear": Job(
        "h100:16", "h100:2", {"model.remat": "sublayer", "data.batch_size": "16", "mesh.fsdp": "2"}
    ),
}


def _row(compiled: list[Any], moved: float) -> dict[str, str]:
    temporaries = max(each.memory_analysis().temp_size_in_bytes for each in compiled)
    syncs = sum(hlo.host_syncs(each.as_text()) for each in compiled)
    return {
        "Temporaries, MB": f"{temporaries / 1e6:,.0f}",
        "Moved, GB": f"{moved / 1e9:,.1f}",
        "Host syncs": f"{syncs:,.0f}",
    }


def _moved(traced: jax.stages.Traced) -> float:
    tasks = every_task(group_into_tasks(read_program(traced)))
    return sum(times * task.bytes for times, task in tasks if not task.is_transfer)


def kda_forward(job: KdaJob) -> dict[str, str]:
    with planned_mesh(absent_devices("h100:1", on_paper=True), {}):
        traced = jax.jit(lambda ids, *x: job.ours(x, ids, "hopper")).trace(*job.shapes())
        moved, least = _moved(traced), 5 * 2 * job.tokens * job.heads * job.size
    return {
        "KDA's forward pass": f"{job.tokens:,} tokens, {job.heads} heads",
        "Moved, MB": f"{moved / 1e6:,.0f}",
        "Its five arrays, MB": f"{least / 1e6:,.0f}",
    }


def training(config: Any, topology: str) -> dict[str, str]:
    with planned_mesh(absent_devices(topology), dataclasses.asdict(config.mesh)):
        traced = trace_step(config, planned_model(config))
        return _row([traced.lower().compile(compiler_options(config))], _moved(traced))


def decode(config: Any, topology: str) -> dict[str, str]:
    """The model's pass and the sampling, for 64 streams of 8,192 tokens."""
    model, devices = planned_model(config).plain(False), absent_devices(topology)
    with planned_mesh(devices, serving_mesh(model, devices)):
        sizes = choose_sizes(EngineConfig(slots=STREAMS), model, 2**34, 0)
        served = functools.partial(resident, with_mtp=False)
        weights = on_devices(jax.eval_shape(served, abstract_model(model, model.dtype)))
        traced = trace_programs(weights, sizes, [shape := Shape(STREAMS)])
        programs = [traced[name, shape] for name in ("forward", "pick with top_p")]
        *_, step = time_tokens(weights, sizes, planned_network(devices, CHIPS["h100"]))
        assert step.streams == STREAMS
        moved = sum(part.bytes for part in step.parts if not part.is_transfer)
        return _row([each.lower().compile() for each in programs], moved)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", choices=JOBS, help="(default: all)")
    parser.add_argument("--only", choices=["kda", "training", "decode"])
    options, rows = parser.parse_args(), []
    if options.only in (None, "kda"):
        print(markdown_table([kda_forward(KdaJob(heads=n, packed=True)) for n in (32, 96)]), "\n")
    for preset in options.presets or JOBS:
        job = JOBS[preset]
        for measure, topology in ((training, job.trained_on), (decode, job.served_on)):
            for kernels in ("auto", "xla") * (options.only in (None, measure.__name__)):
                settings = job.settings | {"model.kernels": kernels}
                config = freeze(with_overrides(preset, list(settings.items())))
                name = {
                    "Program": f"`{preset}`, {measure.__name__}, {topology}",
                    "Kernels": kernels,
                }
                rows.append(name | measure(config, topology))
    if rows:
        print(markdown_table(rows))


if __name__ == "__main__":
    main()
