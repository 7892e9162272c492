"""Muon for the hidden matrices and AdamW for the rest, on one cosine schedule."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from k3jax.model.model import Model
from k3jax.model.trees import named_leaves, named_variables, with_leaves
from k3jax.model.weights import Embedding, Matrix, trained_leaves
from k3jax.parallel.scopes import repeated
from k3jax.parallel.sharding import row_major, shards, spec_of
from k3jax.training.config import OptimizerConfig
from k3jax.training.muon import muon_update
from pallas_kernels.arrays import largest_divisor

MUON_BYTES = 2**28  # The most of a stack that a device updates at once, unless one layer is more.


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
    trained = trained_leaves(model, model.config)
    variables = {
        k: v for k, v in named_variables(model).items() if k in trained and isinstance(v, nnx.Param)
    }

    def zeros(muon: bool) -> dict[str, Array]:
        return {
            k: jnp.zeros_like(v[...]) for k, v in variables.items() if isinstance(v, Matrix) == muon
        }

    return OptimizerState(zeros(True), zeros(False), zeros(False), jnp.zeros((), jnp.int32))


def apply_gradients(
    config: OptimizerConfig,
    model: Model,
    gradients: Any,
    state: OptimizerState,
    rate: Array,
    applies: Array | bool = True,
) -> tuple[Model, OptimizerState]:
    """Changes nothing unless it `applies`."""
    variables, grads = named_variables(model), named_leaves(gradients)

    def stepped(name: str, weight: Array, update: Array) -> Array:
        # Zero is no neutral value for a gain, a filter or a decay rate, so they are not decayed.
        decay = config.weight_decay if isinstance(variables[name], Matrix | Embedding) else 0.0
        return jnp.where(applies, weight - rate * (update + decay * weight), weight)

    def muon_step(name: str, weight: Array, old: Array, gradient: Array) -> tuple[Array, Array]:
        if config.offload:
            old = jax.device_put(old, jax.memory.Space.Device)
        weight, old, gradient = row_major((weight, old, gradient))
        new = jnp.where(applies, config.momentum * old + gradient, old)
        nesterov = config.momentum * new + gradient
        update = row_major(muon_update(nesterov, variables[name].heads, model.config.dtype))
        if config.offload:
            new = jax.device_put(new, jax.memory.Space.Host)
        return stepped(name, weight, update), new

    weights, momentum = {}, {}
    for name, old in state.momentum.items():
        step = functools.partial(muon_step, name)
        weights[name], momentum[name] = _by_layers(step, variables[name][...], old, grads[name])

    before = optax.ScaleByAdamState(state.updates, state.mean, state.mean_square)
    updates, adam = optax.scale_by_adam(config.adam_b1, config.adam_b2).update(
        {name: grads[name] for name in state.mean}, before
    )
    adam = optax.tree.where(applies, adam, before)
    weights |= {k: stepped(k, variables[k][...], update) for k, update in updates.items()}
    return with_leaves(model, weights), OptimizerState(momentum, adam.mu, adam.nu, adam.count)


def _by_layers(
    step: Callable[..., tuple[Array, Array]], weight: Array, momentum: Array, gradient: Array
) -> tuple[Array, Array]:
    """Updates a stack in place, a few layers at a time, since Muon needs several copies of them."""
    layer_bytes = 4 * math.prod(weight.shape[1:]) // math.prod(map(shards, spec_of(weight)))
    size = largest_divisor(len(weight), MUON_BYTES // layer_bytes)

    def update(turn: Array, stacks: tuple[Array, Array]) -> Any:
        start = turn * size
        parts = [jax.lax.dynamic_slice_in_dim(x, start, size) for x in (*stacks, gradient)]
        pairs = zip(stacks, step(*parts), strict=True)
        return tuple(jax.lax.dynamic_update_slice_in_dim(*pair, start, 0) for pair in pairs)

    with repeated("muon", len(weight) // size):
        if size == len(weight):
            return step(weight, momentum, gradient)
        return jax.lax.fori_loop(0, len(weight) // size, update, (weight, momentum))
