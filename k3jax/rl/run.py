"""A run of reinforcement learning: its environment, its warm-up, and then the training loop."""

import dataclasses
from contextlib import ExitStack

import jax

from k3jax.checkpoints.loading import Checkpoint
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.parallel.hosts import failing_together, is_first_host
from k3jax.parallel.mesh import make_mesh
from k3jax.rl.environment import Environment
from k3jax.rl.learner import RolloutLearner
from k3jax.rl.warm_up import warm_up
from k3jax.training.config import TrainConfig, split_teacher
from k3jax.training.job import with_absolute_paths
from k3jax.training.loop import run_steps
from k3jax.training.metrics import Callback, read_metrics
from k3jax.training.setup import TrainResult, check_fit, initial_state, opened


def train_on_tasks(
    config: TrainConfig, run: RunFolder, callback: Callback | None = None
) -> TrainResult:
    with ExitStack() as held:
        environment = None  # Only the first process has one.
        with failing_together():
            config = with_absolute_paths(config)
            is_new = not (run.exists() and run.latest_step())
            # These fail now, and not after the warm-up's scripts.
            for _, source in map(split_teacher, config.rl.teachers):
                Checkpoint(source)
            with jax.set_mesh(make_mesh(**dataclasses.asdict(config.mesh))):
                check_fit(config, resuming=not is_new)
            asked, config = config, _with_efforts(config, run, is_new)
            if is_first_host():
                environment = Environment(config, held)
        if not config.init_from:
            if is_new:
                warm_up(config, run, environment.services.backend if environment else None)
            # Only now is it known whether the warm-up's conversations have taught it to think.
            config = dataclasses.replace(asked, init_from=str(run.warm_up))
            config = _with_efforts(config, run, is_new)
            if environment:
                environment.set_efforts(config.efforts)
        job = held.enter_context(opened(config, run))
        state = initial_state(job, run)
        if job.start < config.last_step:
            learner = RolloutLearner(job, run, state.model, environment, held)
            state, _ = run_steps(job, run, state, learner, callback)
        rates = [x["eval_success"] for x in read_metrics(run.metrics) if "eval_success" in x]
    model = state.model.with_origin(run.read_origin())
    return TrainResult(
        model=model, tokenizer=job.tokenizer, eval_success=rates[-1] if rates else None
    )


def _with_efforts(config: TrainConfig, run: RunFolder, is_new: bool) -> TrainConfig:
    """Unless they are given, a model goes on in the mode that it was trained in."""
    if config.rl.efforts:
        return config
    if is_new:
        thinks = not config.init_from or Checkpoint(config.init_from, config.init_step).thinks()
        efforts = ["max" if thinks else "none"]
    else:
        efforts = list(run.read().config.rl.efforts)
    return dataclasses.replace(config, rl=dataclasses.replace(config.rl, efforts=tuple(efforts)))
