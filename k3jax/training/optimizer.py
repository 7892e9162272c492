"""Muon for the hidden matrices and AdamW for the rest, on one cosine schedule."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from k3jax.checkpoints.trees import named_leaves, named_variables, with_leaves
from k3jax.model.model import Model
from k3jax.model.weights import Matrix, Table
from k3jax.training.config import OptimizerConfig
from k3jax.training.muon import muon_update


class OptimizerState(NamedTuple):
    """Each dict is keyed by the weight's name."""

    momentum: dict[str, Array]
    mean: dict[str, Array]
    mean_square: dict[str, Array]
    updates: Array  # How many were applied.


def learning_rate(config: OptimizerConfig, step: Array, steps: int) -> Array:
    """The rate of update `step`, counted from 1: a linear warm-up, then a cosine to the last."""
    warmup = max(1, round(config.warmup_fraction * steps))
    peak = config.learning_rate
    end = peak * config.final_fraction
    schedule = optax.warmup_cosine_decay_schedule(0.0, peak, warmup, max(steps, warmup + 1), end)
    return jnp.asarray(schedule(step))


def init_optimizer(model: Model) -> OptimizerState:
    variables = {k: v for k, v in named_variables(model).items() if isinstance(v, nnx.Param)}

    def zeros(muon: bool) -> dict[str, Array]:
        return {
            k: jnp.zeros_like(v[...]) for k, v in variables.items() if isinstance(v, Matrix) == muon
        }

    return OptimizerState(zeros(True), zeros(False), zeros(False), jnp.zeros((), jnp.int32))


def apply_gradients(
    config: OptimizerConfig, model: Model, gradients: Model, state: OptimizerState, rate: Array
) -> tuple[Model, OptimizerState]:
    variables, grads = named_variables(model), named_leaves(gradients)
    momentum = {name: config.momentum * old + grads[name] for name, old in state.momentum.items()}
    updates = {
        name: muon_update(
            config.momentum * new + grads[name], variables[name].heads, model.config.dtype
        )
        for name, new in momentum.items()
    }
    adam_updates, adam = optax.scale_by_adam(config.adam_b1, config.adam_b2).update(
        {name: grads[name] for name in state.mean},
        optax.ScaleByAdamState(state.updates, state.mean, state.mean_square),
    )

    def stepped(variable: nnx.Variable, update: Array) -> Array:
        # Zero is no neutral value for a gain, a filter or a decay rate, so they are not decayed.
        decay = config.weight_decay if isinstance(variable, Matrix | Table) else 0.0
        return variable[...] - rate * (update + decay * variable[...])

    weights = {k: stepped(variables[k], update) for k, update in (updates | adam_updates).items()}
    return with_leaves(model, weights), OptimizerState(momentum, adam.mu, adam.nu, adam.count)
