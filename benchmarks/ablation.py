"""K3's recipe beside itself with one part taken out, on one text and one budget, over three seeds.

python -m benchmarks.ablation --plot=docs/ablation.svg

AdamW's rate is first chosen on a seed that the table does not use. Runs that are in the folder
already are resumed, or only read if they have finished.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

from k3jax.checking.report import markdown_table
from k3jax.training.metrics import read_metrics

RECIPE, ADAMW = "K3's recipe", "AdamW"
ARMS = {
    RECIPE: [],
    ADAMW: ["optimizer.name=adamw"],
    "Plain residuals": ["model.residual_block=None"],
    "Unbounded decay": ["model.decay_lower_bound=None"],
    "Softmax attention throughout": ["model.layers=MMMM"],
}
TUNING_SEED = 0

type Curve = dict[int, float]  # The held-out loss, by step.


def train(run: Path, preset: str, settings: list[str]) -> Curve:
    flags = [f"--config={preset}", *(f"--config.{each}" for each in settings), f"--workdir={run}"]
    subprocess.run([sys.executable, "-m", "k3jax", "train", *flags], check=True)
    records = read_metrics(run / "metrics.jsonl")
    return {each["step"]: each["eval_loss"] for each in records if "eval_loss" in each}


def final(curve: Curve) -> float:
    return curve[max(curve)]


def table(curves: dict[str, list[Curve]]) -> str:
    """A seed fixes the order of the data, so differences are taken seed by seed."""
    rows = []
    for arm, runs in curves.items():
        losses = list(map(final, runs))
        gaps = [loss - final(base) for loss, base in zip(losses, curves[RECIPE], strict=True)]
        gap = f"{statistics.mean(gaps):+.3f} ({min(gaps):+.3f} to {max(gaps):+.3f})"
        rows.append(
            {
                "Arm": arm,
                "Held-out loss": f"{statistics.mean(losses):.3f}",
                "Each seed": ", ".join(f"{loss:.3f}" for loss in losses),
                "Less the recipe's, seed by seed": "" if arm == RECIPE else gap,
            }
        )
    return markdown_table(rows)


def plot(curves: dict[str, list[Curve]], path: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for number, (arm, runs) in enumerate(curves.items()):
        steps, color = sorted(runs[0]), f"C{number}"
        means = [statistics.mean(run[step] for run in runs) for step in steps]
        left.plot(steps, means, color=color)
        right.plot(list(map(final, runs)), [arm] * len(runs), "o", color=color, alpha=0.7)
    left.set(xlabel="Step", ylabel="Held-out loss, mean of the seeds")
    right.set(xlabel="Final held-out loss of each seed")
    right.invert_yaxis()
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/ablation"))
    parser.add_argument("--config", default="tiny", help="a preset, or a file like one")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument(
        "--adamw_rates", type=float, nargs="+", default=[1.5e-3, 3e-3, 6e-3, 1.2e-2]
    )
    parser.add_argument("--plot", help="a file for the curves, which needs matplotlib")
    options = parser.parse_args()

    def run(seed: int, settings: list[str]) -> Curve:
        settings = [f"seed={seed}", *settings]
        return train(
            options.folder / Path(options.config).stem / ",".join(settings),
            options.config,
            [*settings, "eval.every=50"],
        )

    def adamw(rate: float) -> list[str]:
        return [*ARMS[ADAMW], f"optimizer.learning_rate={rate}"]

    sweep = {rate: final(run(TUNING_SEED, adamw(rate))) for rate in options.adamw_rates}
    arms = ARMS | {ADAMW: adamw(min(sweep, key=sweep.__getitem__))}
    curves = {arm: [run(seed, own) for seed in options.seeds] for arm, own in arms.items()}
    rates = [{"AdamW's rate": f"{x:g}", "Held-out loss": f"{y:.3f}"} for x, y in sweep.items()]
    print(markdown_table(rates), table(curves), sep="\n\n")
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
