"""The devices' side of a step: the updates on one harvest of samples."""

from collections.abc import Sequence

import jax
import numpy as np

from k3jax.parallel.hosts import to_host
from k3jax.parallel.rows import from_all_rows
from k3jax.rl.loss import PolicyLoss
from k3jax.rl.samples import RL_DTYPES, Packed, Sample, pack_samples
from k3jax.rl.teachers import Teachers
from k3jax.training.compiling import batch_layout, lower_step
from k3jax.training.job import Job
from k3jax.training.step import TrainState


class Learner:
    def __init__(self, job: Job):
        rl = job.config.rl
        self._teachers, self._layout = Teachers(job), batch_layout(job.config, job.model)
        self._loss = PolicyLoss(rl.clip_low, rl.clip_high, rl.drift_penalty, rl.teacher_clip)
        self._take_step = lower_step(job.config, job.model, self._loss, RL_DTYPES).compile()
        self._shape = job.config.data.batch_size, self._layout.shape[-1]

    def learn(
        self, state: TrainState, samples: Sequence[Sample], step: int
    ) -> tuple[TrainState, dict[str, float]]:
        """One update for each batch that the samples fill. Metrics are means over the updates."""
        updates: list[dict[str, float]] = []
        for packed in pack_samples(self._teachers.score(samples), *self._shape, seed=step):
            state, results = self._take_step(state, from_all_rows(packed.batch, self._layout), step)
            logprobs = to_host(results.pop("logprobs")).reshape(self._shape)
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
