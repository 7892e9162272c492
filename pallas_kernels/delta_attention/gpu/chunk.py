"""What the GPU kernels share: their operands, and a chunk's masks and decay factors.

Triton cannot slice a value, so every product covers the whole chunk and is masked. A pair of tokens
belongs to one level: inside a tile of 16, across the middle of 32, or across the middle of 64.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import precision
from pallas_kernels.delta_attention.inputs import L2_EPSILON, LOWEST_BOUND, TILE

CHUNK = 64
LOG2_E = math.log2(math.e)
CENTRE = math.ceil(-LOWEST_BOUND * TILE * LOG2_E / 2)


class Tokens(NamedTuple):
    """What the kernels read of the inputs, or references to one chunk of one head."""

    q: Any  # [B, T, H * K], like k and gate
    k: Any
    gate: Any
    beta: Any  # [B, H, T]
    rate: Any  # [H * K]: exp(a_log)
    bias: Any  # [H * K]


class Prepared(NamedTuple):
    """All of a chunk that does not depend on the state."""

    queries: Any  # [B, H, T, K], decayed since the chunk's start
    keys: Any
    writers: Any  # Keys, decayed until the chunk's end.
    scores: Any  # [B, H, T, C]: P
    solver: Any  # (I + beta N)^-1 beta
    kept: Any  # [B, H, T / C, K] float32: the whole chunk's decay


def matmul(a: Array, b: Array, dtype: Any, contract: tuple[int, int] = (1, 0)) -> Array:
    dimensions = (((contract[0],), (contract[1],)), ((), ()))
    a, b = a.astype(dtype), b.astype(dtype)
    return jax.lax.dot_general(a, b, dimensions, precision(dtype), jnp.float32)


def keep(mask: Array, x: Array) -> Array:
    return jnp.where(mask, x, jnp.zeros((), x.dtype))


def indices() -> tuple[Array, Array]:
    t, s = (jax.lax.broadcasted_iota(jnp.int32, (CHUNK, CHUNK), axis) for axis in (0, 1))
    return t, s


def level(half: int) -> Array:
    """Marks the pairs s < t that lie in the two halves of an aligned block of 2 * half tokens."""
    t, s = indices()
    return (s < t) & (half <= t ^ s) & (t ^ s < 2 * half)


class Documents(NamedTuple):
    same: Array  # [C, C]: the two tokens are in one document.
    real: Array  # [C, 1]: not padding.
    reads: Array  # [C, 1]: the token's document owns the incoming state.
    writes: Array  # [C, 1]: it owns the outgoing state.
    unbroken: Array  # Those two are one document.


def read_tags(tags: Array) -> Documents:
    """Takes one chunk of `make_tags`."""
    document = tags >> 1
    rows, last = document[:, None], jnp.max(document)
    return Documents(
        rows == document[None], tags[:, None] & 1 == 1, rows == 0, rows == last, last == 0
    )


def inverse_length(ref: Any, documents: Documents) -> Array:
    x = keep(documents.real, ref[...]).astype(jnp.float32)
    return jax.lax.rsqrt(jnp.sum(x * x, axis=1) + L2_EPSILON)[:, None]


class Channels(NamedTuple):
    """A block of key channels, each [C, block] in float32."""

    q: Array  # Normalised, as is k.
    k: Array
    biased: Array
    sigmoid: Array
    decay: Array  # log2


def read_channels(
    refs: Tokens, block: Any, scales: tuple[Array, Array], documents: Documents, lower_bound: float
) -> Channels:
    q, k, gate = (keep(documents.real, ref[:, block]).astype(jnp.float32) for ref in refs[:3])
    biased = gate + refs.bias[block][None]
    sigmoid = keep(documents.real, jax.nn.sigmoid(refs.rate[block][None] * biased))
    return Channels(q * scales[0], k * scales[1], biased, sigmoid, sigmoid * (lower_bound * LOG2_E))


def sum_decay(terms: Array, x: Channels, dtype: jnp.dtype) -> Array:
    """Row t sums the log2-decays that terms[t] marks. They suit float16, which has more digits."""
    return matmul(
        terms.astype(jnp.float32), x.decay, jnp.float16 if dtype == jnp.bfloat16 else dtype
    )


class Level(NamedTuple):
    pairs: Array  # [C, C]: the pairs s < t that it covers.
    terms: Array  # [C, C]: the decays between each token and its anchor.
    inside_tiles: bool

    def factors(self, x: Channels, dtype: jnp.dtype) -> tuple[Array, Array]:
        """The factors of the rows and of the columns."""
        exponent = sum_decay(self.terms, x, dtype)
        if self.inside_tiles:
            return jnp.exp2(exponent + CENTRE), jnp.exp2(-CENTRE - exponent)
        factor = jnp.exp2(exponent)  # Anchored between the halves, so at most 1.
        return factor, factor


def levels(documents: Documents) -> list[Level]:
    t, s = indices()
    tile = documents.same & (t ^ s < TILE)
    found = [Level(tile & (s < t), tile & (s <= t), inside_tiles=True)]
    for half in (TILE, 2 * TILE):
        towards_border = (t ^ s < half) & ((t & half != 0) == (s <= t))
        found.append(Level(documents.same & level(half), towards_border, inside_tiles=False))
    return found


def state_factors(x: Channels, documents: Documents, dtype: jnp.dtype) -> tuple[Array, ...]:
    """The decay since the chunk's start and until its end [C, block], and over it all [block]."""
    t, s = indices()
    return (
        keep(documents.reads, jnp.exp2(sum_decay(s <= t, x, dtype))),
        keep(documents.writes, jnp.exp2(sum_decay(s > t, x, dtype))),
        keep(documents.unbroken, jnp.exp2(jnp.sum(x.decay, axis=0))),
    )
