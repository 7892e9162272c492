"""Splits the decay between two tokens into a factor for each, so that scores are plain matmuls.

Each tile of rows has an anchor at its start. A row's factor is its decay since the anchor, and a
column's is the inverse. The lower bound limits both: a tile of 16 spans 2^116, which leaves room
for gradients of any size, and a tile of 32 spans 2^231, which only the forward pass can afford.
Anchors are whole powers of two apart, so moving a rounded operand between them is exact.

Centred on 1, the factors of a tile of 32 would flush the small entries of a unit vector to zero.
So they sit as high as float32 allows, and every product of a row and a column is LIFT times too
large. The state, the solver and the written values are held LIFT times too small, which undoes it.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import split_for_matmul
from pallas_kernels.delta_attention.inputs import LOG2_E, LOWEST_BOUND, TILE
from pallas_kernels.delta_attention.tpu.masks import Masks
from pallas_kernels.delta_attention.tpu.registers import (
    CHUNK,
    HEAD_SIZE,
    indices,
    keep,
    operand,
    stack_rows,
    sum_rows,
)

WIDE_TILE = 32
LIFT_BITS = 21
LIFT = 2.0**LIFT_BITS


def running_decay(
    sigmoid: Array, lower_bound: float, masks: Masks, tile: int, dtype: jnp.dtype
) -> Array:
    """Sums the log2-decay within each tile and document: [G, C, K]."""
    t, s = indices()
    decay = keep(masks.real, sigmoid * (lower_bound * LOG2_E))
    terms = masks.causal & (t // tile == s // tile)
    return sum_rows([(terms, part) for part in split_for_matmul(decay, dtype)], dtype)


def _power_of_two(exponent: Array) -> Array:
    """Exact, which the hardware's exp2 does not promise. Gives 0 below float32's range."""
    # Adding 2^23 leaves a whole number in a float's lowest bits.
    biased = jax.lax.bitcast_convert_type(jnp.maximum(exponent, -127) + (127 + 2**23), jnp.int32)
    return jax.lax.bitcast_convert_type(biased << 23, jnp.float32)


def _scale(x: Array, power_of_two: Array) -> Array:
    """[G, rows, K] x [G, 1, K], in x's dtype."""
    factor = jnp.broadcast_to(power_of_two, (len(x), TILE, HEAD_SIZE)).astype(x.dtype)
    return x * stack_rows([factor] * (x.shape[1] // TILE))


@dataclasses.dataclass
class Tiles:
    """A chunk's queries and keys with their decay factors."""

    rows: list[slice]
    shift: int  # A column's factor is 2^-shift at its anchor.
    row_factor: Array  # [G, C, K] float32
    column_factor: Array
    queries: Array  # [G, C, K], times the row factor
    keys: Array
    columns: Array  # Keys times the column factor.
    gaps: list[Array]  # Per tile, [G, 1, K]: log2 of the decay from its anchor to the next.
    steps: list[Array]  # 2^gap
    reach: list[Array]  # Per tile and for the end: the decay from the chunk's start to its anchor.
    remainder: Array  # [G, 1, K]: the decay from the last anchor to the chunk's end.

    def seen(self) -> list[Array]:
        """From each anchor, the columns up to its tile's end. The last anchor has no tile."""
        seen = [self.columns[:, self.rows[0]]]
        for rows, gap, step in zip(self.rows, self.gaps, self.steps, strict=True):
            own = self.columns[:, rows]
            if own.shape[1] == TILE:
                parts = [_scale(seen[-1], step)]
            else:  # A wide tile's gap may be below float32's range, so it is crossed in two steps.
                parts = [_scale(seen[-1][:, : rows.start], step)] if rows.start else []
                parts.append(_scale(own, _power_of_two(gap + 126)) * 2.0**-126)
            if rows.stop < CHUNK:
                parts.append(self.columns[:, rows.stop : 2 * rows.stop - rows.start])
            seen.append(stack_rows(parts))
        return seen

    def from_start(self) -> list[Array]:
        """Per tile, what turns a row's factor into LIFT times its decay since the chunk's start."""
        return [reach * 2.0**-self.shift for reach in self.reach[:-1]]

    def readers(self) -> Array:
        """Queries above keys, as they meet the incoming state: [G, 2 C, K]."""
        factors = list(zip(self.rows, self.from_start(), strict=True))
        return stack_rows(
            [_scale(x[:, rows], f) for x in (self.queries, self.keys) for rows, f in factors]
        )


def make_tiles(
    q: Array, k: Array, decay: Array, masks: Masks, tile: int, dtype: jnp.dtype
) -> Tiles:
    """Takes float32 q and k [G, C, K] of length at most 1, and their `running_decay`."""
    tiles = [slice(start, start + tile) for start in range(0, CHUNK, tile)]
    shift = math.ceil((tile * -LOWEST_BOUND * LOG2_E - LIFT_BITS) / 2)
    exponents, gaps, steps = [], [], []
    remainder = jnp.zeros((len(q), 1, HEAD_SIZE), jnp.float32)
    reach = [remainder + 1]
    for rows in tiles:
        last = slice(rows.stop - 1, rows.stop)
        offset = remainder + (shift + LIFT_BITS)
        if masks.continues is not None:
            offset = jnp.where(masks.continues[rows], offset, shift + LIFT_BITS)
        exponents.append(decay[:, rows] + offset)
        total = decay[:, last] + keep(masks.continues, remainder, last)
        gaps.append(jnp.floor(total + 0.5))
        remainder = total - gaps[-1]
        steps.append(_power_of_two(gaps[-1]))
        reach.append(reach[-1] * steps[-1])
    exponent = stack_rows(exponents)
    row_factor, column_factor = jnp.exp2(exponent), jnp.exp2(LIFT_BITS - exponent)
    products = (q * row_factor, k * row_factor, k * column_factor)
    queries, keys, columns = (operand(x, dtype) for x in products)
    return Tiles(
        tiles, shift, row_factor, column_factor, queries, keys, columns, gaps, steps, reach,
        jnp.exp2(remainder),
    )  # fmt: skip
