"""The first half of a step: the model's pass over a flat batch, and the table that describes it.

A step's inputs travel as one table of integers, since each transfer has a fixed cost. A replica's
line has the columns below and then the pages, for each of its rows in turn, and then the tokens.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from k3jax.inference.sequences import Row, Sizes
from k3jax.inference.shapes import Shape
from k3jax.model.cache import empty_drafts
from k3jax.model.model import Model
from k3jax.model.splicing import ImageTokens
from k3jax.model.types import BatchInfo, Cache, CacheIndex
from k3jax.parallel.sharding import BATCH, per_replica_rows, shard
from pallas_kernels.arrays import ceil_div

# NEXT is the prompt's token after the row, if there is one, and else ON_DEVICE.
LENGTH, CACHED, SLOT, NEXT, FIRST_PAGE = range(5)
ON_DEVICE = -1  # In place of a value that only the step in flight knows.
# The columns of `latest`, which has a line for each slot and stays on the devices: where the slot's
# sequence has got to, its newest token, and then any drafts from multi-token prediction.
POSITION, TOKEN = range(2)


class Work(NamedTuple):
    """One replica's part of a step."""

    decoding: list[Row]
    prompts: list[Row]


class Part(NamedTuple):
    """A table's decoding rows, or its prompts. The first axes are split between the replicas."""

    tokens: Array  # [B, T]
    lengths: Array
    cache_index: CacheIndex
    following: Array  # The column NEXT.


def table_width(shape: Shape, sizes: Sizes) -> int:
    pages = ceil_div(sizes.context, sizes.page_size)
    return (shape.rows + shape.prompts) * (FIRST_PAGE + pages) + shape.tokens


def write_table(shape: Shape, sizes: Sizes, by_replica: list[Work]) -> np.ndarray:
    table = np.zeros((len(by_replica), table_width(shape, sizes)), np.int32)
    for line, (decoding, prompts) in zip(table, by_replica, strict=True):
        columns = line[: -shape.tokens].reshape(shape.rows + shape.prompts, -1)
        tokens = line[-shape.tokens :]
        places = [(i, i * shape.width, row) for i, row in enumerate(decoding)]
        first = shape.rows * shape.width
        places += [(shape.rows + i, first + i * shape.chunk, row) for i, row in enumerate(prompts)]
        for place, offset, row in places:
            sequence = row.sequence
            known = sequence.tokens[row.start : row.end - len(row.drafts)]
            columns[place, : FIRST_PAGE + len(sequence.pages)] = [
                row.count,
                row.start if known else ON_DEVICE,
                row.slot,
                ON_DEVICE if row.samples else sequence.tokens[row.end],
                *(page.blocks[0] for page in sequence.pages),
            ]
            tokens[offset : offset + row.count] = (known or [0]) + row.drafts
    return table


def read_table(shape: Shape, sizes: Sizes, table: Array, latest: Array) -> list[Part]:
    """For one replica. A row that follows one in flight finds its place and token in `latest`."""

    def part(tokens: Array, lengths: Array, cached: Array, rows: Array) -> Part:
        index = CacheIndex(cached, rows[:, SLOT], rows[:, FIRST_PAGE:])
        return Part(tokens, lengths, index, rows[:, NEXT])

    columns = table[0, : -shape.tokens].reshape(shape.rows + shape.prompts, -1)
    decoding, prompts = jnp.split(columns, [shape.rows])
    tokens, chunks = jnp.split(table[0, -shape.tokens :], [shape.rows * shape.width])
    follows, own = decoding[:, CACHED] == ON_DEVICE, latest[decoding[:, SLOT]]
    cached = jnp.where(follows, own[:, POSITION], decoding[:, CACHED])
    from_device = own[:, TOKEN : TOKEN + shape.width]
    first, rest = jnp.split(tokens.reshape(shape.rows, -1), [from_device.shape[1]], axis=1)
    tokens = jnp.concatenate([jnp.where(follows[:, None], from_device, first), rest], axis=1)
    lengths = jnp.minimum(decoding[:, LENGTH], sizes.draft_edge - cached % sizes.draft_edge)
    parts = [part(tokens, lengths, cached, decoding)]
    if shape.prompts:
        chunks = chunks.reshape(shape.prompts, -1)
        parts.append(part(chunks, prompts[:, LENGTH], prompts[:, CACHED], prompts))
    return parts


def flat_batch(parts: list[Part], has_drafts: bool = False) -> tuple[Array, BatchInfo]:
    """The tokens are [1, N] for each replica. Any drafts are in the first part."""

    def join(*tokens: Array) -> Array:
        return jnp.concatenate([x.ravel() for x in tokens])[None]

    infos = (
        BatchInfo.after_cache(index, lengths, tokens.shape[1], has_drafts and not number)
        for number, (tokens, lengths, index, _) in enumerate(parts)
    )
    return per_replica_rows(join, *(x.tokens for x in parts)), BatchInfo(parts=tuple(infos))


def at_last_token(x: Array, lengths: Array) -> Array:
    """[B, T, ...] -> [B, ...]."""
    return x[jnp.arange(len(x)), jnp.maximum(lengths - 1, 0)]


class Forwarded(NamedTuple):
    # [rows, width, V] for each replica. Its prompts' logits take the last rows, from the end: with
    # a row for every slot, those cannot be decoding.
    logits: Array
    drafts: Cache  # What the states need in order to take in the accepted drafts.
    hidden: Array | None  # [1, N, D], if scoring or multi-token prediction may need it.
    parts: list[Part] | None  # For multi-token prediction.


def forward(
    shape: Shape,
    sizes: Sizes,
    model: Model,
    cache: Cache,
    latest: Array,
    table: Array,
    images: ImageTokens | None,
) -> tuple[Forwarded, Cache]:
    def to_sample(hidden: Array, info: BatchInfo) -> Array:
        rows, *chunks = info.split(hidden)
        if not chunks:
            return rows
        lengths = info.parts[1].lengths
        last = at_last_token(chunks[0], lengths)[::-1, None]
        last = jnp.where(lengths[::-1, None, None] > 0, last, rows[-len(last) :])
        return rows.at[-len(last) :].set(last)

    parts = per_replica_rows(lambda *x: read_table(shape, sizes, *x), shard(table, BATCH), latest)
    drafts = empty_drafts(model.config, shape.rows, shape.width) if shape.width > 1 else {}
    tokens, info = flat_batch(parts, has_drafts=shape.width > 1)
    hidden, cache = model.extend(cache | drafts, tokens, info, images)
    logits = model.logits(per_replica_rows(to_sample, hidden, info))
    drafts, predicts = {key: cache.pop(key) for key in drafts}, sizes.speculate == "mtp"
    kept = hidden if predicts or shape.prompts else None
    return Forwarded(logits, drafts, kept, parts if predicts else None), cache
