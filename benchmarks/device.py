"""Checks and times KDA on this machine's TPU or GPU, and times a training step.

    python -m benchmarks.device

It compares with tokamax on a TPU and fla-core on a GPU, if they are installed. On a CPU it runs at
toy sizes, with the kernels interpreted. The exit status is 1 if a case failed or was inexact.
"""

import argparse
import json
import os
import queue
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from benchmarks.tables import markdown_table

WORKER = [sys.executable, "-m", "benchmarks.device_cases"]
CASE_SHARE = 0.45  # The most of the whole time that one case may take.


def _messages(
    process: subprocess.Popen[str], seconds: Callable[[], float]
) -> Iterator[dict[str, Any]]:
    """Until the worker ends. Raises TimeoutError if one takes longer than `seconds()`."""
    lines: queue.Queue[str] = queue.Queue()

    def read() -> None:
        for line in process.stdout or ():
            lines.put(line)
        lines.put("")

    threading.Thread(target=read, daemon=True).start()
    try:
        while line := lines.get(timeout=max(seconds(), 0)):
            yield json.loads(line)
    except queue.Empty:
        raise TimeoutError from None


def supervise(worker: list[str], only: str, seconds: float, log: IO[str]) -> dict[str, Any]:
    """Runs the cases in another process, and starts a new one after a crash or a hang.

    The worker is given the names to skip. It prints JSON lines: the machine with the names of all
    its cases, and then a row for each case in turn.
    """
    deadline = time.monotonic() + seconds
    machine, names = {}, []
    rows: dict[str, Any] = {}
    while time.monotonic() < deadline:
        command = [*worker, only, *rows]
        # PyTorch needs some of the GPU's memory too.
        environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
        pipes: Any = {"stdout": subprocess.PIPE, "stderr": log, "text": True}
        failure = "crashed"
        with subprocess.Popen(command, env=environment, **pipes) as process:
            try:
                for message in _messages(
                    process, lambda: min(deadline - time.monotonic(), CASE_SHARE * seconds)
                ):
                    if "machine" in message:
                        machine, names = message["machine"], message["cases"]
                    elif "error" in message:
                        failure = message["error"]
                    else:
                        rows[message["Case"]] = message
                        print(message, file=sys.stderr)
            except TimeoutError:
                failure = "took too long"
            finally:
                process.kill()
        left = [name for name in names if name not in rows]
        if not machine:
            raise RuntimeError(f"JAX did not start ({failure}); see {log.name}.")
        if not left or time.monotonic() >= deadline:
            break
        rows[left[0]] = {"Case": left[0], "Result": f"failed: {failure}"}
        if len(left) == 1:
            break
    late = {"Result": "skipped: out of time"}
    return {"machine": machine, "rows": [rows.get(name, {"Case": name} | late) for name in names]}


def main(argv: Sequence[str] | None = None) -> int | str:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--output", type=Path, default="runs/benchmark", help="(default: runs/benchmark)"
    )
    parser.add_argument("--minutes", type=float, default=7.8, help="the time limit (default: 7.8)")
    parser.add_argument("--only", default="", help="a pattern for cases' names")
    options = parser.parse_args(argv)
    if not options.minutes > 0:
        parser.error("--minutes must be positive")
    try:
        re.compile(options.only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        with (options.output / "log.txt").open("w") as log:
            results = supervise(WORKER, options.only, 60 * options.minutes, log)
    except (OSError, RuntimeError) as error:
        return str(error)
    if not results["rows"]:
        return (
            f"No case on this {results['machine']['device']} matches {options.only}. "
            "docs/kernel-speed.md lists the cases, with the device and the package that each needs."
        )
    heading = ", ".join(f"{name}: {value}" for name, value in results["machine"].items())
    table = f"{heading}\n\n{markdown_table(results['rows'])}\n"
    (options.output / "results.md").write_text(table)
    (options.output / "results.json").write_text(json.dumps(results, indent=1))
    print(f"{table}\nWritten to {options.output}/, with the workers' log.")
    return int(any(row["Result"].startswith(("failed", "inexact")) for row in results["rows"]))


if __name__ == "__main__":
    sys.exit(main())
