"""Runs the layers: the fast equivalent of `plain_forward` in model.py.

Each kind's weights are stacked, and one loop over the layers runs the next sublayer of each kind
that a layer has. So each kind is compiled once, whatever the order or number of the layers.

The backward pass is a second such loop, which recomputes one sublayer at a time (gradient
checkpointing). It is written out because autodiff would keep a copy of the whole residual bank for
every layer, whereas the bank only ever grows, so its last value serves them all.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.interpreters.ad import zeros_like_aval

from k3jax.errors import require
from k3jax.model import lora
from k3jax.model.cache import POOL, first_pool_layers
from k3jax.model.config import ModelConfig
from k3jax.model.residuals import AttnResidual
from k3jax.model.sublayer import KINDS, Sublayer, check_attributes, check_output, empty_statistics
from k3jax.model.trees import named_leaves, with_leaves
from k3jax.model.types import Arrays, BatchInfo, Cache, Residual, Statistics, SublayerOutput
from k3jax.model.weights import cast, differentiated_leaves, key_stream
from k3jax.parallel.sharding import max_over_shards, per_shard, row_major, sum_over_shards
from pallas_kernels.arrays import ceil_div
from pallas_kernels.scopes import RECOMPUTED, part, repeated

# What happens at a layer besides its sublayers: a block begins, or its output is kept.
BLOCK, KEEP = "Block", "Keep"
type Index = Array | int


class Branch(nnx.Module):
    """A sublayer, with the attention residual that gives it its input, and any LoRA adapters."""

    def __init__(self, config: ModelConfig, kind: str, key: Array):
        self.read = AttnResidual(config)
        self.body = KINDS[kind](config, key)
        check_attributes(self.body)
        if config.lora_rank:
            self.lora = lora.create_adapters(config, kind, self.body, key)


def adapted_body(branch: Branch, config: ModelConfig) -> Sublayer:
    return lora.adapted(branch.body, branch.lora, config) if config.lora_rank else branch.body


class Stack(nnx.Module):
    """Has an attribute for each kind in `config.layers_of`: its branches, stacked."""

    def __init__(self, config: ModelConfig, key: Array):
        keys = key_stream(key)
        for kind, layers in config.layers_of.items():
            create = jax.vmap(functools.partial(Branch, config, kind))
            setattr(self, kind, create(jax.random.split(next(keys), len(layers))))
        if config.lora_rank:
            bodies = {kind: self[kind].body for kind in config.layers_of}
            lora.check_targets(config, lora.adaptable(bodies))

    def __getitem__(self, kind: str) -> Branch:
        return getattr(self, kind)


@dataclasses.dataclass(frozen=True)
class Span:
    """The layers to run, and those among them whose output is wanted."""

    config: ModelConfig
    start: int
    stop: int
    kept: tuple[int, ...] = ()

    @property
    def events(self) -> dict[str, Sequence[int]]:
        """The layers at which each thing happens, in the order of things within a layer."""
        size, depth = self.config.residual_block, len(self.config.layers)
        every = {BLOCK: range(0, depth, size) if size else (), **self.config.layers_of}
        return {
            event: layers
            for event, layers in (every | {KEEP: self.kept}).items()
            if any(self.start <= layer < self.stop for layer in layers)
        }


class Progress(NamedTuple):
    """What the loop carries."""

    residual: Residual
    cache: Cache
    statistics: Statistics
    losses: Arrays
    kept: Array | None  # The running sum after each layer in `Span.kept`.
    inputs: Arrays  # The running sum before each sublayer, by kind, for the backward pass.


def first_residual(config: ModelConfig, x: Array) -> Residual:
    """What layer 0 takes, from the embeddings [B, T, D]."""
    size = config.residual_block
    return Residual(x, _zeros(ceil_div(len(config.layers), size), x) if size else None)


def visible_sources(config: ModelConfig, kind: str, layer: Index) -> Array | None:
    """Which of the bank's entries, and then the running sum, a sublayer can read.

    A block's first attention sublayer runs just after the running sum has moved into the bank.
    """
    if not config.residual_block:
        return None
    block, offset = divmod(layer, config.residual_block)
    entries = jnp.arange(ceil_div(len(config.layers), config.residual_block))
    return jnp.append(entries <= block, (offset > 0) | (KINDS[kind].role != "attention"))


def run_layers(
    span: Span, stack: Stack, residual: Residual, info: BatchInfo, cache: Cache | None = None
) -> Progress:
    """Gradients pass through the residual, the kept outputs and the sublayers' losses."""
    info = dataclasses.replace(info, kernels=span.config.kernels)
    if info.is_cached or span.config.remat == "none":
        return scan_layers(span, stack, residual, info, cache)
    return _checkpointed(span, stack, residual, info)


def scan_layers(
    span: Span,
    stack: Stack,
    residual: Residual,
    info: BatchInfo,
    cache: Cache | None = None,
    keep_inputs: bool = False,
) -> Progress:
    config, x = span.config, residual.running

    def visit(event: str, layer: Index, index: Index, now: Progress) -> Progress:
        running, bank = now.residual.running, now.residual.bank
        if event == BLOCK:
            return now._replace(residual=Residual(jnp.zeros_like(x), _put(bank, index, running)))
        if event == KEEP:
            return now._replace(kept=_put(now.kept, index, running))
        branch, own_info = row_major(_take(stack[event], index)), info
        keys: dict[str, str] = {}
        if info.is_cached:
            # Pass the whole KV cache, and the whole stack of experts: slicing would copy a layer.
            own_info, keys = _cache_of(config, event, index, info)
            for name in stack[event].body.read_from_stack(config):
                setattr(branch.body, name, getattr(stack[event].body, name))
        own_cache = {name: now.cache[key] for name, key in keys.items()}
        visible = visible_sources(config, event, layer)
        new = _run_branch(config, branch, now.residual, visible, own_info, own_cache)

        def recorded(stacks: dict[str, Any], value: Any) -> dict[str, Any]:
            return stacks | {event: _put(stacks[event], index, value)}

        if info.statistics:
            now = now._replace(statistics=recorded(now.statistics, new.statistics))
        if keep_inputs:
            now = now._replace(inputs=recorded(now.inputs, _offloaded(config, row_major(running))))
        return now._replace(
            residual=Residual(new.y, bank),
            cache=now.cache | {key: new.cache[name] for name, key in keys.items()},
            losses=now.losses | {name: now.losses[name] + y for name, y in new.losses.items()},
        )

    counts = {kind: len(layers) for kind, layers in config.layers_of.items() if kind in span.events}
    loss_names = () if info.is_cached else (x for kind in counts for x in KINDS[kind].losses)
    start = Progress(
        residual=residual,
        cache=cache or {},
        statistics=empty_statistics(config) if info.statistics else {},
        losses={name: jnp.zeros(()) for name in loss_names},
        kept=_zeros(len(span.kept), x) if span.kept else None,
        inputs={k: _offloaded(config, _zeros(n, x)) for k, n in counts.items() if keep_inputs},
    )
    return _for_each_event(span, visit, start)


def _cache_of(
    config: ModelConfig, kind: str, index: Index, info: BatchInfo
) -> tuple[BatchInfo, dict[str, str]]:
    """Tells a sublayer its place in the cache. Also returns the cache's key for each of its own."""
    keys = {name: f"{kind}.{name}" for name in KINDS[kind].states(config)}
    first = first_pool_layers(config)[0].get(kind)
    if first is None:
        return dataclasses.replace(info, layer=index), keys
    return dataclasses.replace(info, layer=index, pool_layer=first + index), keys | {POOL: POOL}


@jax.jit(static_argnums=0)
def _run_branch(
    config: ModelConfig,
    branch: Branch,
    residual: Residual,
    visible: Array | None,
    info: BatchInfo,
    cache: Arrays,
) -> SublayerOutput:
    """Its `y` is the new running sum, and its statistics and losses are of the whole batch."""

    def on_one_device(
        branch: Branch, residual: Residual, visible: Array | None, info: BatchInfo, cache: Arrays
    ) -> tuple[tuple[Array, Arrays], tuple[Arrays, Arrays]]:
        body = adapted_body(branch, config)
        # By keyword, since nnx.tabulate cannot show a dataclass among positional arguments.
        with part("residuals"):
            x = branch.read(residual=residual, visible=visible)
        out = body(x, info=info, cache=cache)
        check_output(type(body), config, out, x, info, cache)
        running = residual.running + out.y.astype(x.dtype)
        return (running, out.cache if cache else {}), _over_the_batch(type(body), config, out, info)

    branch, like = cast(branch, residual.running.dtype), (residual.running, cache)
    (running, cache), totals = per_shard(
        on_one_device, branch, residual, visible, info, cache, like=like
    )
    return SublayerOutput(running, cache, *totals)


def _over_the_batch(
    kind: type[Sublayer], config: ModelConfig, out: SublayerOutput, info: BatchInfo
) -> tuple[Arrays, Arrays]:
    """Combines the devices' statistics, and averages each loss over all their real tokens."""
    combine = {"sum": sum_over_shards, "max": max_over_shards}
    statistics = {
        name: combine[x.combine](jax.lax.stop_gradient(out.statistics[name]).astype(x.dtype))
        for name, x in kind.statistics(config).items()
        if info.statistics
    }
    real, losses = info.real(out.y), {}
    for name in () if info.is_cached else kind.losses:
        total = jnp.where(real, out.losses[name], 0).sum(dtype=jnp.float32)
        losses[name] = sum_over_shards(total) / jnp.maximum(sum_over_shards(real.sum()), 1)
    return statistics, losses


def _for_each_event[T](
    span: Span, visit: Callable[[str, Index, Index, T], T], carry: T, reverse: bool = False
) -> T:
    """Calls `visit(event, layer, how many such events precede it, carry)` for each, in order."""
    config, events = span.config, span.events

    def unrolled(start: int, stop: int, body: Callable[[int, T], T], carry: T) -> T:
        return functools.reduce(lambda carry, i: body(i, carry), range(start, stop), carry)

    count = span.stop - span.start if config.is_scanned else 1
    loop: Callable[..., T] = jax.lax.fori_loop if config.is_scanned else unrolled

    def run_layer(step: Index, carry: T) -> T:
        layer = span.start + span.stop - 1 - step if reverse else step
        for event, layers in reversed(events.items()) if reverse else events.items():
            counts = np.searchsorted(layers, range(len(config.layers) + 1)).astype(np.int32)
            before = jnp.asarray(counts) if config.is_scanned else counts
            trips = int(counts[span.stop] - counts[span.start]) if config.is_scanned else 1
            # A loop of one trip or none. Unlike a conditional, it updates the stacks in place.
            with part(event.lower()), repeated(event.lower(), trips, of=count):
                body = functools.partial(visit, event, layer)
                carry = loop(before[layer], before[layer + 1], body, carry)
        return carry

    with repeated("layers", count):
        return loop(span.start, span.stop, run_layer, carry)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _checkpointed(span: Span, stack: Stack, residual: Residual, info: BatchInfo) -> Progress:
    return scan_layers(span, stack, residual, info)


type Saved = tuple[Stack, BatchInfo, Arrays, Array | None]


def _forward_pass(span: Span, *arguments: Any) -> tuple[Progress, Saved]:
    stack, residual, info = custom_vjp_primal_tree_values(arguments)
    end = scan_layers(span, stack, residual, info, keep_inputs=True)
    return end._replace(inputs={}), (stack, info, end.inputs, end.residual.bank)


def _backward_pass(span: Span, saved: Saved, d_end: Progress) -> tuple[Stack, Residual, None]:
    config, (stack, info, inputs, bank) = span.config, saved
    require(
        all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(d_end.statistics)),
        "The loss depends on output.statistics, which have no gradient; have the sublayer return "
        "the quantity among its losses, or wrap it in jax.lax.stop_gradient.",
    )
    info = dataclasses.replace(info, statistics=False)
    d_losses = {name: d for name, d in d_end.losses.items() if not isinstance(d, SymbolicZero)}
    d_kept, d_running, d_bank = jax.tree.map(
        lambda d: zeros_like_aval(d.aval) if isinstance(d, SymbolicZero) else d,
        (d_end.kept, d_end.residual.running, d_end.residual.bank),
    )
    type Gradients = tuple[dict[str, Arrays], Array, Array | None]

    def visit(event: str, layer: Index, index: Index, gradients: Gradients) -> Gradients:
        d_weights, d_running, d_bank = gradients
        if event == BLOCK:
            return d_weights, _take(d_bank, index).astype(d_running.dtype), d_bank
        if event == KEEP:
            return d_weights, d_running + _take(d_kept, index), d_bank
        d_own_losses = {name: d for name, d in d_losses.items() if name in KINDS[event].losses}

        def run(trained: Arrays, residual: Residual) -> tuple[Array, Arrays]:
            visible = visible_sources(config, event, layer)
            new = _run_branch(config, with_leaves(branch, trained), residual, visible, info, {})
            return new.y, {name: new.losses[name] for name in d_own_losses}

        branch, running = _take((stack[event], inputs[event]), index)
        if config.remat == "offload":
            running = jax.device_put(running, jax.memory.Space.Device)
        branch, running = row_major((branch, running))
        with jax.named_scope(RECOMPUTED):
            arguments = (differentiated_leaves(branch, config), Residual(running, bank))
            _, pullback = jax.vjp(run, *arguments)
        d_branch, d_input = pullback((d_running, d_own_losses))
        d_weights = d_weights | {event: _put(d_weights[event], index, row_major(d_branch))}
        return d_weights, d_input.running, jax.tree.map(jnp.add, d_bank, d_input.bank)

    trained = {kind: differentiated_leaves(stack[kind], config) for kind in inputs}
    # Every later sublayer adds to a block's gradient: too many terms for bfloat16.
    d_bank = None if bank is None else d_bank.astype(jnp.float32)
    start = (jax.tree.map(jnp.zeros_like, trained), d_running, d_bank)
    d_weights, d_running, d_bank = _for_each_event(span, visit, start, reverse=True)
    if bank is not None and d_bank is not None:
        # What came in was overwritten wherever a block began.
        first_layers = np.array(range(0, len(config.layers), config.residual_block or 1))
        is_written = (span.start <= first_layers) & (first_layers < span.stop)
        d_bank = jnp.where(is_written[:, None, None, None], 0, d_bank).astype(bank.dtype)
    # A frozen weight's gradient is None, which takes no memory.
    d_stack = with_leaves(stack, dict.fromkeys(named_leaves(stack)) | named_leaves(d_weights))
    return d_stack, Residual(d_running, d_bank), None


_checkpointed.defvjp(_forward_pass, _backward_pass, symbolic_zeros=True)


def _take(tree: Any, index: Index) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), tree)


def _put(tree: Any, index: Index, values: Any) -> Any:
    return jax.tree.map(
        lambda x, y: jax.lax.dynamic_update_index_in_dim(x, y, index, 0), tree, values
    )


def _zeros(count: int, like: Array) -> Array:
    return jnp.broadcast_to(jnp.zeros_like(like), (count, *like.shape))


def _offloaded(config: ModelConfig, x: Array) -> Array:
    """Moves x to where the sublayers' inputs wait for the backward pass."""
    return jax.device_put(x, jax.memory.Space.Host) if config.remat == "offload" else x
