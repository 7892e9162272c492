"""What the GPU kernels share: their operands, and a chunk's masks and decay factors.

Triton cannot slice a value, so every product covers the whole chunk and is masked. A pair of tokens
belongs to one level: inside a tile of 16, across the middle of 32, or across the middle of 64.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import precision
from pallas_kernels.delta_attention.inputs import CENTRE, L2_EPSILON, LOG2_E, TILE

CHUNK = 64


class Tokens(NamedTuple):
    """What the kernels read of the inputs, or references to one chunk of one head."""

    q: Any  # [B, T, H * K], like k and gate
    k: Any
    gate: Any
    beta: Any  # [B, H, T]
    rate: Any  # [H * K]: exp(a_log)
    bias: Any  # [H * K]


def matmul(a: Array, b: Array, dtype: Any, contract: tuple[int, int] = (1, 0)) -> Array:
    dimensions = (((contract[0],), (contract[1],)), ((), ()))
    a, b = a.astype(dtype), b.astype(dtype)
    return jax.lax.dot_general(a, b, dimensions, precision(dtype), jnp.float32)


def keep(mask: Array, x: Array) -> Array:
    # A Python 0 would be lowered to Triton with the mask's type.
    return jnp.where(mask, x, jnp.zeros((), x.dtype))


def indices() -> tuple[Array, Array]:
    t, s = (jax.lax.broadcasted_iota(jnp.int32, (CHUNK, CHUNK), axis) for axis in (0, 1))
    return t, s


def level(half: int | Array) -> Array:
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
    rows: Array  # [C, block]: the rows' factors.
    columns: Array
    sign: Array  # Of a column's exponent: inside a tile, the anchor lies before it.


def over_levels[Sums](
    add: Callable[[Level, Sums], Sums], sums: Sums, x: Channels, documents: Documents, dtype: Any
) -> Sums:
    """A real loop, so that only one level's masks take up registers and shared memory."""

    def step(number: Array, sums: Sums) -> Sums:
        t, s = indices()
        inside_tiles, half = number == 0, (TILE // 2) << number
        tile = documents.same & (t ^ s < TILE)
        towards_border = (t ^ s < half) & ((t & half != 0) == (s <= t))
        pairs = jnp.where(inside_tiles, tile & (s < t), documents.same & level(half))
        terms = jnp.where(inside_tiles, tile & (s <= t), towards_border)
        # Anchored on the border between two halves, neither factor exceeds 1.
        exponent = sum_decay(terms, x, dtype) + CENTRE * inside_tiles.astype(jnp.float32)
        sign = 1 - 2 * inside_tiles.astype(jnp.float32)
        return add(Level(pairs, terms, jnp.exp2(exponent), jnp.exp2(sign * exponent), sign), sums)

    return jax.lax.fori_loop(0, (CHUNK // TILE).bit_length(), step, sums)


def state_factors(x: Channels, documents: Documents, dtype: jnp.dtype) -> tuple[Array, ...]:
    """The decay since the chunk's start and until its end [C, block], and over it all [block]."""
    t, s = indices()
    return (
        keep(documents.reads, jnp.exp2(sum_decay(s <= t, x, dtype))),
        keep(documents.writes, jnp.exp2(sum_decay(s > t, x, dtype))),
        keep(documents.unbroken, jnp.exp2(jnp.sum(x.decay, axis=0))),
    )
