"""What every implementation does to its inputs: norms, decay and document boundaries."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import pad_to_multiple

L2_EPSILON = 1e-6
LOG2_E = math.log2(math.e)
# The most that a tile of tokens may decay, in nats. Centred, its factors stay within e^±40, which
# leaves float32 and bfloat16 (limit e^88) room for very small and very large gradients.
TILE_DECAY = 80.0
TILE = 16  # In the Pallas kernels.
LOWEST_BOUND = -TILE_DECAY / TILE
# Inside a tile the decay spans 2^-116 to 1. On GPUs, this centres it in the range of bfloat16.
CENTRE = math.ceil(-LOWEST_BOUND * TILE * LOG2_E / 2)
# The kernels' backward passes divide by beta, so a real token's beta is held above this.
SMALLEST_BETA = 1e-9


class Prepared(NamedTuple):
    """For the GPUs' kernels, all of a chunk that does not depend on the state, as it is in HBM."""

    queries: Any  # [B, H, T, K], decayed since the chunk's start
    keys: Any
    writers: Any  # Keys, decayed until the chunk's end.
    scores: Any  # [B, H, T, C]: P
    solver: Any  # (I + beta N)^-1 beta
    kept: Any  # [B, H, T / C, K] float32: the whole chunk's decay


def unsupported_bound(chip: str, lower_bound: float | None) -> str | None:
    if lower_bound is None or lower_bound < LOWEST_BOUND:
        return f"the {chip} kernel needs a lower_bound of {LOWEST_BOUND} or more, not {lower_bound}"
    return None


def inverse_length(x: Array) -> Array:
    return jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + L2_EPSILON)


def l2_normalize(x: Array) -> Array:
    return x * inverse_length(x)


def log_decay(biased_gate: Array, a_log: Array, lower_bound: float | None) -> Array:
    if lower_bound is None:
        return -jnp.exp(a_log) * jax.nn.softplus(biased_gate)
    return lower_bound * jax.nn.sigmoid(jnp.exp(a_log) * biased_gate)


def activate(
    q: Array, k: Array, gate: Array, a_log: Array, dt_bias: Array, lower_bound: float | None
) -> tuple[Array, Array, Array]:
    """Returns the scaled queries, unit keys and log-decays, in float32 or wider.

    `a_log` and `dt_bias` must broadcast against `gate`.
    """
    wide = jnp.promote_types(q.dtype, jnp.float32)
    q, k, gate, a_log, dt_bias = (x.astype(wide) for x in (q, k, gate, a_log, dt_bias))
    decay = log_decay(gate + dt_bias, a_log, lower_bound)
    return l2_normalize(q) * q.shape[-1] ** -0.5, l2_normalize(k), decay


def document_starts(segment_ids: Array) -> Array:
    """Marks the first token of each document but a row's first: [B, T] -> [B, T].

    Padding is skipped over, so a document that it interrupts carries on.
    """
    length = segment_ids.shape[1]

    def delayed(x: Array, count: int) -> Array:
        return jnp.pad(x[:, : length - count], [(0, 0), (count, 0)])

    # The id of the latest real token, by looking eight times as far back in each pass. A pass is
    # one fusion, where an associative scan would be dozens of tiny ops.
    before, span = delayed(segment_ids, 1), 1
    while span < length:
        known = before
        for count in range(span, min(8 * span, length), span):
            before = jnp.where(before != 0, before, delayed(known, count))
        span *= 8
    return (segment_ids != 0) & (before != 0) & (segment_ids != before)


def number_documents(segment_ids: Array) -> Array:
    """Numbers each row's documents from 0. Padding takes the number of the token before it."""
    return jnp.cumsum(document_starts(segment_ids), axis=1, dtype=jnp.int32)


def documents_by_chunk(segment_ids: Array, chunk: int) -> Array:
    """[B, T] -> [B, T / chunk, chunk], where 0 is the document that owns the incoming state."""
    starts = document_starts(segment_ids).reshape(len(segment_ids), -1, chunk)
    return jnp.cumsum(starts, axis=2, dtype=jnp.int32)


def clear_padding(x: Array, segment_ids: Array) -> Array:
    """Zeroes x [B, T, ...] at padded positions, whatever they hold."""
    return jnp.where(jnp.expand_dims(segment_ids != 0, range(2, x.ndim)), x, 0)


def make_tags(segment_ids: Array, chunk: int) -> Array:
    """Twice each token's `documents_by_chunk`, plus 1 unless it is padding, in whole chunks."""
    segment_ids = pad_to_multiple(segment_ids, chunk)
    return 2 * documents_by_chunk(segment_ids, chunk).reshape(segment_ids.shape) + (
        segment_ids != 0
    )


def kernel_beta(beta: Array, segment_ids: Array | None) -> Array:
    beta = beta.astype(jnp.float32)
    beta += jax.lax.stop_gradient(jnp.maximum(beta, SMALLEST_BETA) - beta)
    return beta if segment_ids is None else clear_padding(beta, segment_ids)


def beta_gradient(d_inverse: Array, beta: Array) -> Array:
    """From the gradient of 1 / beta, which is what the kernels find."""
    return -d_inverse / jnp.maximum(beta, SMALLEST_BETA) ** 2
