"""The one loop of training. Pre-training, fine-tuning and RL differ only in their `Learner`."""

import contextlib
import logging
import math
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Protocol

import jax
import numpy as np

from k3jax.checkpoints import orbax_io
from k3jax.checkpoints.retention import Marks
from k3jax.checkpoints.run_folder import RunFolder, split_frozen
from k3jax.errors import require
from k3jax.model.model import Model
from k3jax.model.types import Arrays
from k3jax.parallel.hosts import from_every_host, is_first_host
from k3jax.training.config import TrainConfig
from k3jax.training.job import Job
from k3jax.training.metrics import Callback, Record, open_recorder
from k3jax.training.step import TrainState

log = logging.getLogger(__name__)

MOST_SKIPPED_IN_A_ROW = 10


class Learner(Protocol):
    """Where a run's batches come from, and how it is judged. Every process calls every method."""

    headline: str  # The metric that the progress bar shows.

    def take_step(self, state: TrainState, step: int) -> tuple[TrainState, Record]:
        """The metrics have `skipped`: the share of the step's updates that were not finite."""

    def evaluate(self, model: Model) -> Record:
        """Empty if nothing is held out."""

    def first_record(self, model: Model) -> Record:
        """What is known of a new run's model before its first step, if anything."""

    def since_last_record(self) -> Record:
        """Metrics, such as the speed, of all the steps since this was last called."""

    def position(self) -> dict[str, Arrays]:
        """What a checkpoint must hold, besides the state and the step, for the run to resume."""


def run_steps(
    job: Job, run: RunFolder, state: TrainState, learner: Learner, callback: Callback | None
) -> tuple[TrainState, Record]:
    """Trains from `job.start` on. Returns the last state, and its evaluation."""
    config, skipped_in_a_row = job.config, 0
    evaluation: Record = {}
    profiled = _profiled_steps(config, job.start)
    with (
        open_recorder(run, job.start, config.steps, callback) as recorder,
        contextlib.ExitStack() as held,
    ):
        if not job.start and (first := learner.first_record(state.model)):
            recorder.write({"step": 0, **first})
        stop_requested = held.enter_context(deferred_stop())
        saver = held.enter_context(orbax_io.Saver(run.checkpoints, config.checkpoint.keep, state))
        profiler = held.enter_context(contextlib.ExitStack())

        for step in range(job.start + 1, config.last_step + 1):
            if step in profiled[:1]:
                profiler.enter_context(jax.profiler.trace(run.tensorboard))
            state, metrics = learner.take_step(state, step)
            if step in profiled[-1:]:
                profiler.close()
            recorder.advance(learner.headline, metrics.get(learner.headline, 0))

            skipped = metrics.pop("skipped")
            is_judged = config.is_due(step, config.eval.every)
            evaluation = learner.evaluate(state.model) if is_judged else {}
            if config.is_due(step, config.log_every) or evaluation or skipped:
                recorder.write({"step": step} | metrics | evaluation | learner.since_last_record())

            if skipped and is_first_host():
                log.warning(
                    "Step %d skipped an update: its loss or a gradient is not finite.", step
                )
            skipped_in_a_row = skipped_in_a_row + 1 if skipped == 1 else 0
            require(
                skipped_in_a_row < min(MOST_SKIPPED_IN_A_ROW, config.steps),
                f"The run has diverged: none of the last {skipped_in_a_row} steps was finite, and "
                "none was applied; start again with a lower optimizer.learning_rate.",
            )

            is_stopping = stop_requested()
            marks = _marks(job, step, evaluation)
            is_marked = marks.is_kept or saver.would_be_best(marks)
            if is_stopping or is_marked or config.is_due(step, config.checkpoint.every):
                recorder.sync()
                trained, _ = split_frozen(state.model)  # The frozen weights are stored once, apart.
                trees = state._asdict() | {"model": trained} | learner.position()
                saver.save(step, trees, marks=marks)
            if is_stopping:
                log.info("Stopping at step %d; the same command resumes from there.", step)
                break
    return state, evaluation


def _marks(job: Job, step: int, evaluation: Record) -> Marks:
    config = job.config.checkpoint
    score = evaluation.get("eval_success", -evaluation.get("eval_loss", math.nan))
    return Marks(
        is_kept=config.keep_every > 0 and step % config.keep_every == 0,
        rank=(job.stage.number, score) if config.keep_best and math.isfinite(score) else None,
    )


def _profiled_steps(config: TrainConfig, start: int) -> range:
    """Counted from this start, and brought forward if the run would end first."""
    count, left = config.profile.steps, config.last_step - start
    first = start + max(1, min(config.profile.start, left - count + 1))
    return range(first, first + count) if is_first_host() else range(0)


@contextlib.contextmanager
def deferred_stop() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether a signal has come to any process of the job.

    The signal is acted on when the block is left. A second Ctrl-C acts at once. SIGTERM exits
    with the usual status, 143, so that a scheduler does not take a stopped job for a finished one.
    """
    received: list[int] = []

    def remember(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def has_come() -> bool:
        anywhere = from_every_host(np.array(max(received, default=0), np.int32)).max()
        if anywhere and anywhere not in received:
            received.append(int(anywhere))
        # One that came during the exchange waits for the next, so that all stop at the same step.
        return bool(anywhere)

    # Python lets only the main thread handle signals.
    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if main else ()
    previous = {number: signal.signal(number, remember) for number in numbers}
    try:
        yield has_come
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if signal.SIGTERM in received:
        raise SystemExit(128 + signal.SIGTERM)
    if received:
        raise KeyboardInterrupt
