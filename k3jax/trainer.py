"""`k3jax.train`: starts the kind of run that a config asks for."""

import os

import jax

from k3jax.checkpoints.run_folder import RunFolder
from k3jax.errors import require
from k3jax.parallel.hosts import failing_together
from k3jax.rl.run import train_on_tasks
from k3jax.training.metrics import Callback
from k3jax.training.presets import ConfigLike, freeze
from k3jax.training.setup import TrainResult
from k3jax.training.step import LossFn
from k3jax.training.supervised import train_on_data


def train(
    config: ConfigLike,
    workdir: str | os.PathLike[str],
    *,
    loss_fn: LossFn | None = None,
    callback: Callback | None = None,
) -> TrainResult:
    """Trains in the run folder `workdir`, resuming from its latest checkpoint if it has one.

    On SIGTERM or Ctrl-C the step is finished and saved, and then SystemExit or KeyboardInterrupt is
    raised. In a job of several processes, every one calls this, and a signal to any stops them all.

    Args:
        config: A ConfigDict from `get_config`, a nested dict, or a preset's name.
        workdir: A local or gs:// folder.
        loss_fn: Maps (model, batch) to (loss, output), as the default `next_token_loss` does.
        callback: Is given each line of metrics.jsonl as a dict, on the first process.

    Raises:
        ValueError: The config, the data or the folder is unusable, or the run has diverged.
    """
    require(
        jax.process_count() == 1 or jax.distributed.is_initialized(),
        "This job has several processes; call k3jax.connect_hosts() before anything uses a device.",
    )
    with failing_together():
        frozen, run = freeze(config), RunFolder(workdir)
        for name, function in {"loss_fn": loss_fn, "callback": callback}.items():
            require(function is None or callable(function), f"{name} must be a function.")
        require(
            not (loss_fn and frozen.is_rl),
            "RL has its own loss, which the rl.* keys set; give loss_fn only without RL.",
        )
        require(
            not (loss_fn and frozen.data.preferences),
            "DPO has its own loss; give loss_fn only without data.preferences.",
        )
    if frozen.is_rl:
        return train_on_tasks(frozen, run, callback)
    return train_on_data(frozen, run, loss_fn, callback)
