"""The policy loss of Kimi K2.5 and K3, with on-policy distillation."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.model.trees import Arrays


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

    def __call__(self, logprobs: Array, batch: Arrays) -> Array:
        """All [B, T]. Where `is_taught`, the teacher's log-probabilities give the advantage."""
        drift = jnp.where(batch["weights"] > 0, logprobs - batch["sampler_logprobs"], 0)
        taught = teacher_advantage(batch["teacher_logprobs"], logprobs, self.teacher_clip)
        advantages = jnp.where(batch["is_taught"], taught, batch["advantages"])
        ratio = jnp.exp(jnp.clip(drift, self.low, self.high))
        return self.drift_penalty * drift**2 - ratio * advantages

    def has_signal(self, batches: Arrays) -> Array:
        """Not if every group's rewards are equal, but for rounding, and there is no teacher."""
        is_telling = batches["is_taught"] | (jnp.abs(batches["advantages"]) > 1e-9)
        return jnp.any(is_telling & (batches["weights"] > 0))
