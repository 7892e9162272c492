"""Causal attention on a TPU, through JAX's splash attention kernel."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from pallas_kernels.arrays import pad_tokens

LANES = 128
# The kernel reports only a log-sum-exp. With the logits scaled by this, that is their maximum, to
# within ln(T) / SHARPNESS: 2e-4 at a million tokens.
SHARPNESS = 2.0**16


def splash_attention(
    q: Array, k: Array, v: Array, segment_ids: Array, interpret: bool
) -> tuple[Array, Array]:
    """See `causal_attention`. The largest logits take a second pass, which is dropped if unused."""
    _, heads, length, _ = q.shape
    block = min(512, -(-length // LANES) * LANES)
    q, k, v = (pad_tokens(x, block, axis=2) for x in (q, k, v))
    segment_ids = pad_tokens(segment_ids, block)
    mask = splash.MultiHeadMask([splash.CausalMask((q.shape[2],) * 2)] * heads)
    sizes = splash.BlockSizes(block, block, block, block, block, block, block, block)

    def attend(q: Array, k: Array, v: Array, save_residuals: bool) -> Array:
        kernel = splash.make_splash_mha_single_device(
            mask, block_sizes=sizes, save_residuals=save_residuals, interpret=interpret
        )
        return jax.vmap(kernel)(q, k, v, splash.SegmentIds(segment_ids, segment_ids))

    out = attend(q, k, v, save_residuals=False)
    _, (log_total,) = attend(*jax.lax.stop_gradient((q * SHARPNESS, k, v)), save_residuals=True)
    return out[:, :, :length], jnp.asarray(log_total)[:, :, :length] / SHARPNESS
