"""Picks the attention kernel for the mesh's device."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.devices import target_platform, tpu_generation
from pallas_kernels.softmax_attention import tpu, xla


def choose_attention() -> tuple[str, str | None]:
    """Returns the implementation that `causal_attention` picks, and why if it falls back."""
    platform = target_platform()
    if platform == "tpu":
        return ("tpu", None) if tpu_generation() >= 4 else ("xla", "splash needs a v4 or later")
    return "xla", "cuDNN's kernel takes no segment ids" if platform == "gpu" else None


def causal_attention(
    q: Array,
    k: Array,
    v: Array,
    segment_ids: Array | None = None,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Array, Array]:
    """Each token attends to its own document, up to itself.

    Args:
        q: [B, H, T, K], already scaled.
        k: [B, H, T, K].
        v: [B, H, T, V].
        segment_ids: [B, T]. Each id must mark one unbroken run of tokens.
        implementation: "xla" or "tpu". None picks by the mesh's device.
        interpret: Whether to run the TPU kernel in the interpreter.

    Returns:
        The output [B, H, T, V], and each query's largest logit [B, H, T], which has no gradient.
    """
    batch, _, length, _ = q.shape
    if segment_ids is None:
        segment_ids = jnp.ones((batch, length), jnp.int32)
    if (implementation or choose_attention()[0]) == "tpu":
        return tpu.splash_attention(q, k, v, segment_ids, interpret)
    position = jnp.broadcast_to(jnp.arange(length), segment_ids.shape)
    starts = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    first = jax.lax.cummax(jnp.where(starts, position, 0), axis=1)
    return xla.ranged_attention(q, k, v, first, position)
