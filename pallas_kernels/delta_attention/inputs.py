"""What every implementation does to its inputs: norms, decay and document boundaries."""

import jax
import jax.numpy as jnp
from jax import Array

L2_EPSILON = 1e-6
# The most that a tile of tokens may decay, in nats. Centred, its factors stay within e^±40, which
# leaves float32 and bfloat16 (limit e^88) room for very small and very large gradients.
TILE_DECAY = 80.0


def l2_normalize(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + L2_EPSILON)


def activate(
    q: Array, k: Array, gate: Array, a_log: Array, dt_bias: Array, lower_bound: float | None
) -> tuple[Array, Array, Array]:
    """Returns the scaled queries, unit keys and log-decays, in float32 or wider.

    `a_log` and `dt_bias` must broadcast against `gate`.
    """
    wide = jnp.promote_types(q.dtype, jnp.float32)
    q, k, gate, a_log, dt_bias = (x.astype(wide) for x in (q, k, gate, a_log, dt_bias))
    if lower_bound is None:
        log_decay = -jnp.exp(a_log) * jax.nn.softplus(gate + dt_bias)
    else:
        log_decay = lower_bound * jax.nn.sigmoid(jnp.exp(a_log) * (gate + dt_bias))
    return l2_normalize(q) * q.shape[-1] ** -0.5, l2_normalize(k), log_decay


def number_documents(segment_ids: Array) -> Array:
    """Numbers each row's documents from 0: [B, T] -> [B, T].

    Padding is skipped over, so it takes the number of the real token before it, and a document
    that it interrupts carries on.
    """
    latest = jax.lax.associative_scan(lambda a, b: jnp.where(b != 0, b, a), segment_ids, axis=1)
    before = jnp.pad(latest[:, :-1], [(0, 0), (1, 0)])
    return jnp.cumsum((latest != before) & (before != 0), axis=1, dtype=jnp.int32)


def documents_by_chunk(segment_ids: Array, chunk: int) -> Array:
    """[B, T] -> [B, T / chunk, chunk], where 0 is the document that owns the incoming state."""
    documents = number_documents(segment_ids).reshape(len(segment_ids), -1, chunk)
    return documents - jnp.pad(documents[:, :-1, -1:], [(0, 0), (1, 0), (0, 0)])


def clear_padding(x: Array, segment_ids: Array) -> Array:
    """Zeroes x [B, T, ...] at padded positions, whatever they hold."""
    return jnp.where(jnp.expand_dims(segment_ids != 0, range(2, x.ndim)), x, 0)
