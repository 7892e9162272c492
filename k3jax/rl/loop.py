"""The loop of reinforcement learning. Sampling and training take turns on the same devices."""

import dataclasses
import json
import logging
import time
from contextlib import ExitStack, nullcontext
from typing import Any

import jax

from k3jax.checkpoints.loading import Checkpoint
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.inference.config import tokens_for_all
from k3jax.inference.engine import Engine
from k3jax.model.model import Model
from k3jax.parallel.hosts import failing_together, is_first_host
from k3jax.parallel.mesh import make_mesh
from k3jax.parallel.sharding import BATCH, shards
from k3jax.rl.environment import Environment, Harvest
from k3jax.rl.learner import Learner
from k3jax.rl.position import position_trees, stored_position
from k3jax.rl.sampler import Sampler
from k3jax.rl.warm_up import warm_up
from k3jax.training.config import TrainConfig, split_teacher
from k3jax.training.job import Job, with_absolute_paths
from k3jax.training.metrics import continue_records, open_recorder, read_metrics
from k3jax.training.result import TrainResult
from k3jax.training.setup import check_fit, initial_state, opened
from k3jax.training.step import TrainState
from k3jax.training.step_endings import step_endings

log = logging.getLogger(__name__)


def train_on_tasks(config: TrainConfig, run: RunFolder) -> TrainResult:
    with ExitStack() as held:
        environment: Any = None  # Only the first process has one, and only that one uses it.
        with failing_together():
            config = with_absolute_paths(config)
            is_new = not (run.exists() and run.latest_step())
            # These fail now, and not after the warm-up's scripts.
            for _, source in map(split_teacher, config.rl.teachers):
                Checkpoint(source)
            with jax.set_mesh(make_mesh(**dataclasses.asdict(config.mesh))):
                check_fit(config, resuming=not is_new)
            config = _with_efforts(config, run, is_new)
            if is_first_host():
                environment = Environment(config, held)
        if not config.init_from:
            if is_new:
                warm_up(config, run, environment and environment.services.backend)
            config = dataclasses.replace(config, init_from=str(run.warm_up))
        job = held.enter_context(opened(config, run))
        state = initial_state(job, run)
        if job.start < config.last_step:
            state = _run_steps(job, run, state, environment)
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
        thinks = not config.init_from or Checkpoint(config.init_from).thinks()
        efforts = ["max" if thinks else "none"]
    else:
        efforts = list(run.read().config.rl.efforts)
    return dataclasses.replace(config, rl=dataclasses.replace(config.rl, efforts=tuple(efforts)))


def _make_engine(job: Job, model: Model) -> Engine:
    """Its pool is by default just large enough for every rollout at its longest."""
    rl, context = job.config.rl, job.config.data.sequence_length
    slots = -(-rl.groups * rl.group_size // shards(BATCH))
    pool = rl.cache_tokens or tokens_for_all(job.model, slots, context)
    return Engine(model, slots=slots, context=context, host_cache_gib=0.0, cache_tokens=pool)


def _summary(record: dict[str, Any]) -> str:
    forms = {
        "reward": "reward {:.3f}",
        "teacher_kl": "KL to the teachers {:.4f}",
        "episodes": "{} episodes",
        "seconds": "{:.1f} s",
        "eval_success": "held-out success {:.1%}",
    }
    return ", ".join(form.format(record[name]) for name, form in forms.items() if name in record)


def _run_steps(job: Job, run: RunFolder, state: TrainState, environment: Any) -> TrainState:
    config = job.config
    with failing_together():  # A barrier: a first collective does not wait long for a slow host.
        log.info("Compiling the training step and the engine.")
        learner, position = Learner(job), stored_position(run, job.start, config.rl.groups)
    with (
        Sampler(_make_engine(job, state.model), job.tokenizer, job.start) as sampler,
        open_recorder(run, job.start, config.steps) as recorder,
        continue_records(run.groups, job.start) if is_first_host() else nullcontext() as groups,
    ):
        sampler.serving(lambda: environment.begin(sampler, run, position))
        if not job.start and (first := sampler.serving(lambda: environment.evaluate())):
            recorder.write({"step": 0, **first}, _summary(first))
        with step_endings(config, run, recorder, state) as endings:
            for step in range(job.start + 1, config.last_step + 1):
                started = time.perf_counter()
                harvest: Harvest = sampler.serving(lambda: environment.harvest())
                state, metrics = learner.learn(state, harvest.samples, step)
                sampler.set_weights(state.model, step)
                record = {"step": step, **harvest.metrics, **metrics}
                record["seconds"] = time.perf_counter() - started
                if groups:
                    lines = (json.dumps({"step": step, **x}) for x in harvest.groups)
                    print(*lines, sep="\n", file=groups, flush=True)
                recorder.advance(record.get("reward", 0), "reward")

                skipped = record.pop("skipped")
                if config.is_due(step, config.eval.every):
                    record |= sampler.serving(lambda: environment.evaluate())
                if config.is_due(step, config.log_every) or "eval_success" in record or skipped:
                    recorder.write(record, _summary(record))
                rollouts = position_trees(harvest.position, config.rl.groups)
                if not endings.goes_on(step, skipped, state, **rollouts):
                    break
    return state
