"""`k3jax.train`: picks the loop that a config asks for."""

import os
from typing import Any

import jax

from k3jax.checkpoints.run_folder import RunFolder
from k3jax.errors import require
from k3jax.parallel.hosts import failing_together
from k3jax.rl.loop import train_on_tasks
from k3jax.training.loop import train_on_data
from k3jax.training.presets import freeze
from k3jax.training.result import TrainResult


def train(config: Any, workdir: str | os.PathLike[str]) -> TrainResult:
    """Trains in the run folder `workdir`, resuming from its latest checkpoint if it has one.

    `config` is a ConfigDict from `get_config`, a nested dict, or a preset's name. On SIGTERM or
    Ctrl-C the step is finished and saved, and then SystemExit or KeyboardInterrupt is raised.
    In a job of several processes, every one calls this, and a signal to any of them stops them all.

    Raises:
        ValueError: The config, the data or the folder is unusable, or the run has diverged.
    """
    require(
        jax.process_count() == 1 or jax.distributed.is_initialized(),
        "This job has several processes; call k3jax.connect_hosts() before anything uses a device.",
    )
    with failing_together():
        config, run = freeze(config), RunFolder(workdir)
    return train_on_tasks(config, run) if config.rl.tasks else train_on_data(config, run)
