"""One training step, and one evaluation step."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

from k3jax.model.batch_info import BatchInfo
from k3jax.model.model import Model
from k3jax.model.statistics import ByKind, empty_statistics, merge_statistics
from k3jax.model.trees import Arrays, with_leaves
from k3jax.model.weights import trained_leaves
from k3jax.parallel.replicas import per_replica, summed_over_replicas
from k3jax.parallel.scopes import repeated
from k3jax.training.balancing import balanced_bias
from k3jax.training.config import OptimizerConfig
from k3jax.training.optimizer import OptimizerState, apply_gradients, learning_rate
from k3jax.training.qk_clip import clip_heads


class Objective(Protocol):
    """What replaces the next-token loss."""

    def __call__(self, logprobs: Array, batch: Arrays) -> Array:
        """Maps the targets' log-probabilities [B, T], and their batch, to each token's loss."""

    def has_signal(self, batches: Arrays) -> Array:
        """Whether there is anything to learn. If not, the gradient is rounding error, which Muon
        and AdamW would scale up to a full step."""


class TrainState(NamedTuple):
    model: Model
    optimizer: OptimizerState


def token_logprobs(model: Model, batch: Arrays, statistics: bool = False) -> tuple[Array, ByKind]:
    """How likely each of the targets of a batch of [B, T] arrays is."""
    info = BatchInfo(batch["segment_ids"], statistics=statistics)
    hidden, _, counted = model.hidden(batch["tokens"], info)
    return -model.cross_entropy(hidden, batch["targets"]), counted


def summed_loss(model: Model, batch: Arrays) -> Array:
    """The weighted sum of the next-token losses."""
    return -jnp.sum(token_logprobs(model, batch)[0] * batch["weights"])


@jax.jit
def eval_step(model: Model, batch: Arrays) -> tuple[Array, Array]:
    """The summed loss, and the sum of the weights."""
    return summed_loss(model, batch), batch["weights"].sum()


class Gradients(NamedTuple):
    loss: Array
    gradients: Arrays
    statistics: ByKind
    logprobs: Array | None  # [A, B, T], if there was an objective.


def loss_and_gradients(
    model: Model, batches: Arrays, objective: Objective | None = None
) -> Gradients:
    """Accumulates the mean loss, its gradients and the statistics over [A, B, T] micro-batches."""
    total_weight = jnp.maximum(batches["weights"].sum(), 1)
    trained = trained_leaves(model, model.config)

    def mean_loss(trained: Arrays, batch: Arrays) -> tuple[Array, Any]:
        logprobs, statistics = token_logprobs(with_leaves(model, trained), batch, statistics=True)
        losses = objective(logprobs, batch) if objective else -logprobs
        loss = jnp.sum(losses * batch["weights"]) / total_weight
        return loss, (statistics, logprobs if objective else None)

    def compute(trained: Arrays, batch: Arrays) -> Gradients:
        (loss, others), gradients = jax.value_and_grad(mean_loss, has_aux=True)(trained, batch)
        return Gradients(loss, gradients, *others)

    def accumulate(totals: Any, batch: Arrays) -> tuple[Any, Array | None]:
        # Or XLA tries to move the gradients' scatters out of the loop, which would hold them whole.
        *sums, statistics, logprobs = jax.lax.optimization_barrier(compute(replicas, batch))
        sums = jax.tree.map(jnp.add, list(totals[:2]), sums)
        return (*sums, merge_statistics(totals[2], statistics)), logprobs

    if len(batches["tokens"]) == 1:  # Saves a second copy of the gradients.
        only = compute(trained, {name: x[0] for name, x in batches.items()})
        return only._replace(logprobs=jax.tree.map(lambda x: x[None], only.logprobs))
    replicas = per_replica(trained)
    zeros = (jnp.zeros(()), jax.tree.map(jnp.zeros_like, replicas), empty_statistics(model.config))
    with repeated("batch", len(batches["tokens"])):
        (loss, gradients, statistics), logprobs = jax.lax.scan(accumulate, zeros, batches)
    return Gradients(loss, summed_over_replicas(gradients), statistics, logprobs)


@jax.jit(static_argnames=("config", "steps", "objective"), donate_argnames="state")
def train_step(
    state: TrainState,
    batches: Arrays,
    step: Array,
    config: OptimizerConfig,
    steps: int,
    objective: Objective | None = None,
) -> tuple[TrainState, Arrays]:
    """Takes update number `step` of `steps`, unless its loss or a gradient is not finite.

    An `objective` replaces the next-token loss. The metrics then hold the targets' `logprobs`.
    """
    loss, gradients, statistics, logprobs = loss_and_gradients(state.model, batches, objective)
    norm = optax.tree.norm(gradients)
    finite = jnp.isfinite(loss) & jnp.isfinite(norm)
    applies = finite & objective.has_signal(batches) if objective else finite
    if config.clip_norm:
        gradients = optax.tree.scale(
            config.clip_norm / jnp.maximum(norm, config.clip_norm), gradients
        )
    rate = learning_rate(config, step, steps)
    model, optimizer = apply_gradients(
        config, state.model, gradients, state.optimizer, rate, applies
    )
    metrics = {"loss": loss, "grad_norm": norm, "learning_rate": rate}
    if logprobs is not None:
        metrics["logprobs"] = logprobs

    is_frozen = bool(model.config.lora_rank)  # Clipping and balancing would change the base.
    if "mla" in statistics:
        metrics["max_logit"] = statistics["mla"]["max_logit"].max()
        if config.qk_clip and not is_frozen:
            peaks = jnp.where(applies, statistics["mla"]["max_logit"], 0)
            model = clip_heads(model, peaks, config.qk_clip)
    if "moe" in statistics:
        load, histogram = statistics["moe"]["load"], statistics["moe"]["histogram"]
        relative = load / jnp.maximum(load.mean(-1, keepdims=True), 1e-9)
        metrics |= {"expert_load_max": relative.max(), "expert_load_min": relative.min()}
        if config.balance_experts is not False and not is_frozen:
            bias = model.stack.moe.body.router.bias[...]
            balanced = balanced_bias(bias, histogram, model.config.experts_per_token)
            bias = jnp.where(applies, balanced, bias)
            model = with_leaves(model, {"stack.moe.body.router.bias": bias})

    return TrainState(model, optimizer), metrics | {"skipped": ~finite}
