"""One training step: a loss, its gradients, the optimiser, and what the sublayers do after it."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from k3jax.errors import UserError, require
from k3jax.model import vision
from k3jax.model.config import ModelConfig
from k3jax.model.model import Model
from k3jax.model.mtp import PREFIX
from k3jax.model.sparse import INDEX_LOSS
from k3jax.model.sublayer import KINDS, Sublayer, UpdateOptions, empty_statistics, merge_statistics
from k3jax.model.trees import named_leaves, with_leaves
from k3jax.model.types import IMAGE_ARRAYS, Arrays, Batch, Output, Patches, Statistics
from k3jax.model.weights import differentiated_leaves
from k3jax.parallel.sharding import mesh_of, per_replica, shard, spec_of, summed_over_replicas
from k3jax.training.mtp_loss import mtp_loss
from k3jax.training.optimizer import OptimizerState, UpdateRule, apply_gradients
from pallas_kernels.scopes import repeated

type LossFn = Callable[[Model, Batch], tuple[Array, Output]]
OTHER_METRICS = ("step", "tokens", "eval_loss", "tokens_per_second", "mfu")  # The loop's.


class TrainState(NamedTuple):
    model: Model
    optimizer: OptimizerState


def weighted_mean(values: Array, batch: Batch) -> Array:
    """The mean of values [B, T] over a batch's targets, each by its weight."""
    weights = batch.weights
    if weights is None:
        weights = jnp.ones(values.shape) if batch.segment_ids is None else batch.segment_ids != 0
    require(
        np.shape(weights) == values.shape,
        f"The batch's weights are {np.shape(weights)} but the values are {values.shape}; both must "
        "be [batch, length].",
    )
    with mesh_of(values):
        weights = shard(jnp.asarray(weights), *spec_of(values))
        total = weights.sum()
        counted = jnp.where(weights != 0, values, 0)  # A masked target's loss may be NaN.
        return jnp.sum(counted * weights) / jnp.where(total > 0, total, 1)


def next_token_loss(
    model: Model, batch: Batch, *, layers: Iterable[int] = ()
) -> tuple[Array, Output]:
    """The mean cross-entropy of the batch's targets, in nats a token, and the model's output.

    The output has the targets' `logprobs`, and the hidden states of these `layers`.
    """
    require(
        isinstance(batch, Batch) and batch.targets is not None,
        "next_token_loss takes a k3jax.Batch with targets, as Batch(tokens=ids[:, :-1], "
        "targets=ids[:, 1:]).",
    )
    assert batch.targets is not None
    output = model.forward(batch, layers=layers)
    losses = model.cross_entropy(output.hidden, batch.targets)
    return weighted_mean(losses, batch), dataclasses.replace(output, logprobs=-losses)


def packed_batch(arrays: Arrays) -> Batch:
    """Takes arrays [B, T] from the trainer's own pipeline."""
    extras = dict(arrays)
    return Batch(
        tokens=extras.pop("tokens"),
        targets=extras.pop("targets"),
        segment_ids=extras.pop("segment_ids"),
        weights=extras.pop("weights", None),
        patches=Patches(*map(extras.pop, IMAGE_ARRAYS)) if IMAGE_ARRAYS[0] in extras else None,
        extras=extras,
        is_packed=True,
    )


@jax.jit
def target_logprobs(model: Model, arrays: Arrays) -> Array:
    """[B, T]: how likely each target of a packed batch is."""
    logprobs = next_token_loss(model, packed_batch(arrays))[1].logprobs
    assert logprobs is not None
    return logprobs


@jax.jit
def eval_step(model: Model, arrays: Arrays) -> tuple[Array, Array]:
    """The weighted sum of the next-token losses, and the sum of the weights."""
    return -jnp.sum(target_logprobs(model, arrays) * arrays["weights"]), arrays["weights"].sum()


class Gradients(NamedTuple):
    loss: Array
    gradients: Arrays
    statistics: Statistics
    metrics: Arrays  # The loss function's and the sublayers' numbers; arrays are [A, ...].


def loss_and_gradients(
    model: Model, batches: Arrays, loss_fn: LossFn = next_token_loss, mtp_weight: float = 0.0
) -> Gradients:
    """Accumulates over [A, B, T] micro-batches. Each counts by its share of the weights.

    The gradients are also of multi-token prediction's loss, by `mtp_weight`, and of the indexers'
    if they are trained. The loss is not.
    """
    config, total = model.config, batches["weights"].sum()
    trained = differentiated_leaves(model, config)
    has_mtp = config.mtp and mtp_weight > 0 and not _is_base_frozen(config)

    def share_of_loss(trained: Arrays, arrays: Arrays) -> tuple[Array, Gradients]:
        own, batch = with_leaves(model, trained), packed_batch(arrays)
        loss, output = _call_checked(loss_fn, own, batch)
        share = arrays["weights"].sum() / jnp.where(total > 0, total, 1) if count > 1 else 1.0
        metrics = jax.tree.map(jnp.asarray, output.losses | output.metrics)
        objective, statistics = loss, output.statistics
        if has_mtp:
            metrics["mtp_loss"], its_own = mtp_loss(own, batch, output.hidden)
            objective, statistics = loss + mtp_weight * metrics["mtp_loss"], statistics | its_own
        if config.trains_indexer:
            objective += output.losses[INDEX_LOSS]
        shares = {name: x if x.ndim else share * x for name, x in metrics.items()}
        return share * objective, Gradients(share * loss, {}, statistics, shares)

    def compute(trained: Arrays, arrays: Arrays) -> Gradients:
        gradients, others = jax.grad(share_of_loss, has_aux=True)(trained, arrays)
        return others._replace(gradients=gradients)

    def accumulate(totals: Gradients, arrays: Arrays) -> tuple[Gradients, Arrays]:
        # Or XLA tries to move the gradients' scatters out of the loop, which would hold them whole.
        new = jax.lax.optimization_barrier(compute(replicas, arrays))
        gradients = jax.tree.map(jnp.add, totals.gradients, new.gradients)
        statistics = merge_statistics(config, totals.statistics, new.statistics)
        return Gradients(totals.loss + new.loss, gradients, statistics, {}), new.metrics

    if (count := len(batches["tokens"])) == 1:  # Saves a second copy of the gradients.
        only = compute(trained, {name: x[0] for name, x in batches.items()})
        return only._replace(metrics={k: x[None] if x.ndim else x for k, x in only.metrics.items()})
    replicas = per_replica(trained)
    zeros = jax.tree.map(jnp.zeros_like, replicas)
    nothing = empty_statistics(config)
    if has_mtp:
        nothing |= {PREFIX + kind: x for kind, x in empty_statistics(config.mtp_layer).items()}
    with repeated("batch", count):
        totals, metrics = jax.lax.scan(
            accumulate, Gradients(jnp.zeros(()), zeros, nothing, {}), batches
        )
    return totals._replace(
        gradients=summed_over_replicas(totals.gradients),
        metrics={name: x if x.ndim > 1 else x.sum() for name, x in metrics.items()},
    )


def _call_checked(loss_fn: LossFn, model: Model, batch: Batch) -> tuple[Array, Output]:
    try:
        result = loss_fn(model, batch)
    except Exception as error:
        if type(error).__name__ != "ShardingTypeError":  # JAX does not export it.
            raise
        raise UserError(
            "loss_fn has an operation whose result JAX cannot tell how to split over the devices "
            f"({error}). Wrap that part in jax.sharding.auto_axes, as docs/extending.md shows."
        ) from error
    loss, output = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
    require(
        isinstance(loss, Array) and loss.ndim == 0 and isinstance(output, Output),
        "loss_fn must return (loss, output): one number, and the Output that "
        "k3jax.next_token_loss or model.forward gave it.",
    )
    assert isinstance(loss, Array) and isinstance(output, Output)
    return loss.astype(jnp.float32), output


def after_update(
    model: Model,
    statistics: Statistics,
    *,
    qk_clip: float | None = 100.0,
    balance_experts: bool = True,
) -> Model:
    """The model after QK-Clip, Quantile Balancing and any other kind's `after_update`.

    Args:
        model: The model, with the optimiser's update applied.
        statistics: `Output.statistics`, from the forward pass that gave the gradients.
        qk_clip: The largest attention logit that an MLA head may keep. None: no limit.
        balance_experts: Whether to set the routers' biases so that loads are even.
    """
    return with_leaves(
        model, _adjusted_weights(model, statistics, UpdateOptions(qk_clip, balance_experts))
    )


def _is_base_frozen(config: ModelConfig) -> bool:
    return bool(config.lora_rank) or config.indexer == "warm_up"


def _adjusted_weights(model: Model, statistics: Statistics, options: UpdateOptions) -> Arrays:
    if _is_base_frozen(model.config):
        return {}

    def one_layer(body: Sublayer, statistics: Arrays) -> Arrays:
        new = body.after_update(statistics, options)
        unknown = sorted(new.keys() - named_leaves(body).keys())
        require(not unknown, f"{type(body).__name__}.after_update has no weight named {unknown}.")
        return new

    stacks = [("", model.stack, model.config)]
    if any(kind.startswith(PREFIX) for kind in statistics):
        stacks.append((PREFIX, model.mtp.stack, model.config.mtp_layer))
    with mesh_of(model):
        return {
            f"{prefix}stack.{kind}.body.{name}": x
            for prefix, stack, config in stacks
            for kind in config.layers_of
            for name, x in jax.vmap(one_layer)(stack[kind].body, statistics[prefix + kind]).items()
        }


@jax.jit(static_argnames=("rule", "loss_fn", "remat"), donate_argnames="state")
def train_step(
    state: TrainState,
    batches: Arrays,
    rate: Array | float,
    is_wanted: Array | bool = True,
    *,
    rule: UpdateRule,
    loss_fn: LossFn = next_token_loss,
    remat: str | None = None,
) -> tuple[TrainState, Arrays]:
    """Updates the state by [A, B, T] micro-batches, at the learning rate `rate`.

    Nothing changes if the loss or a gradient is not finite, or unless the update `is_wanted`.
    `remat` takes the place of the model's own, for this step.
    """
    as_run = state.model.replace(remat=remat) if remat else state.model
    loss, gradients, statistics, own_metrics = loss_and_gradients(
        as_run, batches, loss_fn, rule.mtp_weight
    )
    norm = optax.tree.norm(gradients)
    is_finite = jnp.isfinite(loss) & jnp.isfinite(norm)
    applies = is_finite & is_wanted
    if rule.clip_norm:
        gradients = optax.tree.scale(rule.clip_norm / jnp.maximum(norm, rule.clip_norm), gradients)
    # A part that the step does not use would only be worn away by weight decay.
    is_used = {PREFIX: rule.mtp_weight, vision.PREFIX: IMAGE_ARRAYS[0] in batches}
    idle = tuple(prefix for prefix in is_used if not is_used[prefix])
    model, optimizer = apply_gradients(
        rule, state.model, gradients, state.optimizer, rate, applies, idle
    )

    old = named_leaves(model)
    new = _adjusted_weights(model, statistics, UpdateOptions(rule.qk_clip, rule.balance_experts))
    model = with_leaves(model, {name: jnp.where(applies, x, old[name]) for name, x in new.items()})

    metrics = {"loss": loss, "grad_norm": norm, "learning_rate": jnp.asarray(rate)}
    metrics["skipped"] = ~is_finite
    for kind in model.config.layers_of:
        metrics |= KINDS[kind].metrics(statistics[kind])
    taken = sorted(own_metrics.keys() & {*metrics, *OTHER_METRICS})
    require(not taken, f"The trainer records {', '.join(taken)} itself; give yours another name.")
    return TrainState(model, optimizer), metrics | own_metrics
