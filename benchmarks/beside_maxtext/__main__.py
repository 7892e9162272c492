"""Times a training step on this CPU, and compiles one for an H100, in k3jax and in MaxText.

    python -m benchmarks.beside_maxtext --maxtext_python maxtext-env/bin/python

Each contestant runs in a process of its own, with no network, since MaxText's defaults call a
cloud. That takes Linux's `unshare`.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import k3jax
from k3jax.checking.report import markdown_table
from k3jax.checking.timing import median_seconds
from k3jax.model.accounting import training_flops_per_token
from k3jax.parallel.chips import CHIPS, GIB
from k3jax.planning import hlo
from k3jax.planning.gpus import target_config
from k3jax.planning.plan import make_plan
from k3jax.planning.topology import absent_devices
from k3jax.training.presets import freeze

HERE = Path(__file__).parent
CPU_MODEL = {
    "vocab_size": 4096,
    "width": 512,
    "layers": "KKKM",
    "residual_block": 2,
    "kda_heads": 4,
    "kda_head_size": 64,
    "mla_heads": 4,
    "query_rank": 256,
    "kv_rank": 128,
    "key_size": 64,
    "shared_key_size": 32,
    "value_size": 64,
    "dense_hidden": 1536,
    "experts": 16,
    "experts_per_token": 2,
    "expert_hidden": 256,
    "expert_width": 256,
    "shared_experts": 1,
    "dtype": "float32",
}
CPU_MODELS = {
    "16 experts, and heads of 64": CPU_MODEL,
    "`small` at half its width": CPU_MODEL
    | {
        "width": 384,
        "residual_block": 4,
        "kda_heads": 3,
        "kda_head_size": 128,
        "mla_heads": 3,
        "query_rank": 192,
        "key_size": 128,
        "shared_key_size": 64,
        "value_size": 128,
        "experts": 32,
        "experts_per_token": 4,
        "expert_width": 192,
        "shared_experts": 2,
    },
}
MAXTEXT_ON_CPU: list[dict[str, Any]] = [
    {"kda_kernel": "tokamax", "remat_policy": "full"},
    {"kda_kernel": "tokamax", "remat_policy": "none"},
    {"kda_kernel": "tokamax", "remat_policy": "none", "sparse_matmul": False},
    {"remat_policy": "none"},
]
MAXTEXT_ON_GPU = [{"sparse_matmul": False, "num_vocab_tiling": 8, "remat_policy": "full"}]
OURS = [{}, {"remat": "sublayer"}]


@dataclasses.dataclass(frozen=True)
class Job:
    model: dict[str, Any]
    rows: int
    length: int
    gpu: str | None = None  # XLA's description of the one to compile for. None: run on the CPU.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # The contestant's own.


class Contestant(NamedTuple):
    name: str
    python: str
    checkout: Path | None  # Of k3jax. None: it is MaxText.
    settings: dict[str, Any]

    def __str__(self) -> str:
        own = " ".join(f"{key}={value}" for key, value in self.settings.items())
        return f"{self.name}, `{own}`" if own else self.name


def start(
    contestant: Contestant, job: Job, running: contextlib.ExitStack
) -> tuple[dict[str, Any], subprocess.Popen[str]]:
    """Returns once its step is compiled."""
    script = HERE / ("k3jax_worker.py" if contestant.checkout else "maxtext_worker.py")
    argument = json.dumps(dataclasses.asdict(job) | {"settings": contestant.settings})
    variables = {"JAX_PLATFORMS": "cpu", "DECOUPLE_GCLOUD": "TRUE", "TF_CPP_MIN_LOG_LEVEL": "2"}
    worker = subprocess.Popen(
        ["unshare", "--map-root-user", "--net", contestant.python, script, argument],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | variables | {"PYTHONPATH": str(contestant.checkout or "")},
        text=True,
    )
    running.enter_context(worker)
    assert worker.stdout
    if not (line := worker.stdout.readline()):
        sys.exit(f"{contestant} did not start; see above, and docs/benchmarks.md.")
    return json.loads(line), worker


def take_step(worker: subprocess.Popen[str]) -> None:
    assert worker.stdin and worker.stdout
    print(file=worker.stdin, flush=True)
    if not math.isfinite(float(worker.stdout.readline())):
        sys.exit("A loss is not finite.")


def check_one_model(facts: list[dict[str, Any]]) -> int:
    counts = {each["parameters"] for each in facts}
    if len(counts) > 1:
        sys.exit(f"The models differ: they have {sorted(counts)} parameters.")
    return counts.pop()


def time_on_cpu(name: str, contestants: list[Contestant], rounds: int) -> None:
    job = Job(CPU_MODELS[name], rows=2, length=512)
    with contextlib.ExitStack() as running:
        facts, workers = zip(*(start(each, job, running) for each in contestants), strict=True)
        steps = {i: functools.partial(take_step, worker) for i, worker in enumerate(workers)}
        seconds = median_seconds(steps, rounds)
    print(f"On this CPU, {name}: {check_one_model(list(facts)):,} parameters, 2 x 512 tokens.\n")
    rows = [
        {
            "Step": str(contestant),
            "Seconds": f"{seconds[i]:.2f}",
            "Times the first": f"{seconds[i] / seconds[0]:.2f}",
            "Temporaries, MiB": f"{facts[i]['temporaries'] / 2**20:,.0f}",
        }
        for i, contestant in enumerate(contestants)
    ]
    print(markdown_table(rows), end="\n\n", flush=True)


def compile_for_h100(contestants: list[Contestant]) -> None:
    model = k3jax.get_config("small").model.to_dict() | {"layers": "KKKM", "vocab_size": 32_768}
    job = Job({key: model[key] for key in CPU_MODEL}, 16, 2048, target_config(CHIPS["h100"]))
    data = {"batch_size": job.rows, "sequence_length": job.length}
    per_token = training_flops_per_token(k3jax.ModelConfig(**job.model), job.length)
    useful, rows, facts = job.rows * job.length * per_token, [], []
    for contestant in contestants:
        with contextlib.ExitStack() as running:
            facts.append(start(contestant, job, running)[0])
        flops = hlo.matmul_flops(facts[-1]["text"])
        loops = sum(each.has_unknown_trip_count for each in hlo.instructions(facts[-1]["text"]))
        if contestant.checkout:  # A kernel's matmuls are not in the text.
            config = freeze({"model": job.model | contestant.settings, "data": data})
            plan = make_plan(config, absent_devices("h100:1", on_paper=True), CHIPS["h100"])
            flops += sum(part.flops for part in plan.parts if part.kind != "matmuls")
        rows.append(
            {
                "Step": str(contestant),
                "Temporaries, GiB": f"{facts[-1]['temporaries'] / GIB:.1f}",
                "Matmul TFLOP": f"{flops / 1e12:.1f}",
                "Times the useful": f"{flops / useful:.2f}",
                "Loops of unknown length": str(loops),
            }
        )
    print(
        f"Compiled for an H100: {check_one_model(facts):,} parameters, 16 x 2,048 tokens, "
        f"{useful / 1e12:.1f} useful TFLOP.\n\n{markdown_table(rows)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--maxtext_python", required=True, help="has MaxText 0.2.7")
    parser.add_argument("--earlier", type=Path, help="another checkout of k3jax, to time as well")
    parser.add_argument("--only", choices=("cpu", "h100"))
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    ours = [Contestant("k3jax", sys.executable, HERE.parents[1], each) for each in OURS]

    def maxtext(settings: list[dict[str, Any]]) -> list[Contestant]:
        return [Contestant("MaxText", options.maxtext_python, None, each) for each in settings]

    if options.only != "h100":
        earlier = []
        if options.earlier:
            name = f"k3jax in {options.earlier.name}"
            earlier = [Contestant(name, sys.executable, options.earlier.resolve(), {})]
        for name in CPU_MODELS:
            time_on_cpu(name, [*ours, *earlier, *maxtext(MAXTEXT_ON_CPU)], options.rounds)
    if options.only != "cpu":
        compile_for_h100([*ours, *maxtext(MAXTEXT_ON_GPU)])


if __name__ == "__main__":
    main()
