"""Causal attention on a TPU, through JAX's splash attention kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel

from pallas_kernels.arrays import LANES, pad_to_multiple

# The kernel reports only a log-sum-exp. With the logits scaled by this, that is their maximum, to
# within ln(T) / SHARPNESS: 2e-4 at a million tokens.
SHARPNESS = 2.0**16


def _block_size(length: int) -> int:
    return min(512, -(-length // LANES) * LANES)


def _padded(x: Array, axis: int = 2) -> Array:
    return pad_to_multiple(x, _block_size(x.shape[axis]), axis)


def _kernel(q: Array, causal: bool, interpret: bool, save_residuals: bool = False) -> Any:
    """For one row of the padded q [B, H, T, K], and as many keys."""
    _, heads, length, _ = q.shape
    mask = (splash.CausalMask if causal else splash.FullMask)((length, length))
    block = _block_size(length)
    return splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(block, block, block, block, block, block, block, block),
        save_residuals=save_residuals,
        interpret=interpret,
    )


def _peaks(q: Array, k: Array, v: Array, ids: Any, causal: bool, interpret: bool) -> Array:
    """The largest logits take a second pass, which is dropped if they are not used."""
    kernel = _kernel(q, causal, interpret, save_residuals=True)
    _, (log_total,) = jax.vmap(kernel)(*jax.lax.stop_gradient((q * SHARPNESS, k, v)), ids)
    return jnp.asarray(log_total) / SHARPNESS


def splash_attention(
    q: Array, k: Array, v: Array, segment_ids: Array, interpret: bool
) -> tuple[Array, Array]:
    """See `causal_attention`."""
    length = q.shape[2]
    q, k, v = map(_padded, (q, k, v))
    ids = splash.SegmentIds(*[_padded(segment_ids, axis=1)] * 2)
    out = jax.vmap(_kernel(q, True, interpret))(q, k, v, ids)
    return out[:, :, :length], _peaks(q, k, v, ids, True, interpret)[:, :, :length]


def block_forward(
    interpret: bool, q: Array, k: Array, v: Array, q_ids: Array, k_ids: Array, causal: bool
) -> tuple[Array, Array, Array]:
    """See `xla.block_forward`."""
    length = q.shape[2]
    q, k, v = map(_padded, (q, k, v))
    ids = splash.SegmentIds(_padded(q_ids, axis=1), _padded(k_ids, axis=1))
    out, (log_total,) = jax.vmap(_kernel(q, causal, interpret, save_residuals=True))(q, k, v, ids)
    peak = _peaks(q, k, v, ids, causal, interpret)
    return out[:, :, :length], peak[:, :, :length], log_total[:, :, :length]


def block_backward(
    interpret: bool,
    q: Array,
    k: Array,
    v: Array,
    q_ids: Array,
    k_ids: Array,
    causal: bool,
    out: Array,
    log_total: Array,
    d_out: Array,
) -> tuple[Array, Array, Array]:
    """See `xla.block_backward`. Splash's public gradient cannot be given the whole row's totals."""
    length = q.shape[2]
    q, k, v, out, log_total, d_out = map(_padded, (q, k, v, out, log_total, d_out))
    kernel = _kernel(q, causal, interpret)
    options = {name: value for name, value in kernel.kwargs.items() if name != "interpret"}

    def row(q: Array, k: Array, v: Array, ids: Any, out: Array, total: Array, d_out: Array) -> Any:
        residuals = (q, k, v, ids, None, out, total, kernel.dq_mask_info, kernel.dkv_mask_info)
        return splash_attention_kernel._splash_attention_bwd(
            **options, interpret=interpret, res=residuals, do=d_out
        )[3:6]

    ids = splash.SegmentIds(_padded(q_ids, axis=1), _padded(k_ids, axis=1))
    d_q, d_k, d_v = (x[:, :, :length] for x in jax.vmap(row)(q, k, v, ids, out, log_total, d_out))
    return d_q, d_k, d_v
