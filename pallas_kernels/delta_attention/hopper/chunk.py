"""What KDA's Hopper kernels share: their operands, and a chunk's masks and decays.

A pair of tokens belongs to one level: inside a tile of 16, across the middle of 32, or across the
middle of 64. Every mask is a range of columns for each row.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import hopper
from pallas_kernels.delta_attention.inputs import LOG2_E, TILE, Prepared
from pallas_kernels.hopper import Ref, block, load_vector, place, product, spread

CHUNK, SIZE = 64, 128
CHUNK_BITS = CHUNK.bit_length() - 1
SQUARE = (CHUNK, CHUNK)
HALVES = (block(0), block(1))  # Of a head's channels. A whole head would not fit the registers.


class Tokens(NamedTuple):
    """The inputs that have gradients, or those gradients."""

    q: Any  # [B, T, H * 128], like k, v and gate
    k: Any
    v: Any
    gate: Any
    beta: Any  # [B, H, T], and 0 for padding
    rate: Any  # [H]: exp(a_log)
    bias: Any  # [H * 128]


class Documents(NamedTuple):
    # [B, T]: a token's place in its chunk. The bits above have 1 more than the place where its
    # document begins, or 0 if that owns the incoming state.
    places: Any
    has_padding: Any  # [B, T / C]


class Trace(NamedTuple):
    """What the forward kernel leaves for the backward pass."""

    prepared: Prepared
    states: Any  # [B, H, T / C, V, K]: each chunk's incoming state, in bfloat16.
    written: Any  # [B, H, T / C, V, C]: U
    scales: Any  # Two of [B, H, T], which normalise q and k.


@dataclasses.dataclass(frozen=True)
class Pieces:
    """A row's `chunks`, in runs of `length`. The last may be shorter."""

    chunks: int
    length: int

    @property
    def count(self) -> int:
        return pl.cdiv(self.chunks, self.length)

    def own(self) -> tuple[Array, Array]:
        """In a kernel, its piece's first chunk and how many it has."""
        first = place("piece") * self.length
        return first, jnp.minimum(self.length, self.chunks - first)


def of_head(ref: Ref) -> Ref:
    """The kernel's own part of an array [B, H, ...]."""
    return ref.at[place("batch"), place("head")]


def of_tokens(ref: Ref, chunk: Array, half: Array | int | None = None) -> Ref:
    """A chunk of the kernel's own head in an array [B, T, H * 128], or half of its channels."""
    head = place("head")
    channels = block(head, SIZE) if half is None else block(2 * head + half)
    return ref.at[place("batch"), block(chunk), channels]


def clear_padding(refs: list[Ref], beta: Ref, documents: Documents, chunk: Array) -> None:
    @pl.when(documents.has_padding[place("batch"), chunk] != 0)
    def _() -> None:
        strengths = load_vector(of_head(beta).at[block(chunk)], 0)
        for ref in refs:
            hopper.clear_rows(ref, lambda shape: spread(strengths, shape, 0) != 0)


class Span(NamedTuple):
    """A mask [C, C], as each row's first column and the one after its last. None is no limit."""

    start: Array | None
    stop: Array | None

    def ones(self, dtype: Any) -> Array:
        """As 1 and 0. In 16 bits, arithmetic takes two at a time, and comparisons do not."""

        def columns(x: Array) -> Array:
            return spread(x.astype(jnp.float32).astype(dtype), SQUARE, 0)

        s = hopper.indices(SQUARE, 1).astype(jnp.float32).astype(dtype)
        margins = [] if self.start is None else [s - columns(self.start - 1)]
        margins += [] if self.stop is None else [columns(self.stop) - s]
        return jnp.maximum(jnp.minimum(functools.reduce(jnp.minimum, margins), 1), 0)


class Masks:
    """Each has a row for the later token t, and a column for the earlier token s."""

    def __init__(self, documents: Documents, chunk: Array):
        self._places = documents.places.at[place("batch"), block(chunk)]

    def _rows(self) -> tuple[Array, Array]:
        """Each token's place, and its document's. Read anew for each mask, so that the compiler
        cannot tell that two are alike, and hold the first in registers until the second."""
        places = load_vector(self._places, 0)
        return places & CHUNK - 1, (places >> CHUNK_BITS) - 1

    def _last_document(self) -> Array:
        return (self._places[CHUNK - 1] >> CHUNK_BITS) - 1

    def reads(self) -> Array:
        """[C]: 1 if the token's document owns the incoming state, and otherwise 0."""
        return (self._rows()[1] < 0).astype(jnp.float32)

    def writes(self) -> Array:
        """The same for the outgoing state."""
        return (self._rows()[1] == self._last_document()).astype(jnp.float32)

    def unbroken(self) -> Array:
        return (self._last_document() < 0).astype(jnp.float32)

    def diagonal(self) -> Span:
        t, _ = self._rows()
        return Span(t, t + 1)

    def since_start(self) -> Span:
        return Span(None, self._rows()[0] + 1)

    def until_end(self) -> Span:
        return Span(self._rows()[0] + 1, None)

    def pairs(self, half: Array | int | None, with_diagonal: bool = False) -> Span:
        """Those of one document that cross the middle of a block, or with None, lie in one tile."""
        t, first = self._rows()
        if half is None:
            return Span(jnp.maximum(first, t & -TILE), t + int(with_diagonal))
        return Span(jnp.maximum(first, t & -2 * half), t & -1 * half)

    def terms(self, half: Array | int | None) -> Span:
        """The decays between each token and its level's anchor.

        That is a tile's start, or else a block's middle, so that neither factor exceeds 1.
        """
        if half is None:
            return self.pairs(None, with_diagonal=True)
        t, _ = self._rows()
        is_late, start = t & half != 0, t & -1 * half
        return Span(jnp.where(is_late, start, t + 1), jnp.where(is_late, t + 1, start + half))


def sum_decays(terms: Span, decays: Ref) -> Array:
    """Row t adds up the log2-decays that terms[t] marks. They suit float16, with its 11 bits."""
    return product((terms.ones(jnp.float16), decays))


def gate_odds(gate: Array, tokens: Tokens, half: Array | int) -> tuple[Array, Array]:
    """For half of the channels, the biased gate, and the e^-z for which 1 / (1 + e^-z) is its share
    of the bound. The hardware's tanh is too coarse for that: a slow decay has a share of 1e-4."""
    bias = load_vector(tokens.bias.at[block(2 * place("head") + half)], 1)
    biased = gate.astype(jnp.float32) + spread(bias, SQUARE, 1)
    return biased, jnp.exp2(jnp.minimum(biased * (tokens.rate[place("head")] * -LOG2_E), 60.0))


def log_decays(odds: Array, beta: Array, lower_bound: float) -> Array:
    """In base 2, and 0 for padding."""
    bound = (beta != 0).astype(jnp.float32) * (lower_bound * LOG2_E)
    return hopper.scale_rows(hopper.reciprocal(1 + odds), bound)
