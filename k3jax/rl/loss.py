"""The policy loss of Kimi K2.5 and K3, with on-policy distillation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3jax.model.model import Model
from k3jax.model.types import Arrays, Batch, Output
from k3jax.training.reference import REFERENCE, tempered
from k3jax.training.step import next_token_loss, weighted_mean


def teacher_advantage(teacher: Array, student: Array, most: float) -> Array:
    """From log-probabilities. Unclipped, its mean under the student is -KL(student, teacher)."""
    return jnp.clip(jax.lax.stop_gradient(teacher - student), -most, most)


@dataclasses.dataclass(frozen=True)
class PolicyLoss:
    """Each token's `drift_penalty * d**2 - exp(clip(d, low, high)) * advantage`.

    `d` is how far its log-probability has drifted from the sampler's. Unlike in PPO, a token
    outside the window has no policy gradient whatever its advantage: only the penalty moves it.
    """

    low: float
    high: float
    drift_penalty: float
    teacher_clip: float
    temperature: float = 1.0
    kl_weight: float = 0.0  # Of the KL divergence from the policy to the run's first model.

    def __call__(self, model: Model, batch: Batch) -> tuple[Array, Output]:
        _, output = next_token_loss(tempered(model, self.temperature), batch)
        assert output.logprobs is not None and batch.weights is not None
        output.metrics["logprobs"] = output.logprobs
        if self.kl_weight:
            output.metrics["kl"] = weighted_mean(output.logprobs - batch.extras[REFERENCE], batch)
        losses = self.token_losses(output.logprobs, batch.extras | {"weights": batch.weights})
        return weighted_mean(losses, batch), output

    def token_losses(self, logprobs: Array, batch: Arrays) -> Array:
        """All [B, T]. Where `is_taught`, the teacher's log-probabilities give the advantage."""
        drift = jnp.where(batch["weights"] > 0, logprobs - batch["sampler_logprobs"], 0)
        taught = teacher_advantage(batch["teacher_logprobs"], logprobs, self.teacher_clip)
        advantages = jnp.where(batch["is_taught"], taught, batch["advantages"])
        if self.kl_weight:  # The reference is a teacher, whose pull is added to the reward's.
            advantages += self.kl_weight * teacher_advantage(batch[REFERENCE], logprobs, jnp.inf)
        ratio = jnp.exp(jnp.clip(drift, self.low, self.high))
        return self.drift_penalty * drift**2 - ratio * advantages


def has_signal(batch: dict[str, np.ndarray]) -> bool:
    """Whether there is anything to learn: not with equal rewards in every group, and no teacher.

    The gradient is then rounding error, which Muon and AdamW would scale up to a full step.
    """
    is_telling = batch["is_taught"] | (np.abs(batch["advantages"]) > 1e-9)
    return bool(np.any(is_telling & (batch["weights"] > 0)))
