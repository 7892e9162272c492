"""Runs the cases in a worker process, and starts another after a crash or a hang.

Most of a case's time goes to compiling, so the first worker runs several at once. A failure is
pinned on a case only if it was running alone. Otherwise the next worker takes what is left one case
at a time, with the suspects last, and finds the first one's programs in a compilation cache. A hang
is dear, so after one, all that may use the same kernel waits until the rest is done.

This process never loads JAX, since only one at a time can hold a TPU.
"""

import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

from k3jax.checking.report import TIMED_OUT, Results, Row
from k3jax.errors import UserError

WORKER = [sys.executable, "-m", "k3jax.checking.cases"]
# A worker has hung if it says nothing for this share of the whole time, and for these seconds.
SILENT_SHARE, LEAST_SILENCE = 0.35, 120
ONE_HOST_ALONE = (
    "To check one host of a TPU pod, set TPU_PROCESS_BOUNDS=1,1,1 and "
    "TPU_CHIPS_PER_PROCESS_BOUNDS=2,2,1."
)


def _environment(cache: str) -> dict[str, str]:
    defaults = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # A peer in PyTorch needs some of the GPU too.
        "JAX_COMPILATION_CACHE_DIR": cache,
    }
    environment = defaults | dict(os.environ)
    platforms = environment.get("JAX_PLATFORMS")
    if platforms and "cpu" not in platforms.split(","):
        environment["JAX_PLATFORMS"] += ",cpu"  # The references run there.
    return environment


class Supervisor:
    def __init__(self, only: str, seconds: float, log: IO[str]):
        self._only, self._log = only, log
        self._deadline = time.monotonic() + seconds
        self._most_silence = max(SILENT_SHARE * seconds, LEAST_SILENCE)
        self._machine: dict[str, str] = {}
        self._mends: dict[str, str | None] = {}  # Of every case, in order.
        self._rows: dict[str, Row] = {}
        self._running: set[str] = set()

    def run(self, threads: int) -> Results:
        """Ctrl-C ends it early, with the results so far."""
        try:
            with tempfile.TemporaryDirectory(prefix="k3jax-check-") as cache:
                return self._results(f"skipped: {self._run_workers(threads, cache)}")
        except KeyboardInterrupt:
            if not self._machine:
                raise
            return self._results("skipped: interrupted")

    def _run_workers(self, threads: int, cache: str) -> str:
        """Returns why any cases that are left were not run."""
        suspects: list[str] = []
        while not self._machine or (self._unreported() and self._time_left()):
            orders = {"only": self._only, "skip": list(self._rows), "last": suspects}
            reported, self._running = len(self._rows), set()
            failure = self._run_worker(orders | {"threads": threads}, cache)
            if not self._machine:
                mend = f"Give more --minutes. {ONE_HOST_ALONE}" if failure == TIMED_OUT else ""
                raise UserError(f"JAX did not start ({failure}); see {self._log.name}. {mend}")
            if not self._time_left():
                break
            if len(self._running) == 1:
                self._report({"Case": min(self._running), "Result": f"failed: {failure}"})
            if threads == 1 and len(self._rows) == reported:
                return f"JAX did not start again ({failure})"
            mends = {self._mends[name] for name in self._running if failure == TIMED_OUT} - {None}
            alike = [name for name, mend in self._mends.items() if mend in mends]
            threads, suspects = 1, [*alike, *suspects, *self._running]
        return "out of time"

    def _run_worker(self, orders: dict[str, Any], cache: str) -> str:
        """Returns why it ended. worker.py describes its messages."""
        command = [*WORKER, json.dumps(orders)]
        with subprocess.Popen(
            command, env=_environment(cache), stdout=subprocess.PIPE, stderr=self._log, text=True
        ) as process:
            try:
                for message in self._messages(process):
                    match message:
                        case {"machine": machine, "cases": mends}:
                            if not self._machine:
                                print(f"Checking {machine['Device']}.", file=sys.stderr, flush=True)
                            self._machine, self._mends = machine, mends
                        case {"began": name}:
                            self._running.add(name)
                        case {"set_aside": name}:
                            self._running.discard(name)
                        case {"row": row}:
                            self._running.discard(row["Case"])
                            self._report(row)
                        case {"refusal": reason}:
                            raise UserError(reason)
                        case {"error": cause}:
                            return cause
                    if not self._unreported():
                        return "done"
                return f"the process ended with status {process.wait(self._most_silence)}"
            except (queue.Empty, subprocess.TimeoutExpired):
                return TIMED_OUT
            finally:
                process.kill()

    def _messages(self, process: subprocess.Popen[str]) -> Iterator[dict[str, Any]]:
        """Until the worker ends. Raises queue.Empty if it is silent for too long."""
        lines: queue.Queue[str] = queue.Queue()

        def read(pipe: int) -> None:
            with open(pipe) as stream:
                for line in stream:
                    lines.put(line)
            lines.put("")

        def patience() -> float:
            """The last case holds up no other, so it may have all the time that is left."""
            left = self._time_left()
            return left if len(self._unreported()) == 1 else min(left, self._most_silence)

        # The reader owns a copy of the pipe, which a child of the worker may keep open.
        assert process.stdout
        threading.Thread(target=read, args=[os.dup(process.stdout.fileno())], daemon=True).start()
        while line := lines.get(timeout=patience()):
            yield json.loads(line)

    def _time_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def _unreported(self) -> list[str]:
        return [name for name in self._mends if name not in self._rows]

    def _report(self, row: Row) -> None:
        self._rows[row["Case"]] = row
        progress = f"[{len(self._rows)}/{len(self._mends)}] {row['Case']}: {row['Result']}"
        print(progress, file=sys.stderr, flush=True)

    def _results(self, why_not_run: str) -> Results:
        rows = [self._rows.get(name, {"Case": name, "Result": why_not_run}) for name in self._mends]
        return Results(self._machine, rows, self._mends)
