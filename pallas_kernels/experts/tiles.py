"""Cuts groups of rows into tiles, so that each tile meets one matrix."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import ceil_div


class Tiles(NamedTuple):
    """In the order of their rows. The arrays have room for any sizes; a spare tile has no rows."""

    group: Array
    start: Array  # The first row.
    end: Array  # Of the group, which may come before the end of the tile.


def cut_into_tiles(sizes: Array, rows: int, height: int, unit: int = 1) -> Tiles:
    """Each group begins a new tile. The `sizes` [E] add up to `rows` or less.

    A tile's `height` is counted from the last multiple of `unit` at or before its start.
    """
    ends = jnp.cumsum(sizes)
    starts = ends - sizes
    tops = starts - starts % unit
    counts = jnp.where(sizes > 0, ceil_div(ends - tops, height), 0)
    most = min(rows, (rows + (unit - 1) * len(sizes)) // height + len(sizes))
    group = jnp.repeat(jnp.arange(len(sizes), dtype=jnp.int32), counts, total_repeat_length=most)
    number = jnp.arange(most, dtype=jnp.int32) - (jnp.cumsum(counts) - counts)[group]
    return Tiles(group, jnp.maximum(tops[group] + height * number, starts[group]), ends[group])


def usual_tiles(rows: int, groups: int, height: int) -> int:
    """How many tiles have rows, on average: each group leaves half of its last one empty."""
    return min(rows, ceil_div(rows, height) + groups // 2)
