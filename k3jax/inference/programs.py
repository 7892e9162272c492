"""Everything that the engine runs on its devices, compiled from shapes alone."""

import concurrent.futures
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.inference import forward, moves, picking, predicting
from k3jax.inference.images import token_layouts
from k3jax.inference.sampling import Needs
from k3jax.inference.sequences import Sizes
from k3jax.inference.shapes import Shape, step_shapes
from k3jax.inference.unstacking import restacked, unstacked
from k3jax.model.cache import POOL, empty_cache
from k3jax.model.model import Model
from k3jax.model.trees import abstract_array, on_devices
from k3jax.parallel.sharding import BATCH, per_replica_rows, shard, shards
from pallas_kernels.arrays import ceil_div, largest_divisor
from pallas_kernels.devices import target_platform

SCORED_AT_ONCE = 128  # Positions. A whole chunk's logits would be the step's largest array.

# ("forward", shape), (a name in `PICKS_ON_GPUS`, its rows and width), ("score", shape),
# ("predict", shape), "bias", or the kind of a `Move`.
type ProgramKey = tuple[str, Shape] | str


# By the name in a program's key. Other devices have only the first, and it decides for itself.
PICKS_ON_GPUS = {
    "pick": Needs(top_p=True, top_k=True),
    "pick with top_p": Needs(top_p=True, top_k=False),
    "plain pick": Needs(top_p=False, top_k=False),
}


def pick_key(shape: Shape, needs: Needs | None = None) -> ProgramKey:
    name = next((name for name, own in PICKS_ON_GPUS.items() if own == needs), "pick")
    return name, Shape(shape.rows, shape.width)


def score_prompts(model: Model, hidden: Array, targets: Array) -> Array:
    """`picking.scores` of the `targets` [replicas, prompts, chunk], in a flat batch."""

    def piece(rows: tuple[Array, Array]) -> Array:
        return shard(per_replica_rows(picking.scores, model.logits(rows[0]), shard(rows[1], BATCH)))

    replicas, count = len(targets), targets[0].size
    size = largest_divisor(count, SCORED_AT_ONCE)
    cut = [
        x.reshape(replicas, -1, size, *x.shape[2:]).swapaxes(0, 1)
        for x in (hidden[:, -count:], targets.reshape(replicas, count))
    ]
    return jax.lax.map(piece, tuple(cut)).swapaxes(0, 1).reshape(*targets.shape, -1)


def _trace(function: Callable[..., Any], *arguments: Any, donate: Any = None) -> jax.stages.Traced:
    return jax.jit(function, donate_argnums=donate).trace(*arguments)


def _integers(*shape: int) -> jax.ShapeDtypeStruct:
    return abstract_array(shape, jnp.int32)


def largest_shapes(sizes: Sizes) -> list[Shape]:
    """Those that may need the most working space: for decoding, for drafts, and for prompts."""
    shapes = step_shapes(sizes)
    decoding = {x.width > 1: x for x in shapes if not x.prompts}
    return [*decoding.values(), max(shapes, key=lambda x: x.chunk)]


def trace_programs(
    model: Model, sizes: Sizes, shapes: list[Shape] | None = None
) -> dict[ProgramKey, jax.stages.Traced]:
    """`model` may be abstract. The programs take its leaves, which saves walking it each step.

    With `shapes`, there are only the programs of such steps.
    """
    config, replicas = model.config, shards(BATCH)
    assert config.vocab_size
    leaves, structure = jax.tree.flatten(model)
    by_layer = on_devices(jax.eval_shape(unstacked, model))

    def on_leaves(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapped(leaves: list[Any], *arguments: Any) -> Any:
            return function(*first, restacked(structure, leaves), *arguments)

        del wrapped.__wrapped__  # Or JAX would name the arguments by the signature of `function`.
        return wrapped

    cache, records = on_devices(
        jax.eval_shape(
            lambda: (
                empty_cache(config, sizes.slots, sizes.blocks, sizes.page_size),
                picking.empty_records(config, sizes),
            )
        )
    )
    programs: dict[ProgramKey, jax.stages.Traced] = {}
    for shape in shapes or step_shapes(sizes)[::-1]:  # The slowest to compile come first.
        weights = leaves if shape.prompts else by_layer
        step = on_leaves(forward.forward, shape, sizes)
        table = _integers(replicas, forward.table_width(shape, sizes))
        inputs: tuple[Any, ...] = (
            weights,
            cache,
            records.latest,
            table,
            token_layouts(config, shape),
        )
        traced = programs["forward", shape] = _trace(step, *inputs, donate=1)
        out: forward.Forwarded = on_devices(traced.out_info[0])
        rows, words = replicas * shape.rows, ceil_div(config.vocab_size, 32)
        table = _integers(rows, picking.FIRST_DRAFT + shape.width - 1)
        if pick_key(shape) not in programs:
            states = {key: x for key, x in cache.items() if key != POOL and out.drafts}
            banned = abstract_array((rows, shape.width, words), jnp.int32, BATCH)
            inputs = (records, states, out.logits, out.drafts, banned)
            for needs in PICKS_ON_GPUS.values() if target_platform() == "gpu" else [None]:
                pick = functools.partial(picking.pick, config, needs)
                programs[pick_key(shape, needs)] = _trace(pick, *inputs, table, donate=(0, 1))
        if shape.prompts:
            targets = _integers(replicas, shape.prompts, shape.chunk)
            programs["score", shape] = _trace(on_leaves(score_prompts), leaves, out.hidden, targets)
        if out.parts:
            inputs = (cache[POOL], records.latest, out.hidden, out.parts, table, _integers())
            predict = on_leaves(predicting.predict, sizes)
            programs["predict", shape] = _trace(predict, leaves, *inputs, donate=(1, 2))
    if shapes:
        return programs
    ids = (_integers(config.vocab_size), abstract_array((config.vocab_size,), jnp.float32))
    programs["bias"] = _trace(picking.set_bias, records, _integers(2), *ids, donate=0)
    if sizes.prefix_cache:
        # A move's order is the replica, then its source, then its target.
        block_order, snapshot_order = _integers(3), _integers(2 + sizes.snapshot_blocks)
        block = on_devices(jax.eval_shape(moves.read_block, cache, block_order))
        programs |= {
            "copy": _trace(moves.copy, cache, block_order, donate=0),
            "save": _trace(moves.save, cache, snapshot_order, donate=0),
            "restore": _trace(moves.restore, cache, snapshot_order, donate=0),
            "spill": _trace(moves.read_block, cache, block_order),
            "fetch": _trace(moves.write_block, cache, block_order, block, donate=0),
        }
    return programs


def compile_programs(
    model: Model, sizes: Sizes, shapes: list[Shape] | None = None
) -> dict[ProgramKey, jax.stages.Compiled]:
    traced = trace_programs(model, sizes, shapes)
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        compiling = {key: threads.submit(x.lower().compile) for key, x in traced.items()}
        return {key: x.result() for key, x in compiling.items()}
