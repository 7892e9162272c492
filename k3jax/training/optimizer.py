"""Per-Head Muon for the hidden matrices, and AdamW for the rest."""

import dataclasses
import fnmatch
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from k3jax.errors import require
from k3jax.model import mtp, vision
from k3jax.model.model import Model
from k3jax.model.trees import named_leaves, named_variables, with_leaves
from k3jax.model.types import Arrays
from k3jax.model.weights import Embedding, LowRank, Matrix, differentiated_leaves, is_indexer
from k3jax.parallel.sharding import (
    is_variable,
    mesh_of,
    row_major,
    shards,
    spec_of,
)
from k3jax.training.orthogonalizing import muon_update
from pallas_kernels.arrays import largest_divisor
from pallas_kernels.scopes import part, repeated

if TYPE_CHECKING:  # A script that uses `muon` alone need not import the data libraries.
    from k3jax.training.config import OptimizerConfig

MUON_BYTES = 2**28  # The most of a stack that a device updates at once, unless one layer is more.

type Weight = nnx.Variable | Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateRule:
    """The optimiser's settings that a step is compiled for. The schedule is not among them."""

    weight_decay: float
    momentum: float
    adam_b1: float
    adam_b2: float
    clip_norm: float | None = None
    qk_clip: float | None = None
    balance_experts: bool = False
    mtp_weight: float = 0.0
    offload: bool = False

    @classmethod
    def of(cls, config: "OptimizerConfig") -> "UpdateRule":
        values = {field.name: getattr(config, field.name) for field in dataclasses.fields(cls)}
        return cls(**values | {"balance_experts": config.balance_experts is not False})


class OptimizerState(NamedTuple):
    """Each dict is keyed by the weight's name."""

    momentum: Arrays  # Muon's.
    mean: Arrays  # AdamW's, as is the next.
    mean_square: Arrays
    updates: Array  # How many were applied.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MuonState:
    """`nnx.Optimizer` shows `init` the variables but `update` only their arrays, so what a
    variable says of itself is kept here: its name, its number of heads and its weight decay."""

    moments: OptimizerState
    weights: tuple[tuple[str, int, float], ...] = dataclasses.field(metadata={"static": True})


def learning_rate(config: "OptimizerConfig", step: int, steps: int) -> float:
    """The rate of update `step`, counted from 1: a linear warm-up, and then its schedule."""
    warmup = max(1, round(config.warmup_fraction * steps))
    if step < warmup:
        return config.learning_rate * step / warmup
    if config.schedule == "constant":
        return config.learning_rate
    is_wsd = config.schedule == "wsd"
    start = max(warmup, steps - max(1, round(config.decay_fraction * steps))) if is_wsd else warmup
    progress = min(1, max(0, step - start) / max(1, steps - start))
    left = 1 - progress if is_wsd else (1 + math.cos(math.pi * progress)) / 2
    return config.learning_rate * (config.final_fraction + (1 - config.final_fraction) * left)


def _is_matrix(name: str, weight: Weight) -> bool:
    """One of ours, the kernel of an `nnx.Linear`, or a bare array with two axes or more."""
    is_named_so = not is_variable(weight) or name.rpartition(".")[2] == "kernel"
    return isinstance(weight, Matrix) or (is_named_so and weight.ndim >= 2)


def _decay(rule: UpdateRule, name: str, weight: Weight) -> float:
    """Zero is no neutral value for a norm's scale, a filter or a decay rate: they keep theirs."""
    is_table = isinstance(weight, Embedding) or name.rpartition(".")[2] == "embedding"
    return rule.weight_decay if is_table or _is_matrix(name, weight) else 0.0


def _heads(weight: Weight) -> int:
    return weight.heads if isinstance(weight, Matrix) else 1


def init_optimizer(params: Any, adamw: Sequence[str] = ()) -> OptimizerState:
    """Takes a model or any other pytree. If it has LoRA's adapters, they alone are trained."""
    weights = named_variables(params)
    has_adapters = any(isinstance(x, LowRank) for x in weights.values())
    kind = LowRank if has_adapters else nnx.Param
    trained = {k: x for k, x in weights.items() if isinstance(x, kind) or not is_variable(x)}
    if isinstance(params, Model):
        trained = {name: weights[name] for name in differentiated_leaves(params, params.config)}
    by_muon = {name for name, x in trained.items() if _is_matrix(name, x)}
    for pattern in adamw:
        matches = fnmatch.filter(trained, pattern)
        require(matches, f"adamw has {pattern!r}, which matches none of {', '.join(trained)}.")
        by_muon -= set(matches)

    def zeros(muon: bool) -> Arrays:
        return {k: jnp.zeros_like(x[...]) for k, x in trained.items() if (k in by_muon) == muon}

    return OptimizerState(zeros(True), zeros(False), zeros(False), jnp.zeros((), jnp.int32))


def init_adamw(params: Any) -> OptimizerState:
    return init_optimizer(params, adamw=["*"])


INITIALIZERS: dict[str, Callable[[Any], OptimizerState]]
INITIALIZERS = {"muon": init_optimizer, "adamw": init_adamw}  # By `optimizer.name`.


def _muon_direction(
    rule: UpdateRule, heads: int, momentum: Array, gradient: Array, dtype: str
) -> Array:
    """Takes the momentum that has this gradient in it already, and looks ahead as Nesterov does."""
    return muon_update(rule.momentum * momentum + gradient, heads, dtype)


def _adam_directions(
    rule: UpdateRule, gradients: Arrays, state: OptimizerState
) -> tuple[Arrays, OptimizerState]:
    before = optax.ScaleByAdamState(state.updates, state.mean, state.mean_square)
    own = {name: gradients[name] for name in state.mean}
    directions, after = optax.scale_by_adam(rule.adam_b1, rule.adam_b2).update(own, before)
    return directions, OptimizerState(state.momentum, after.mu, after.nu, after.count)


def muon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    adam_b1: float = 0.9,
    adam_b2: float = 0.95,
    adamw: Sequence[str] = (),
) -> optax.GradientTransformation:
    """The trainer's optimiser as an optax transformation, for a model or any other pytree.

    Muon takes k3jax's hidden matrices, the kernel of each `nnx.Linear`, and bare arrays of two axes
    or more. A matrix is the last two axes, and any before them count a stack of matrices. AdamW
    takes the other parameters. Variables that are no `nnx.Param` get an update of zero.
    Orthogonalisation multiplies in the model's dtype if given a model itself, and else in float32.

    Args:
        learning_rate: A number, or an optax schedule.
        weight_decay: Of the matrices, the embedding and the head, but not of a model's vision
            tower, indexers or multi-token prediction layer.
        momentum: Muon's.
        adam_b1: AdamW's.
        adam_b2: AdamW's.
        adamw: Patterns of dotted names, like "classifier.*", that AdamW takes even if they are
            matrices.
    """
    require(not isinstance(adamw, str), f"adamw must be a list of patterns, like [{adamw!r}].")
    rule = UpdateRule(
        weight_decay=weight_decay, momentum=momentum, adam_b1=adam_b1, adam_b2=adam_b2
    )

    def init(params: optax.Params) -> MuonState:
        # A script may never give these a gradient, and decay alone would wear them away.
        def decay(name: str, weight: Weight) -> float:
            is_extra = isinstance(params, Model) and name.startswith((vision.PREFIX, mtp.PREFIX))
            return 0.0 if is_extra or is_indexer(weight) else _decay(rule, name, weight)

        facts = ((k, _heads(x), decay(k, x)) for k, x in named_variables(params).items())
        with mesh_of(params):
            return MuonState(init_optimizer(params, adamw), tuple(facts))

    def update(
        gradients: optax.Updates, state: MuonState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, MuonState]:
        require(params is not None, "muon needs the weights: update(gradients, state, params).")
        weights, grads, old = named_leaves(params), named_leaves(gradients), state.moments
        dtype = params.config.dtype if isinstance(params, Model) else "float32"
        with mesh_of(params):
            rate = learning_rate(old.updates) if callable(learning_rate) else learning_rate
            directions, new = _adam_directions(rule, grads, old)
            momenta = {name: momentum * x + grads[name] for name, x in old.momentum.items()}
            updates = {name: jnp.zeros_like(x) for name, x in weights.items()}
            for name, heads, decay in state.weights:
                if name in momenta:
                    own = (momenta[name], grads[name])
                    directions[name] = _muon_direction(rule, heads, *own, dtype)
                if name in directions:
                    updates[name] = -rate * (directions[name] + decay * weights[name])
        return with_leaves(params, updates), MuonState(
            new._replace(momentum=momenta), state.weights
        )

    return optax.GradientTransformation(init, update)


def apply_gradients(
    rule: UpdateRule,
    model: Model,
    gradients: Arrays | Model,
    state: OptimizerState,
    rate: Array | float,
    applies: Array | bool = True,
    idle: tuple[str, ...] = (),
) -> tuple[Model, OptimizerState]:
    """What `muon` does, but in place and a few layers at a time, so that no whole update is held.

    Changes nothing unless it `applies`, and never a weight whose name begins with one of `idle`.
    """
    variables, grads = named_variables(model), named_leaves(gradients)

    def stepped(name: str, weight: Array, direction: Array) -> Array:
        if name.startswith(idle):
            return weight
        decay = _decay(rule, name, variables[name])
        return jnp.where(applies, weight - rate * (direction + decay * weight), weight)

    def muon_step(name: str, weight: Array, old: Array, gradient: Array) -> tuple[Array, Array]:
        if rule.offload:
            old = jax.device_put(old, jax.memory.Space.Device)
        weight, old, gradient = row_major((weight, old, gradient))
        new = jnp.where(applies, rule.momentum * old + gradient, old)
        direction = _muon_direction(
            rule, _heads(variables[name]), new, gradient, model.config.dtype
        )
        if rule.offload:
            new = jax.device_put(new, jax.memory.Space.Host)
        return stepped(name, weight, row_major(direction)), new

    weights, momentum = {}, {}
    for name, old in state.momentum.items():
        step = functools.partial(muon_step, name)
        weights[name], momentum[name] = _by_layers(step, variables[name][...], old, grads[name])

    before = state._replace(momentum={})
    directions, after = _adam_directions(rule, grads, before)
    weights |= {name: stepped(name, variables[name][...], x) for name, x in directions.items()}
    after = optax.tree.where(applies, after, before)
    return with_leaves(model, weights), after._replace(momentum=momentum)


def _by_layers(
    step: Callable[..., tuple[Array, Array]], weight: Array, momentum: Array, gradient: Array
) -> tuple[Array, Array]:
    """Updates a stack in place, a few layers at a time, since Muon needs several copies of them."""
    layer_bytes = 4 * math.prod(weight.shape[1:]) // math.prod(map(shards, spec_of(weight)))
    is_stack = weight.ndim > 2
    size = largest_divisor(len(weight), MUON_BYTES // layer_bytes) if is_stack else len(weight)

    def update(turn: Array, stacks: tuple[Array, ...]) -> tuple[Array, ...]:
        start = turn * size
        parts = [jax.lax.dynamic_slice_in_dim(x, start, size) for x in (*stacks, gradient)]
        pairs = zip(stacks, step(*parts), strict=True)
        return tuple(jax.lax.dynamic_update_slice_in_dim(*pair, start, 0) for pair in pairs)

    with part("muon"), repeated("muon", len(weight) // size):
        if size == len(weight):
            return step(weight, momentum, gradient)
        return jax.lax.fori_loop(0, len(weight) // size, update, (weight, momentum))
