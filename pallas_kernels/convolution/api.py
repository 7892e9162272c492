"""Picks the convolution for the mesh's device."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.convolution import tpu
from pallas_kernels.devices import Interpret, resolve, tpu_only


def _same_document(segment_ids: Array, back: int) -> Array:
    """[B, T]: whether the token `back` places earlier is in this one's document."""
    return jnp.pad(segment_ids, [(0, 0), (back, 0)], mode="edge")[:, :-back] == segment_ids


def short_convolution(
    x: Array,
    taps: Array,
    history: Array | None = None,
    segment_ids: Array | None = None,
    implementation: str | None = None,
    interpret: Interpret = False,
) -> Array:
    """A causal depthwise filter, then SiLU. It does not look back past a document's start.

    Args:
        x: [B, T, C].
        taps: [W, C]. The last multiplies the current token.
        history: [B, W - 1, C]: the inputs before x, which belong to its first document.
        segment_ids: [B, T]. Each id must mark one unbroken run of tokens.
        implementation: See `devices.resolve`. All but "tpu" are the same plain jax.numpy, which
            also takes the shapes that the kernel does not suit.
        interpret: Whether to run the TPU kernel in the interpreter.
    """
    batch, length, channels = x.shape
    reach = len(taps) - 1
    if history is None:
        history = jnp.zeros((batch, reach, channels), x.dtype)
    backs = range(1, reach + 1)
    same = None if segment_ids is None else [_same_document(segment_ids, back) for back in backs]
    kernels = tpu_only(tpu.suits(length, channels, reach))
    if resolve("short_convolution", kernels, implementation, interpret) == "tpu":
        return tpu.fused_convolution(x, taps, history, same, interpret)

    window = jnp.concatenate([history, x], axis=1)
    total = x.astype(jnp.float32) * taps[-1]
    for back in backs:
        term = window[:, reach - back : -back].astype(jnp.float32) * taps[-1 - back]
        total += term if same is None else jnp.where(same[back - 1][..., None], term, 0)
    return jax.nn.silu(total).astype(x.dtype)
