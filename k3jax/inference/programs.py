"""Everything that the engine runs on its devices, compiled from shapes alone."""

import concurrent.futures
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.inference import moves, sampling
from k3jax.inference.pacing import prefill_sizes
from k3jax.inference.requests import MOST_TOP_LOGPROBS
from k3jax.inference.scheduler import Sizes
from k3jax.model.cache import empty_cache
from k3jax.model.model import Model
from k3jax.model.trees import abstract_array, on_devices
from k3jax.model.types import Cache, CacheIndex
from k3jax.parallel.sharding import BATCH, per_shard, shard, shards
from pallas_kernels.arrays import ceil_div, largest_divisor

SCORED_AT_ONCE = 128  # Positions. A whole chunk's logits would be the step's largest array.
# A step's small inputs travel as two tables of integers, since each transfer has a fixed cost.
# These are the columns of the forward pass's table, and then of sampling's.
LENGTH, CACHED, SLOT, FIRST_TOKEN = range(4)  # The tokens follow, and then the pages.
SEED, TEMPERATURE, TOP_P, TOP_K, DRAW, WANTS_TOP, PICK_COLUMNS = range(7)

# ("forward", rows, length), ("pick", rows), ("score", length), or the kind of a `Move`.
type ProgramKey = tuple[str, int, int] | tuple[str, int] | str


class Scores(NamedTuple):
    """Of the model's own distribution, whatever was done to sample from it."""

    logprob: Array  # [...]
    top_ids: Array  # [..., MOST_TOP_LOGPROBS], if any row wants them.
    top_logprobs: Array


class SampledTokens(NamedTuple):
    token: Array  # [B], or -1 where the logits are not finite.
    likeliest: Array  # [B], before any bias or grammar.
    scores: Scores


def decode_sizes(sizes: Sizes) -> list[int]:
    """The batch sizes that a replica's decode is padded to. Each costs a compile."""
    return sorted({1, sizes.slots, *(n for k in (4, 16, 64) if (n := sizes.slots // k) >= 4)})


def _scores(logits: Array, ids: Array, wants_top: Array | bool = True) -> Scores:
    logprobs = jax.nn.log_softmax(logits)
    count = min(MOST_TOP_LOGPROBS, logits.shape[-1])
    nothing = (logprobs[..., :count], jnp.zeros((*ids.shape, count), jnp.int32))
    top, top_ids = jax.lax.cond(
        wants_top, lambda: tuple(jax.lax.top_k(logprobs, count)), lambda: nothing
    )
    return Scores(jnp.take_along_axis(logprobs, ids[..., None], -1)[..., 0], top_ids, top)


def _for_all(function: Callable[..., Any], like: Any, *rows: Array) -> Any:
    """Runs on each replica's rows, and gives every process the results, structured as `like` is."""
    rows = tuple(shard(x, BATCH) for x in rows)
    like = jax.tree.map(lambda _: rows[-1][:, 0], like)
    results, _ = per_shard(lambda _, *rows: (function(*rows), None), None, *rows, like=like)
    return jax.tree.map(shard, results)


def pick(logits: Array, bias: Array, banned: Array, table: Array) -> SampledTokens:
    """`banned` [B, V / 32] has a bit for each id."""

    def local(logits: Array, bias: Array, banned: Array, table: Array) -> SampledTokens:
        floats = jax.lax.bitcast_convert_type(table, jnp.float32)
        seed = jax.lax.bitcast_convert_type(table[:, SEED], jnp.uint32)
        settings = sampling.Settings(
            seed, floats[:, TEMPERATURE], floats[:, TOP_P], table[:, TOP_K]
        )
        bits = (banned[..., None] >> jnp.arange(32) & 1).reshape(len(banned), -1)
        steered = jnp.where(bits[:, : logits.shape[1]] == 1, -jnp.inf, logits + bias)
        token = sampling.sample(steered, settings, table[:, DRAW])
        scores = _scores(logits, token, table[:, WANTS_TOP].any())
        return SampledTokens(
            jnp.where(jnp.isfinite(logits).all(-1), token, -1), logits.argmax(-1), scores
        )

    return _for_all(
        local, SampledTokens(table, table, Scores(*[table] * 3)), logits, bias, banned, table
    )


def trace_programs(
    model: Model, sizes: Sizes, only_largest: bool = False
) -> dict[ProgramKey, jax.stages.Traced]:
    """`model` may be abstract. The programs take its leaves, which saves walking it each step.

    With `only_largest`, there is one of each kind that needs working space.
    """
    config, replicas = model.config, shards(BATCH)
    lengths, batches = prefill_sizes(sizes), decode_sizes(sizes)
    if only_largest:
        lengths, batches = lengths[-1:], batches[-1:]
    assert config.vocab_size
    leaves, structure = jax.tree.flatten(model)

    def integers(*shape: int) -> jax.ShapeDtypeStruct:
        return abstract_array(shape, jnp.int32)

    def trace(
        function: Callable[..., object], *arguments: object, donate: int | None = None
    ) -> jax.stages.Traced:
        return jax.jit(function, donate_argnums=donate).trace(*arguments)

    pages = ceil_div(sizes.context, sizes.page_size)

    def forward(leaves: list[Array], cache: Cache, table: Array) -> tuple[Array, Array, Cache]:
        index = CacheIndex(table[:, CACHED], table[:, SLOT], table[:, -pages:])
        tokens = table[:, FIRST_TOKEN:-pages]
        return jax.tree.unflatten(structure, leaves).extend(cache, index, tokens, table[:, LENGTH])

    def score(leaves: list[Array], hidden: Array, targets: Array) -> Scores:
        def piece(rows: tuple[Array, Array]) -> Scores:
            logits = jax.tree.unflatten(structure, leaves).logits(rows[0])
            return _for_all(_scores, Scores(*[targets] * 3), logits, rows[1])

        size = largest_divisor(targets.shape[1], SCORED_AT_ONCE)
        cut = [
            x.reshape(replicas, -1, size, *x.shape[2:]).swapaxes(0, 1) for x in (hidden, targets)
        ]
        scores = jax.lax.map(piece, tuple(cut))
        return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(replicas, -1, *x.shape[3:]), scores)

    cache = on_devices(
        jax.eval_shape(lambda: empty_cache(config, sizes.slots, sizes.blocks, sizes.page_size))
    )
    programs: dict[ProgramKey, jax.stages.Traced] = {}
    shapes = [(1, n) for n in lengths[::-1]] + [(n, 1) for n in batches]
    for rows, length in shapes:
        table = integers(replicas * rows, FIRST_TOKEN + length + pages)
        programs["forward", rows, length] = trace(forward, leaves, cache, table, donate=1)
    for rows in batches:
        logits = abstract_array((replicas * rows, config.vocab_size), jnp.float32, BATCH)
        banned = abstract_array(
            (replicas * rows, ceil_div(config.vocab_size, 32)), jnp.int32, BATCH
        )
        table = integers(replicas * rows, PICK_COLUMNS)
        programs["pick", rows] = trace(pick, logits, logits, banned, table)
    for length in lengths:
        hidden = abstract_array((replicas, length, config.width), config.dtype, BATCH)
        programs["score", length] = trace(score, leaves, hidden, integers(replicas, length))
    if sizes.prefix_cache and not only_largest:
        # A move's order is the replica, then its source, then its target.
        block_order, snapshot_order = integers(3), integers(2 + sizes.snapshot_blocks)
        block = on_devices(jax.eval_shape(moves.read_block, cache, block_order))
        programs |= {
            "copy": trace(moves.copy, cache, block_order, donate=0),
            "save": trace(moves.save, cache, snapshot_order, donate=0),
            "restore": trace(moves.restore, cache, snapshot_order, donate=0),
            "spill": trace(moves.read_block, cache, block_order),
            "fetch": trace(moves.write_block, cache, block_order, block, donate=0),
        }
    return programs


def lower_programs(
    model: Model, sizes: Sizes, only_largest: bool = False
) -> dict[ProgramKey, jax.stages.Lowered]:
    return {key: x.lower() for key, x in trace_programs(model, sizes, only_largest).items()}


def compile_programs(
    model: Model, sizes: Sizes, only_largest: bool = False
) -> dict[ProgramKey, jax.stages.Compiled]:
    lowered = lower_programs(model, sizes, only_largest)
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        compiled = threads.map(jax.stages.Lowered.compile, lowered.values())
        return dict(zip(lowered, compiled, strict=True))
