"""The fine-tuning that a new model gets before its RL: an ordinary run, in a folder of its own."""

import contextlib
import dataclasses
import json
import logging
import tempfile
from pathlib import Path

from k3jax.agents.sandboxes.protocol import Backend
from k3jax.agents.scripted import scripted_trajectories
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.files import write_atomically
from k3jax.parallel.hosts import failing_together, is_first_host
from k3jax.training.config import RLConfig, TrainConfig
from k3jax.training.metrics import run_log
from k3jax.training.supervised import train_on_data

log = logging.getLogger(__name__)


def warm_up(config: TrainConfig, run: RunFolder, backend: Backend | None) -> None:
    """Trains or resumes `run.warm_up`. Only the first process has a `backend`, and for tasks."""
    rl, data = config.rl, config.data
    # Scripted episodes are read from a local file, which the run folder may not be.
    with contextlib.ExitStack() as held, tempfile.TemporaryDirectory() as folder:
        scripts = Path(folder, "scripted.jsonl")
        with failing_together():
            if is_first_host():
                held.enter_context(run.locked())
                source = "scripted episodes" if backend else "data.train"
                with run_log(run):
                    log.info("With no init_from, a new model first learns from %s.", source)
            if backend:
                scripts.write_text(_scripted_lines(config, backend))
                write_atomically(run.path / scripts.name, scripts.read_bytes())
        if rl.tasks:
            data = dataclasses.replace(
                data, train=str(scripts), weights=(), eval=None, text_field="text"
            )
        tuning = dataclasses.replace(
            config,
            steps=rl.warm_up_steps,
            stop_at=None,
            log_every=TrainConfig.log_every,
            data=data,
            optimizer=dataclasses.replace(config.optimizer, learning_rate=rl.warm_up_learning_rate),
            eval=TrainConfig.eval,
            checkpoint=TrainConfig.checkpoint,
            rl=RLConfig(),
        )
        train_on_data(tuning, RunFolder(run.warm_up))


def _scripted_lines(config: TrainConfig, backend: Backend) -> str:
    count, mixture = config.rl.warm_up_episodes, config.rl.harnesses
    episodes = scripted_trajectories(count, mixture, config.efforts, backend, config.seed)
    return "".join(json.dumps(record) + "\n" for each in episodes for record in each.records())
