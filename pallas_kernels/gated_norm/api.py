"""Picks the gated norm for the mesh's device."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.devices import Interpret, resolve, tpu_only
from pallas_kernels.gated_norm import tpu


def gated_norm(
    x: Array,
    gate: Array,
    weight: Array,
    epsilon: float,
    implementation: str | None = None,
    interpret: Interpret = False,
) -> Array:
    """The RMS norm of each head, times sigmoid(gate). It is computed in float32.

    Args:
        x: [B, T, H * D].
        gate: [B, T, H * D].
        weight: [D], shared by the heads.
        epsilon: Added to the mean square.
        implementation: See `devices.resolve`. All but "tpu" are the same plain jax.numpy, which
            also takes the shapes that the kernel does not suit.
        interpret: Whether to run the TPU kernel in the interpreter.
    """
    kernels = tpu_only(tpu.suits(x.shape[1], len(weight)))
    if resolve("gated_norm", kernels, implementation, interpret) == "tpu":
        return tpu.fused_norm(x, gate, weight, epsilon, interpret)
    heads = x.astype(jnp.float32).reshape(*x.shape[:2], -1, len(weight))
    heads *= jax.lax.rsqrt(jnp.mean(heads**2, axis=-1, keepdims=True) + epsilon)
    out = (heads * weight).reshape(x.shape) * jax.nn.sigmoid(gate.astype(jnp.float32))
    return out.astype(x.dtype)
