"""A step of reinforcement learning. Sampling and training take turns on the same devices."""

import contextlib
import dataclasses
import json
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from k3jax.checkpoints import orbax_io
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.inference.config import tokens_for_all
from k3jax.inference.engine import Engine
from k3jax.model.config import UNFITTED
from k3jax.model.model import Model
from k3jax.model.trees import on_devices
from k3jax.model.types import Arrays
from k3jax.parallel.hosts import failing_together, is_first_host, to_host
from k3jax.parallel.rows import from_all_rows
from k3jax.parallel.sharding import BATCH, shards
from k3jax.rl.environment import Environment
from k3jax.rl.loss import PolicyLoss, has_signal
from k3jax.rl.rollouts import Position
from k3jax.rl.sampler import Sampler
from k3jax.rl.samples import RL_DTYPES, Packed, Sample, pack_samples
from k3jax.rl.teachers import Teachers
from k3jax.training.compiling import batch_layout, compile_step, step_tracer
from k3jax.training.job import Job
from k3jax.training.metrics import Record, continue_records
from k3jax.training.optimizer import learning_rate
from k3jax.training.reference import REFERENCE, Reference, tempered
from k3jax.training.step import TrainState
from pallas_kernels.arrays import ceil_div

log = logging.getLogger(__name__)


class RolloutLearner:
    """Only the first process has an `environment`. What it opens is closed with `held`."""

    headline = "reward"

    def __init__(
        self,
        job: Job,
        run: RunFolder,
        model: Model,
        environment: Environment | None,
        held: contextlib.ExitStack,
    ):
        self._job, self._environment, rl = job, environment, job.config.rl
        with (
            failing_together()
        ):  # A barrier: a first collective does not wait long for a slow host.
            log.info("Compiling the training step and the engine.")
            self._teachers, self._layout = Teachers(job), batch_layout(job.config, job.model)
            clipping = (rl.clip_low, rl.clip_high, rl.drift_penalty, rl.teacher_clip)
            self._loss = PolicyLoss(*clipping, rl.temperature, rl.kl_weight)
            dtypes = RL_DTYPES | ({REFERENCE: "float32"} if rl.kl_weight else {})
            trace = step_tracer(job.config, job.model, self._loss, dtypes)
            # The engine's cache shares the device, so "auto" keeps only what is small.
            settled = dataclasses.replace(
                job.model, remat=job.model.remat.replace("auto", UNFITTED)
            )
            self._update = compile_step(job.config, settled, trace)
            self._position = _stored_position(run, job.start, rl.groups)
        self._reference = Reference(job, run, model, rl.temperature) if rl.kl_weight else None
        engine = _make_engine(job, tempered(model, rl.temperature))
        sampler = Sampler(engine, job.tokenizer, job.start)
        self._sampler = held.enter_context(sampler)
        self._groups = None
        if is_first_host():
            self._groups = held.enter_context(continue_records(run.groups, job.start))
        self._sampling(lambda environment: environment.begin(sampler, run, self._position))

    def take_step(self, state: TrainState, step: int) -> tuple[TrainState, Record]:
        started = time.perf_counter()
        harvest = self._sampling(lambda environment: environment.harvest())
        state, metrics = self._learn(state, harvest.samples, step)
        self._sampler.set_weights(tempered(state.model, self._loss.temperature), step)
        self._position = harvest.position
        metrics = harvest.metrics | metrics | {"seconds": time.perf_counter() - started}
        if self._groups:
            lines = (json.dumps({"step": step, **group}) for group in harvest.groups)
            print(*lines, sep="\n", file=self._groups, flush=True)
        return state, metrics

    def evaluate(self, model: Model) -> Record:
        """The sampler holds this model already."""
        return self._sampling(lambda environment: environment.evaluate())

    first_record = evaluate

    def since_last_record(self) -> Record:
        return {}

    def position(self) -> dict[str, Arrays]:
        return _position_arrays(self._position, self._job.config.rl.groups)

    def _sampling[T](self, work: Callable[[Environment], T]) -> T:
        """All processes run the engine while the first does `work`, and all get its result."""

        def on_first_process() -> T:
            assert self._environment
            return work(self._environment)

        return self._sampler.serving(on_first_process)

    def _learn(
        self, state: TrainState, samples: Sequence[Sample], step: int
    ) -> tuple[TrainState, Record]:
        """One update for each batch that the samples fill. Metrics are means over the updates."""
        config, updates = self._job.config, list[Record]()
        shape = config.data.batch_size, self._layout.shape[-1]
        rate = learning_rate(config.optimizer, step, config.steps)
        for packed in pack_samples(self._teachers.score(samples), *shape, seed=step):
            batches = from_all_rows(packed.batch, self._layout)
            if self._reference:
                batches = self._reference.added_to(batches, state.model)
            state, results = self._update(state, batches, rate, has_signal(packed.batch))
            logprobs = to_host(results.pop("logprobs")).reshape(shape)
            metrics = {name: value.item() for name, value in jax.device_get(results).items()}
            # Only before the first update does the trainer hold the weights that were sampled from.
            updates.append(metrics | self._measure(packed, logprobs, None if updates else step - 1))
        names = dict.fromkeys(name for update in updates for name in update)
        means = {name: float(np.mean([x[name] for x in updates if name in x])) for name in names}
        return state, means | {"updates": len(updates)}

    def _measure(
        self, packed: Packed, logprobs: np.ndarray, version: int | None
    ) -> dict[str, float]:
        batch, written = packed.batch, packed.versions >= 0
        drift = logprobs - batch["sampler_logprobs"]
        is_clipped = (drift < self._loss.low) | (drift > self._loss.high)
        measures = {"clipped": is_clipped[written].mean(), "entropy": -logprobs[written].mean()}
        if (fresh := packed.versions == version).any():
            measures["logprob_gap"] = np.abs(drift[fresh]).max()
        if (taught := written & batch["is_taught"]).any():
            measures["teacher_kl"] = (logprobs - batch["teacher_logprobs"])[taught].mean()
        return {name: float(value) for name, value in measures.items()}


def _make_engine(job: Job, model: Model) -> Engine:
    """Its pool is by default just large enough for every rollout at its longest."""
    rl, context = job.config.rl, job.config.data.sequence_length
    slots = ceil_div(rl.groups * rl.group_size, shards(BATCH))
    pool = rl.cache_tokens or tokens_for_all(job.model, slots, context)
    sizes: dict[str, Any] = {"slots": slots, "context": context, "cache_tokens": pool}
    return Engine(model, speculate=rl.speculate, host_cache_gib=0.0, **sizes)


def _position_arrays(position: Position, groups: int) -> dict[str, Arrays]:
    """The rollouts' position goes into the checkpoint, so that it never parts from the weights."""
    unfinished = [*position.unfinished, *[-1] * (groups - len(position.unfinished))]
    arrays = {"begun": np.int32(position.begun), "unfinished": np.array(unfinished, np.int32)}
    return {"rollouts": jax.device_put(arrays, jax.P())}


def _stored_position(run: RunFolder, step: int, groups: int) -> Position:
    if not step:
        return Position()
    targets = on_devices(jax.eval_shape(lambda: _position_arrays(Position(), groups)))
    arrays = orbax_io.restore(run.checkpoints, step, targets)["rollouts"]
    unfinished = to_host(arrays["unfinished"]).tolist()
    return Position(int(to_host(arrays["begun"])), tuple(x for x in unfinished if x >= 0))
