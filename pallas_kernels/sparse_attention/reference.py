"""Sparse attention with every score and logit in memory, and a sort to select by."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import matmul


def selected_keys(scores: Array, is_visible: Array, k: int) -> Array:
    """[..., S]. The sort is stable, so of equal scores the earlier wins."""
    order = jnp.argsort(jnp.where(is_visible, -scores, jnp.inf), stable=True)
    return is_visible & (jnp.argsort(order) < k)


def attention_weights(q: Array, k: Array, is_selected: Array) -> tuple[Array, Array]:
    """[B, H, T, S], and each query's largest logit."""
    logits = jnp.where(is_selected[:, None], matmul(q, k.mT, q.dtype), -jnp.inf)
    return jax.nn.softmax(logits), jax.lax.stop_gradient(logits.max(-1))
