"""Attention with every logit in memory, which JAX can differentiate in any mode, to any order."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import matmul


def dense_attention(q: Array, k: Array, v: Array, first: Array, last: Array) -> tuple[Array, Array]:
    """Query t sees keys first[t] to last[t]. Returns what `causal_attention` does."""
    position = jnp.arange(k.shape[2])
    seen = (first[:, None, :, None] <= position) & (position <= last[:, None, :, None])
    logits = jnp.where(seen, matmul(q, k.mT, q.dtype), -jnp.inf)
    out = matmul(jax.nn.softmax(logits), v, v.dtype)
    return out.astype(v.dtype), jax.lax.stop_gradient(logits.max(-1))
