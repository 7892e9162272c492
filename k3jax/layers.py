"""The parts from which to build a kind of sublayer. docs/extending.md has examples."""

import jax.numpy as jnp
from jax import Array

from k3jax.errors import require
from k3jax.model.cache import attend_to_entries, read_state, write_states
from k3jax.model.kda import KDA
from k3jax.model.mla import MLA
from k3jax.model.mlp import MLP
from k3jax.model.moe import MoE
from k3jax.model.sublayer import State, Statistic, Sublayer, register
from k3jax.model.types import Arrays, BatchInfo, SublayerOutput
from k3jax.model.weights import matrix, norm_scale, project, rms_norm
from pallas_kernels.softmax_attention.api import causal_attention

__all__ = [
    "KDA",
    "MLA",
    "MLP",
    "BatchInfo",
    "MoE",
    "State",
    "Statistic",
    "Sublayer",
    "SublayerOutput",
    "attention",
    "matrix",
    "norm_scale",
    "project",
    "read_state",
    "register",
    "rms_norm",
    "write_states",
]


def attention(q: Array, k: Array, v: Array, info: BatchInfo, cache: Arrays) -> tuple[Array, Arrays]:
    """Causal softmax attention within each document, in training and on the KV cache.

    Args:
        q: [B, T, H, K], which this scales by 1 / sqrt(K).
        k: [B, T, G, K], where G divides H.
        v: [B, T, G, V].
        info: The sublayer's.
        cache: The sublayer's. Its kind's `entry_width` must be G * (K + V).

    Returns:
        The output [B, T, H, V], and the new cache.
    """
    require(
        q.ndim == k.ndim == v.ndim == 4 and q.shape[2] % k.shape[2] == 0,
        "attention takes q [B, T, H, K], k [B, T, G, K] and v [B, T, G, V], where G divides H, not "
        f"{q.shape}, {k.shape} and {v.shape}.",
    )
    (batch, length, heads, size), groups = q.shape, k.shape[2]
    group_of = jnp.arange(heads) // (heads // groups)
    q = (q.astype(jnp.float32) * size**-0.5).astype(q.dtype)
    if not info.is_cached:
        q, k, v = (x.swapaxes(1, 2) for x in (q, k[:, :, group_of], v[:, :, group_of]))
        out, _ = causal_attention(q, k, v, info.segment_ids, **info.kernel_options)
        return out.swapaxes(1, 2), cache

    # The paged kernel is MLA's, in which all heads read one entry. So the entry holds every group's
    # value and key, and a head's query is zero but for the channels of its own group's key.
    values, keys = v.reshape(batch, length, -1), k.reshape(batch, length, -1)
    is_own = (group_of[:, None] == jnp.arange(groups))[..., None]
    spread = jnp.where(is_own, q[..., None, :], 0).reshape(batch, length, heads, -1)
    spread = jnp.pad(spread, [(0, 0)] * 3 + [(values.shape[-1], 0)])
    entries = jnp.concatenate([values, keys], axis=-1)
    out, cache = attend_to_entries(spread, entries, values.shape[-1], info, cache)
    return jnp.sum(out.reshape(batch, length, heads, groups, -1), 3, where=is_own), cache
