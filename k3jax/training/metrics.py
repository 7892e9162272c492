"""Where a run's figures go: metrics.jsonl, TensorBoard, the terminal, and a user's callback."""

import contextlib
import json
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, TextIO

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar
from tqdm.auto import tqdm

from k3jax.checkpoints.run_folder import RunFolder
from k3jax.files import is_there, write_atomically
from k3jax.parallel.hosts import is_first_host

log = logging.getLogger(__name__)

PUBLISH_SECONDS = 60
# How the log shows the main metrics of a record.
SUMMARIES = {
    "loss": "loss {:.4f}",
    "index_loss": "the indexers' loss {:.4f}",
    "eval_loss": "held-out loss {:.4f}",
    "eval_accuracy": "held-out preferences right {:.1%}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "reward": "reward {:.3f}",
    "teacher_kl": "KL to the teachers {:.4f}",
    "kl": "KL to the first model {:.4f}",
    "episodes": "{} episodes",
    "seconds": "{:.1f} s",
    "eval_success": "held-out success {:.1%}",
}

type Record = dict[str, float]  # A line of metrics.jsonl.
type Callback = Callable[[Record], object]


def _summary(record: Record) -> str:
    shown = {name: x for name, x in record.items() if name != "loss" or "reward" not in record}
    main = ", ".join(form.format(shown[name]) for name, form in SUMMARIES.items() if name in shown)
    by_source = (
        f"{name.partition('/')[2]} {x:.4f}" for name, x in record.items() if "eval_loss/" in name
    )
    return f"{main}; held out, by source: {each}" if (each := ", ".join(by_source)) else main


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Leaves out a line that a crash cut short."""
    records = []
    for line in path.read_bytes().splitlines() if is_there(path) else []:
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return records


def continue_records(path: Path, start: int) -> TextIO:
    """Opens JSON Lines for the steps after `start`. What a killed run logged beyond is dropped."""
    kept = [record for record in read_metrics(path) if start and record["step"] <= start]
    write_atomically(path, "".join(json.dumps(record) + "\n" for record in kept).encode())
    return path.open("a")


class Recorder:
    """Records the steps after `start`."""

    def __init__(self, run: RunFolder, start: int, steps: int, callback: Callback | None = None):
        self._run, self._callback, self._published = run, callback, time.monotonic()
        self._file = continue_records(run.metrics, start)
        run.tensorboard.mkdir(exist_ok=True)
        # Not a SummaryWriter, whose flush leaves queued events behind for a kill to lose.
        self._board = EventsWriter(str(run.tensorboard / "events"))
        restart = SessionLog(status=SessionLog.START)  # TensorBoard drops what came from here on.
        self._plot(start + 1 if start else 0, session_log=restart)
        self._bar = tqdm(initial=start, total=steps, unit="step", disable=None, dynamic_ncols=True)

    def advance(self, name: str, value: float) -> None:
        self._bar.set_postfix_str(f"{name} {value:.3f}", refresh=False)
        self._bar.update()

    def write(self, record: Record) -> None:
        finite = {name: value for name, value in record.items() if math.isfinite(value)}
        self._file.write(json.dumps({name: finite.get(name) for name in record}) + "\n")
        self._file.flush()
        for name, value in finite.items():
            if name != "step":
                self._plot(int(record["step"]), summary=scalar(name, value))
        self._board.flush()
        if self._bar.disable or any(name.startswith("eval_") for name in record):
            log.info("Step %d: %s", record["step"], _summary(record))
        if time.monotonic() > self._published + PUBLISH_SECONDS:
            self.sync()
        if self._callback:
            self._callback(dict(record))

    def sync(self) -> None:
        """Puts the records on disk, so that no checkpoint is ahead of them."""
        os.fsync(self._file.fileno())
        self._run.publish_logs()
        self._published = time.monotonic()

    def _plot(self, step: int, **contents: Any) -> None:
        self._board.write_event(Event(wall_time=time.time(), step=step, **contents))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        self._board.close()
        self._file.close()


class Silent(contextlib.nullcontext["Silent"]):
    """The recorder of every process but the first."""

    def __init__(self) -> None:
        super().__init__(self)

    def advance(self, name: str, value: float) -> None: ...

    def write(self, record: Record) -> None: ...

    def sync(self) -> None: ...


def open_recorder(
    run: RunFolder, start: int, steps: int, callback: Callback | None
) -> Recorder | Silent:
    return Recorder(run, start, steps, callback) if is_first_host() else Silent()


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


@contextlib.contextmanager
def run_log(run: RunFolder) -> Iterator[None]:
    """Sends k3jax's log to the terminal and to the run's train.log."""
    logger = logging.getLogger("k3jax")
    file = logging.FileHandler(run.log, encoding="utf-8")
    file.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    before = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [*logger.handlers, _AboveTheBar(), file], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, level, logger.propagate = before
        logger.setLevel(level)
        file.close()
