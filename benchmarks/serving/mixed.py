"""Times 8 streams that decode while long prompts keep arriving, against another checkout."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from benchmarks.serving.servers import benchmark_model
from k3jax.checking.report import markdown_table


@contextlib.contextmanager
def engine_of(checkout: Path, model: Path) -> Iterator[Callable[[int], dict[str, float]]]:
    """Yields a function that runs one round, in a process of that checkout's code."""
    command = [sys.executable, str(Path(__file__).with_name("mixed_worker.py")), str(model)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(checkout)}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
    ) as worker:

        def run(seed: int) -> dict[str, float]:
            assert worker.stdout
            print(seed, file=worker.stdin, flush=True)
            return dict(json.loads(worker.stdout.readline()))

        yield run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="a checkout of k3jax")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not (options.baseline / "k3jax").is_dir():
        parser.error(f"{options.baseline} is not a checkout; `git worktree add` makes one.")
    jax.config.update("jax_platforms", "cpu")
    with (
        benchmark_model() as model,
        engine_of(Path(__file__).parents[2], model) as ours,
        engine_of(options.baseline, model) as theirs,
    ):
        _, *rounds = ((ours(seed), theirs(seed)) for seed in range(1 + options.rounds))
    rows = [
        {
            "": name,
            "This checkout": round(statistics.median(new[name] for new, _ in rounds)),
            "Baseline": round(statistics.median(old[name] for _, old in rounds)),
            "Ratio": round(statistics.median(new[name] / old[name] for new, old in rounds), 2),
        }
        for name in rounds[0][0]
    ]
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
