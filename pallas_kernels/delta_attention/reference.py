"""KDA one token at a time: the definition that the fast paths are tested against."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.delta_attention.inputs import activate, clear_padding, document_starts


def recurrent_kda(
    q: Array,
    k: Array,
    v: Array,
    gate: Array,
    beta: Array,
    a_log: Array,
    dt_bias: Array,
    state: Array,
    segment_ids: Array | None,
    lower_bound: float | None,
) -> tuple[Array, Array]:
    """See `pallas_kernels.kda`. Computes in float32, or in float64 if the inputs are."""
    if segment_ids is None:
        segment_ids = jnp.ones(beta.shape[:2], jnp.int32)
    q, k, v, gate, beta = (clear_padding(x, segment_ids) for x in (q, k, v, gate, beta))
    q, k, log_decay = activate(q, k, gate, a_log[:, None], dt_bias, lower_bound)
    decay = jnp.exp(clear_padding(log_decay, segment_ids))
    starts = document_starts(segment_ids)

    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        # Sums of products, not matmuls, which accelerators would round to bfloat16.
        q, k, v, decay, beta, starts = token
        state = jnp.where(starts[:, None, None, None], 0, state) * decay[..., None]
        correction = beta[..., None] * (v - jnp.sum(state * k[..., None], axis=-2))
        state = state + k[..., None] * correction[..., None, :]
        return state, jnp.sum(state * q[..., None], axis=-2)

    tokens = tuple(x.swapaxes(0, 1) for x in (q, k, v, decay, beta, starts))
    state, out = jax.lax.scan(step, state.astype(q.dtype), tokens)
    return clear_padding(out.swapaxes(0, 1), segment_ids).astype(v.dtype), state
