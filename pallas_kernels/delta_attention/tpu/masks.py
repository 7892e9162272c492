"""Packed documents and padding, as masks inside a chunk. No token is moved."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.delta_attention.tpu.registers import CHUNK, indices


class Masks(NamedTuple):
    """A chunk's document structure, each [C, C]. None stands for all true."""

    causal: Array  # s <= t, in one document.
    onward: Array  # s >= t, in one document.
    real: Array | None = None  # Row t is not padding.
    continues: Array | None = None  # Row t's document began before its tile.
    reads: Array | None = None  # Row t's document owns the incoming state.
    writes: Array | None = None  # Row t's document owns the outgoing state.


def read_tags(tags: Array | None, tile: int) -> Masks:
    """Takes one chunk [1, C] of `make_tags`."""
    t, s = indices()
    if tags is None:
        return Masks(s <= t, s >= t)
    by_row = jnp.broadcast_to(tags, (CHUNK, CHUNK)).T
    document = by_row >> 1
    same = document == tags >> 1
    before = [jnp.zeros_like(tags), *(document[i - 1 : i] for i in range(tile, CHUNK, tile))]
    before_tile = jnp.concatenate([jnp.broadcast_to(row, (tile, CHUNK)) for row in before])
    return Masks(
        causal=same & (s <= t),
        onward=same & (s >= t),
        real=by_row & 1 == 1,
        continues=document == before_tile,
        reads=document == 0,
        writes=document == document[-1:],
    )
