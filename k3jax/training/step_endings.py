"""How a step of either loop ends: in a checkpoint, a stop, or the finding that it diverged."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

from k3jax.checkpoints import orbax_io
from k3jax.checkpoints.run_folder import RunFolder, split_frozen
from k3jax.errors import require
from k3jax.parallel.hosts import is_first_host
from k3jax.training.config import TrainConfig
from k3jax.training.metrics import Recorder, Silent
from k3jax.training.signals import deferred_stop
from k3jax.training.step import TrainState

log = logging.getLogger(__name__)

MOST_SKIPPED_IN_A_ROW = 10


@dataclasses.dataclass
class StepEndings:
    config: TrainConfig
    recorder: Recorder | Silent
    saver: orbax_io.Saver
    stop_requested: Callable[[], bool]
    skipped_in_a_row: int = 0

    def goes_on(self, step: int, skipped: float, state: TrainState, **trees: Any) -> bool:
        """Saves the state and these other trees if that is due. Every process must call it.

        `skipped` is the share of the step's updates that were not finite.
        """
        if skipped and is_first_host():
            log.warning("Step %d skipped an update: its loss or a gradient is not finite.", step)
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped == 1 else 0
        require(
            self.skipped_in_a_row < min(MOST_SKIPPED_IN_A_ROW, self.config.steps),
            f"The run has diverged: none of the last {self.skipped_in_a_row} steps was finite, and "
            "none was applied; start again with a lower optimizer.learning_rate.",
        )
        stopping = self.stop_requested()
        if stopping or self.config.is_due(step, self.config.checkpoint.every):
            self.recorder.sync()
            trained, _ = split_frozen(state.model)  # The frozen weights are stored once, apart.
            self.saver.save(step, state._asdict() | {"model": trained} | trees)
        if stopping:
            log.info("Stopping at step %d; the same command resumes from there.", step)
        return not stopping


@contextlib.contextmanager
def step_endings(
    config: TrainConfig, run: RunFolder, recorder: Recorder | Silent, state: TrainState
) -> Iterator[StepEndings]:
    """Inside, a signal waits for the step's end. Leaving waits for the last checkpoint."""
    with (
        deferred_stop() as stop_requested,
        orbax_io.Saver(run.checkpoints, config.checkpoint.keep, state) as saver,
    ):
        yield StepEndings(config, recorder, saver, stop_requested)
