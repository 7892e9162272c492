"""Runs the layers on a mesh: the fast equivalent of `plain_forward` in model.py."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.interpreters.ad import zeros_like_aval

from k3jax.errors import require
from k3jax.model.config import ModelConfig
from k3jax.model.passes import Backward, Forward, Gradients, Progress, Saved
from k3jax.model.schedule import Loop, Span, plan_loops, walk
from k3jax.model.stack import Stack
from k3jax.model.sublayer import KINDS, empty_statistics
from k3jax.model.trees import named_leaves, with_leaves
from k3jax.model.types import Arrays, BatchInfo, Cache, Residual
from k3jax.model.weights import cast, differentiated_leaves
from k3jax.parallel.sharding import BATCH, SEQUENCE, shard_map, shards, spec, spec_of
from pallas_kernels.arrays import ceil_div
from pallas_kernels.devices import target_platform


def first_residual(config: ModelConfig, x: Array) -> Residual:
    """What layer 0 takes, from the embeddings [B, T, D]."""
    size = config.residual_block
    return Residual(x, _zeros(ceil_div(len(config.layers), size), x) if size else None)


def run_layers(
    span: Span, stack: Stack, residual: Residual, info: BatchInfo, cache: Cache | None = None
) -> Progress:
    """Gradients pass through the residual, the kept outputs and the sublayers' losses."""
    info = dataclasses.replace(info, kernels=span.config.kernels, indexer=span.config.indexer)
    if info.is_cached or span.config.remat == "none":
        return forward_pass(span, stack, residual, info, cache or {})
    return _checkpointed(span, stack, residual, info)


def _plan(span: Span, stack: Stack, info: BatchInfo) -> tuple[list[Loop], dict[str, Any], bool]:
    """The loops, how each layer's weights are stored, and whether to fetch them ahead.

    A GPU waits for its host at each trip of a loop of unknown length. A TPU does not, and gains
    only in training. Several CPU devices stand in for a pod, so they train as one does.
    """
    config, platform = span.config, target_platform()
    is_split = shards(("fsdp", "expert", *SEQUENCE)) > 1
    by_period = platform == "gpu" or (not info.is_cached and (platform == "tpu" or is_split))
    specs = {
        kind: {name: P(*spec_of(x)[1:]) for name, x in named_leaves(stack[kind]).items()}
        for kind in config.layers_of
    }
    has_transfers = shards(BATCH + SEQUENCE) > 1 or config.offloads
    return plan_loops(span, by_period), specs, has_transfers and not info.is_cached


def forward_pass(
    span: Span,
    stack: Stack,
    residual: Residual,
    info: BatchInfo,
    cache: Cache,
    saves: bool = False,
    probes: bool = False,
) -> Progress:
    config, (loops, specs, prefetches) = span.config, _plan(span, stack, info)
    kinds = [kind for kind in config.layers_of if kind in span.events]
    whole = {kind: stack[kind].body.read_from_stack(config) for kind in kinds if info.is_cached}

    def on_one_device(stack: Stack, residual: Residual, info: BatchInfo, cache: Cache) -> Progress:
        forward, bank = Forward(config, stack, info, specs, prefetches, whole), residual.bank
        losses = () if info.is_cached else (x for k in kinds for x in KINDS[k].loss_names(config))
        start = Progress(
            running=residual.running,
            bank=bank,
            cache=cache,
            statistics=empty_statistics(config) if info.statistics else {},
            losses={name: jnp.zeros(()) for name in losses},
            kept=_zeros(len(span.kept), residual.running) if span.kept else None,
            saved={},
            attention_sums={
                kind: jnp.zeros((len(config.layers_of[kind]), len(bank) + 1))
                for kind in kinds
                if probes and bank is not None
            },
        )
        if saves:
            start = start._replace(
                saved={kind: forward.room_to_save(kind, start) for kind in kinds}
            )
        return walk(span, loops, forward, start)

    rows: Any = spec_of(residual.running)
    # Each device keeps what it saves to itself. Declared as one long stack, that moves nowhere.
    stacked, own = P(None, *rows), spec(BATCH + SEQUENCE)
    layout = (rows, stacked, jax.tree.map(spec_of, cache), P(), P(), stacked, own, P())
    return shard_map(on_one_device, Progress._make(layout))(stack, residual, info, cache)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _checkpointed(span: Span, stack: Stack, residual: Residual, info: BatchInfo) -> Progress:
    return forward_pass(span, stack, residual, info, {})


type Held = tuple[Stack, BatchInfo, dict[str, Saved], Array | None]


def _saving_pass(span: Span, *arguments: Any) -> tuple[Progress, Held]:
    stack, residual, info = custom_vjp_primal_tree_values(arguments)
    end = forward_pass(span, stack, residual, info, {}, saves=True)
    return end._replace(saved={}), (stack, info, end.saved, end.bank)


def _backward_pass(span: Span, held: Held, d_end: Progress) -> tuple[Stack, Residual, None]:
    config, (stack, info, saved, _) = span.config, held
    require(
        all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(d_end.statistics)),
        "The loss depends on output.statistics, which have no gradient; have the sublayer return "
        "the quantity among its losses, or wrap it in jax.lax.stop_gradient.",
    )
    loops, specs, prefetches = _plan(span, stack, info)
    # Every device has the whole loss, and the sum that made it will add up their gradients.
    d_losses = {
        name: d / shards(BATCH + SEQUENCE)
        for name, d in d_end.losses.items()
        if not isinstance(d, SymbolicZero)
    }
    d_kept, d_residual = jax.tree.map(
        lambda d: zeros_like_aval(d.aval) if isinstance(d, SymbolicZero) else d,
        (d_end.kept, Residual(d_end.running, d_end.bank)),
    )

    def trained(stack: Stack) -> dict[str, Arrays]:
        return {kind: differentiated_leaves(stack[kind], config) for kind in saved}

    def on_one_device(
        held: Held, d_kept: Any, d_losses: Arrays, d: Residual
    ) -> tuple[Any, Residual]:
        stack, info, saved, bank = held
        backward = Backward(config, stack, info, specs, prefetches, saved, bank, d_kept, d_losses)
        d_bank = None if d.bank is None else d.bank.astype(jnp.float32)
        start = Gradients(
            d.running, d_bank, jax.tree.map(jnp.zeros_like, trained(cast(stack, config.dtype)))
        )
        d_running, d_bank, d_weights, *_ = walk(span, loops, backward, start, reverse=True)
        if bank is not None and d_bank is not None:
            # What came in was overwritten wherever a block began.
            first_layers = np.array(range(0, len(config.layers), config.residual_block or 1))
            is_written = (span.start <= first_layers) & (first_layers < span.stop)
            d_bank = jnp.where(is_written[:, None, None, None], 0, d_bank).astype(bank.dtype)
        return d_weights, Residual(d_running, d_bank)

    layout = jax.tree.map(spec_of, (trained(stack), d_residual))
    d_weights, d_residual = shard_map(on_one_device, layout)(held, d_kept, d_losses, d_residual)
    d_weights = jax.tree.map(lambda d, x: d.astype(x.dtype), d_weights, trained(stack))
    # A frozen weight's gradient is None, which takes no memory.
    d_stack = with_leaves(stack, dict.fromkeys(named_leaves(stack)) | named_leaves(d_weights))
    return d_stack, d_residual, None


_checkpointed.defvjp(_saving_pass, _backward_pass, symbolic_zeros=True)


def _zeros(count: int, like: Array) -> Array:
    return jnp.broadcast_to(jnp.zeros_like(like), (count, *like.shape))
