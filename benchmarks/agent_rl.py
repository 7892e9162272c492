"""What `tiny_agent` learns under one harness and under a mixture, tested under others too.

python -m benchmarks.agent_rl --plot=docs/rl.svg

Runs that are in the folder already are resumed, and tests that are there are not run again.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

from k3jax.checking.report import markdown_table
from k3jax.files import read_json
from k3jax.training.metrics import read_metrics

ONE = "minimal"
TESTS = {
    ONE: "both",
    "tools=terminal+prompt=terse": "the mixture",
    "prompt=careful": "neither",
    "minimal+memory=notes": "neither",
    "minimal+tools=editor": "neither",
}


def command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "k3jax", *map(str, arguments)], check=True)


def train(folder: Path, seed: int) -> dict[str, Path]:
    runs = {"mixture": folder / f"mixture-{seed}", "one": folder / f"one-{seed}"}
    common = ("train", "--config=tiny_agent", f"--config.seed={seed}")
    command(*common, f"--workdir={runs['mixture']}")
    # The same tokenizer, so that the two differ only in their episodes.
    own = (f"--config.rl.harnesses={ONE}", f"--config.data.tokenizer={runs['mixture']}")
    command(*common, *own, f"--workdir={runs['one']}")
    return runs


def success_by_harness(run: Path, count: int) -> dict[str, float]:
    output = run.with_name(f"{run.name}-test")
    if not output.exists():
        tasks = ("--tasks=sample:edit_held_out", f"--count={count}", "--context=768")
        command("agent", f"--model={run}", *tasks, f"--output={output}", "--harness", *TESTS)
    return {k: row["success"] for k, row in read_json(output / "report.json")["harnesses"].items()}


def curve(run: Path) -> list[dict[str, Any]]:
    return [x for x in read_metrics(run / "metrics.jsonl") if "eval_success" in x]


def plot(runs: dict[tuple[str, int], Path], path: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(6.4, 3.2), layout="constrained")
    for (kind, seed), run in runs.items():
        points = [(x["step"], 100 * x["eval_success"]) for x in curve(run)]
        name, line = ("mixture (the preset)", "o-") if kind == "mixture" else ("one harness", "x:")
        axes.plot(*zip(*points, strict=True), line, color=f"C{seed}", label=f"{name}, seed {seed}")
    axes.set(xlabel="RL step", ylabel="Held-out success (%)", ylim=(0, 102))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/agent_rl"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--count", type=int, default=100, help="held-out tasks for each harness")
    parser.add_argument("--plot", help="a file for the curves, which needs matplotlib")
    options = parser.parse_args()
    runs = {
        (kind, seed): run
        for seed in options.seeds
        for kind, run in train(options.folder, seed).items()
    }
    learnt, rates = [], {}
    for (kind, seed), run in sorted(runs.items()):
        records, name = read_metrics(run / "metrics.jsonl"), f"{kind}, seed {seed}"
        before, after = (f"{curve(run)[at]['eval_success']:.0%}" for at in (0, -1))
        gap = max(x.get("logprob_gap", 0) for x in records)
        learnt.append({"Run": name, "Before": before, "After": after, "Largest gap": f"{gap:.1e}"})
        rates[name] = success_by_harness(run, options.count)
    rows = [
        {"Harness": f"`{harness}`", "Seen by": seen}
        | {name: f"{rate[harness]:.0%}" for name, rate in rates.items()}
        for harness, seen in TESTS.items()
    ]
    print(markdown_table(learnt), markdown_table(rows), sep="\n\n")
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
