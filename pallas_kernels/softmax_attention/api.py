"""Picks the attention kernel for the mesh's device."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.devices import Kernel, choose, resolve
from pallas_kernels.softmax_attention import reference, tpu, xla

KERNELS = {
    "tpu": Kernel(oldest_tpu=4),  # JAX's splash attention.
    "gpu": Kernel(left_to_xla="cuDNN's kernel takes no segment ids"),
}


def choose_attention() -> tuple[str, str | None]:
    """Returns the implementation that `causal_attention` picks, and why if it falls back."""
    return choose(KERNELS)


def visible_range(segment_ids: Array) -> tuple[Array, Array]:
    """The first and last position that each token sees, each [B, T]."""
    position = jnp.broadcast_to(jnp.arange(segment_ids.shape[1]), segment_ids.shape)
    starts = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    return jax.lax.cummax(jnp.where(starts, position, 0), axis=1), position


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
        implementation: "reference", "xla" or "tpu". None picks by the mesh's device.
        interpret: Whether to run the TPU kernel in the interpreter.

    Returns:
        The output [B, H, T, V], and each query's largest logit [B, H, T], which has no gradient.
    """
    batch, _, length, _ = q.shape
    if segment_ids is None:
        segment_ids = jnp.ones((batch, length), jnp.int32)
    implementation = resolve("causal_attention", KERNELS, implementation, interpret)
    if implementation == "tpu":
        return tpu.splash_attention(q, k, v, segment_ids, interpret)
    attend = reference.dense_attention if implementation == "reference" else xla.ranged_attention
    return attend(q, k, v, *visible_range(segment_ids))
