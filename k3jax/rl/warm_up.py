"""The fine-tuning that a new model gets before its RL: an ordinary run, in a folder of its own."""

import dataclasses
import json
import tempfile
from pathlib import Path

from k3jax.agents.sandboxes.protocol import Backend
from k3jax.agents.scripted import scripted_trajectories
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.files import write_atomically
from k3jax.parallel.hosts import failing_together
from k3jax.rl.environment import efforts_of
from k3jax.training.config import OptimizerConfig, RLConfig, TrainConfig
from k3jax.training.loop import train_on_data


def warm_up(config: TrainConfig, run: RunFolder, backend: Backend | None) -> None:
    """Trains or resumes `run.warm_up`. Only the first process has a `backend`."""
    rl = config.rl
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "scripted.jsonl")
        with failing_together():
            if backend:
                mixture = rl.harnesses, efforts_of(config)
                episodes = scripted_trajectories(
                    rl.warm_up_episodes, *mixture, backend, config.seed
                )
                lines = (json.dumps(record) + "\n" for x in episodes for record in x.records())
                data.write_text("".join(lines))
                write_atomically(run.path / data.name, data.read_bytes())  # For the user to read.
        optimizer = OptimizerConfig(learning_rate=rl.warm_up_learning_rate, weight_decay=0.01)
        tuning = dataclasses.replace(
            config,
            steps=rl.warm_up_steps,
            stop_at=None,
            log_every=TrainConfig.log_every,
            data=dataclasses.replace(config.data, train=str(data), eval=None),
            optimizer=dataclasses.replace(optimizer, offload=config.optimizer.offload),
            eval=TrainConfig.eval,
            checkpoint=TrainConfig.checkpoint,
            rl=RLConfig(),
        )
        train_on_data(tuning, RunFolder(run.warm_up))
