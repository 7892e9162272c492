"""The layers, as one loop that compiles each kind of sublayer once, whatever their order or number.

Each kind's weights are stacked. At every layer the loop runs the next sublayer of each kind that
the layer has. The backward pass is a second such loop, which recomputes one sublayer at a time.
It is written out because autodiff would keep a copy of the whole residual bank for every layer,
whereas the bank only ever grows, so its last value serves them all.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from k3jax.model import lora
from k3jax.model.batch_info import BatchInfo
from k3jax.model.cache import Cache
from k3jax.model.config import ModelConfig
from k3jax.model.kda import KDA
from k3jax.model.mla import MLA
from k3jax.model.mlp import MLP
from k3jax.model.moe import MoE
from k3jax.model.residuals import AttnResidual, Sources
from k3jax.model.statistics import ByKind, empty_statistics
from k3jax.model.trees import Arrays, named_leaves, with_leaves
from k3jax.model.weights import cast, key_stream, trained_leaves
from k3jax.parallel.scopes import repeated
from k3jax.parallel.sharding import axis_names, per_shard, row_major, shards, spec_of

BODIES = {"kda": KDA, "mla": MLA, "dense": MLP, "moe": MoE}
ATTENTION = ("kda", "mla")
CACHED = {"kda": ("state", "history"), "mla": ("pool",)}


class Sublayer(nnx.Module):
    def __init__(self, config: ModelConfig, kind: str, key: Array):
        self.read = AttnResidual(config)
        self.body: Any = BODIES[kind](config, key)
        if config.lora_rank:
            self.lora = lora.create_adapters(config, kind, self.body, key)


class Stack(nnx.Module):
    """Has an attribute for each kind in `config.layers_of`: its sublayers, stacked."""

    kda: Sublayer
    mla: Sublayer
    dense: Sublayer
    moe: Sublayer

    def __init__(self, config: ModelConfig, key: Array):
        self.config = config
        for (kind, layers), kind_key in zip(
            config.layers_of.items(), key_stream(key), strict=False
        ):
            create = jax.vmap(functools.partial(Sublayer, config, kind))
            setattr(self, kind, create(jax.random.split(kind_key, len(layers))))
        if config.lora_rank:
            bodies = {kind: getattr(self, kind).body for kind in config.layers_of}
            lora.check_targets(config, lora.adaptable(bodies))

    def __call__(
        self, x: Array, info: BatchInfo, cache: Cache | None = None
    ) -> tuple[Sources, Cache, ByKind]:
        """Maps embeddings [B, T, D] to the last read's sources, the new cache, and statistics."""
        config = self.config
        sublayers = {kind: getattr(self, kind) for kind in config.layers_of}
        if config.remat != "none" and cache is None:
            end = _rematerialized(config, sublayers, x, info)
        else:
            end = _forward(config, sublayers, x, info, cache)
        visible = None if end.bank is None else jnp.ones(len(end.bank) + 1, bool)
        return Sources(end.running, end.bank, visible), end.cache, end.statistics

    def watch(self, x: Array, info: BatchInfo) -> "Progress":
        """The same forward pass, for its statistics and what every sublayer read."""
        config = dataclasses.replace(self.config, remat="sublayer")
        sublayers = {kind: getattr(self, kind) for kind in config.layers_of}
        return _forward(config, sublayers, x, info, keep_inputs=True)


class Progress(NamedTuple):
    running: Array
    bank: Array | None
    cache: Cache
    statistics: ByKind
    inputs: dict[str, Array] | None  # Each sublayer's `running`, kept for the backward pass.


@jax.jit
def _apply(
    sublayer: Sublayer, sources: Sources, info: BatchInfo, cache: Arrays
) -> tuple[Array, tuple[Arrays, Arrays]]:
    """Returns the new running sum, with the sublayer's new cache and its statistics."""

    def local(sublayer: Sublayer, sources: Sources, info: BatchInfo, cache: Arrays) -> Any:
        body = sublayer.body
        body = lora.adapted(body, sublayer.lora) if body.config.lora_rank else body
        y, cache, statistics = body(sublayer.read(sources), info, cache)
        return (sources.running + y, cache), statistics

    weights = cast(sublayer, sources.running.dtype)
    like = (sources.running, cache)
    (running, cache), statistics = per_shard(local, weights, sources, info, cache, like=like)
    return running, (cache, statistics)


def visible_sources(config: ModelConfig, kind: str, layer: Any) -> Array | None:
    """A block's first attention sublayer runs after the push, so its running sum is still empty."""
    if not config.residual_block:
        return None
    block, offset = divmod(layer, config.residual_block)
    slots = jnp.arange(-(-len(config.layers) // config.residual_block))
    return jnp.append(slots <= block, (offset > 0) | (kind not in ATTENTION))


def _is_ready(config: ModelConfig, experts: Any) -> bool:
    """Whether these are used as they are stored: neither gathered, cast nor rounded."""
    leaves = jax.tree.leaves(experts)
    axes = {name for x in leaves for entry in spec_of(x) for name in axis_names(entry)}
    is_final = leaves[0].dtype == config.dtype and not config.quantize_experts
    return shards(tuple(axes - {"expert", "tensor"})) == 1 and (config.packed_experts or is_final)


def _take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), tree)


def _put(tree: Any, index: Any, values: Any) -> Any:
    return jax.tree.map(
        lambda x, y: jax.lax.dynamic_update_index_in_dim(x, y, index, 0), tree, values
    )


def _zeros(count: int, like: Array) -> Array:
    return jnp.broadcast_to(jnp.zeros_like(like), (count, *like.shape))


def _kept(config: ModelConfig, x: Array) -> Array:
    """Moves x to where the sublayers' inputs wait for the backward pass."""
    return jax.device_put(x, jax.memory.Space.Host) if config.remat == "offload" else x


def _sweep[T](
    config: ModelConfig,
    at_sublayer: Callable[[str, Any, Any, T], T],
    at_block_start: Callable[[Any, T], T],
    carry: T,
    reverse: bool = False,
) -> T:
    """Visits each block's start and each sublayer `(kind, layer, index in its stack)` in order."""
    depth = len(config.layers)
    events: dict[str, Any] = dict(config.layers_of)
    if config.residual_block:
        events = {"block": range(0, depth, config.residual_block)} | events

    def loop(start: Any, stop: Any, body: Callable[[Any, T], T], carry: T) -> T:
        if config.is_scanned:
            return jax.lax.fori_loop(start, stop, body, carry)
        return functools.reduce(lambda carry, i: body(i, carry), range(start, stop), carry)

    def run_layer(step: Any, carry: T) -> T:
        layer = depth - 1 - step if reverse else step
        for kind, layers in reversed(events.items()) if reverse else events.items():
            visit = (
                at_block_start if kind == "block" else functools.partial(at_sublayer, kind, layer)
            )
            before: Any = np.searchsorted(layers, range(depth + 1)).tolist()
            before = jnp.array(before) if config.is_scanned else before
            # A loop of one trip or none. Unlike a conditional, it updates the stacks in place.
            with repeated(kind, len(layers) if config.is_scanned else 1):
                carry = loop(before[layer], before[layer + 1], visit, carry)
        return carry

    return loop(0, depth, run_layer, carry)


def _forward(
    config: ModelConfig,
    sublayers: dict[str, Sublayer],
    x: Array,
    info: BatchInfo,
    cache: Cache | None = None,
    keep_inputs: bool = False,
) -> Progress:
    def at_block_start(block: Any, now: Progress) -> Progress:
        return now._replace(bank=_put(now.bank, block, now.running), running=jnp.zeros_like(x))

    def at_sublayer(kind: str, layer: Any, index: Any, now: Progress) -> Progress:
        sources = Sources(now.running, now.bank, visible_sources(config, kind, layer))
        weights, told, own = row_major(_take(sublayers[kind], index)), info, {}
        if now.cache:
            # What is large and little used is passed whole, since a slice of it would be a copy.
            told = dataclasses.replace(info, layer=index)
            own = {name: now.cache[name] for name in CACHED.get(kind, ())}
            if kind == "moe" and _is_ready(config, sublayers[kind].body.experts):
                weights.body.experts = sublayers[kind].body.experts
        running, (own, statistics) = _apply(weights, sources, told, own)

        def record(stacks: Any, values: Any) -> Any:
            return stacks and stacks | {kind: _put(stacks[kind], index, values)}

        return Progress(
            running,
            now.bank,
            now.cache | own,
            record(now.statistics, statistics),
            now.inputs and record(now.inputs, _kept(config, row_major(now.running))),
        )

    counts = {kind: len(layers) for kind, layers in config.layers_of.items()}
    size = config.residual_block
    start = Progress(
        running=x,
        bank=_zeros(-(-len(config.layers) // size), x) if size else None,
        cache=cache or {},
        statistics=empty_statistics(config) if info.statistics else {},
        inputs={k: _kept(config, _zeros(n, x)) for k, n in counts.items()} if keep_inputs else None,
    )
    return _sweep(config, at_sublayer, at_block_start, start)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rematerialized(
    config: ModelConfig, sublayers: dict[str, Sublayer], x: Array, info: BatchInfo
) -> Progress:
    return _forward(config, sublayers, x, info)


def _forward_keeping_inputs(
    config: ModelConfig, sublayers: dict[str, Sublayer], x: Array, info: BatchInfo
) -> tuple[Progress, Any]:
    end = _forward(config, sublayers, x, info, keep_inputs=True)
    return end._replace(inputs=None), (sublayers, info, end.inputs, end.bank)


def _backward(config: ModelConfig, residuals: Any, d_end: Progress) -> tuple[Any, Array, None]:
    sublayers, info, inputs, bank = residuals
    info = dataclasses.replace(info, statistics=False)

    def at_block_start(block: Any, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        d_sublayers, d_running, d_bank = grads
        return d_sublayers, _take(d_bank, block).astype(d_running.dtype), d_bank

    def at_sublayer(kind: str, layer: Any, index: Any, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        d_sublayers, d_running, d_bank = grads

        def run(trained: Arrays, running: Array, bank: Array | None) -> Array:
            sources = Sources(running, bank, visible_sources(config, kind, layer))
            return _apply(with_leaves(weights, trained), sources, info, {})[0]

        weights, running = _take((sublayers[kind], inputs[kind]), index)
        if config.remat == "offload":
            running = jax.device_put(running, jax.memory.Space.Device)
        weights, running = row_major((weights, running))
        _, pullback = jax.vjp(run, trained_leaves(weights, config), running, bank)
        d_weights, d_running, d_read = pullback(d_running)
        d_weights = row_major(d_weights)
        d_sublayers = d_sublayers | {kind: _put(d_sublayers[kind], index, d_weights)}
        return d_sublayers, d_running, jax.tree.map(jnp.add, d_bank, d_read)

    # Every later sublayer adds to a block's gradient: too many terms for bfloat16.
    d_bank = None if d_end.bank is None else d_end.bank.astype(jnp.float32)
    trained = {kind: trained_leaves(stack, config) for kind, stack in sublayers.items()}
    start = (jax.tree.map(jnp.zeros_like, trained), d_end.running, d_bank)
    d_trained, d_x, _ = _sweep(config, at_sublayer, at_block_start, start, reverse=True)
    d_sublayers = {
        kind: with_leaves(stack, dict.fromkeys(named_leaves(stack)) | d_trained[kind])
        for kind, stack in sublayers.items()
    }  # None for a frozen weight, which takes no memory.
    return d_sublayers, d_x, None


_rematerialized.defvjp(_forward_keeping_inputs, _backward)
