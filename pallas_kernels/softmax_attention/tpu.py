"""Causal attention on a TPU, through JAX's splash attention kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel

from pallas_kernels.arrays import LANES, ceil_div, pad_to_multiple, precision, with_precision
from pallas_kernels.scopes import repeated

# The kernel reports only a log-sum-exp. With the logits scaled by this, that is their maximum, to
# within ln(T) / SHARPNESS: 2e-4 at a million tokens.
SHARPNESS = 2.0**16


def _block_size(length: int) -> int:
    return min(512, ceil_div(length, LANES) * LANES)


def _padded(x: Array, axis: int = 2) -> Array:
    return pad_to_multiple(x, _block_size(x.shape[axis]), axis)


class _Layout:
    """Pads arrays [B, H, T, ...] to whole blocks, and moves a factor of H into B.

    Splash's backward kernels are parallel only over rows. With an odd number of them, such as the
    one row that a device has in the pod presets, one core of a v5p would idle.
    """

    def __init__(self, q: Array):
        self.rows, self.heads, self.length, _ = q.shape
        factors = (n for n in range(2, self.heads + 1) if self.heads % n == 0)
        self.parts = next(factors, 1) if self.rows % 2 else 1

    def fold(self, x: Array) -> Array:
        return _padded(x.reshape(self.rows * self.parts, -1, *x.shape[2:]))

    def unfold(self, x: Array) -> Array:
        return x.reshape(self.rows, self.heads, *x.shape[2:])[:, :, : self.length]

    def ids(self, q_ids: Array, k_ids: Array) -> splash.SegmentIds:
        padded = (_padded(ids, axis=1) for ids in (q_ids, k_ids))
        return splash.SegmentIds(*(jnp.repeat(ids, self.parts, axis=0) for ids in padded))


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


def _blocks_in_use(q: Array, causal: bool) -> Any:
    blocks = q.shape[2] // _block_size(q.shape[2])
    return repeated("blocks", blocks + 1 if causal else 2 * blocks, of=2 * blocks)


def _with_totals(
    q: Array, k: Array, v: Array, ids: Any, causal: bool, interpret: bool
) -> tuple[Array, Array]:
    """The output, and the log of each softmax's denominator. It has no gradient."""
    with jax.default_matmul_precision(precision(q.dtype)), _blocks_in_use(q, causal):
        kernel = _kernel(q, causal, interpret, save_residuals=True)
        out, (log_total,) = jax.vmap(kernel)(*jax.lax.stop_gradient((q, k, v)), ids)
    return out, log_total


def _peaks(q: Array, k: Array, v: Array, ids: Any, causal: bool, interpret: bool) -> Array:
    """The largest logits take a second pass, which is dropped if they are not used."""
    return _with_totals(q * SHARPNESS, k, v, ids, causal, interpret)[1] / SHARPNESS


def splash_attention(
    q: Array, k: Array, v: Array, segment_ids: Array, interpret: bool
) -> tuple[Array, Array]:
    """See `causal_attention`."""

    def attend(q: Array, k: Array, v: Array, ids: Any) -> Array:
        with _blocks_in_use(q, causal=True):
            return jax.vmap(_kernel(q, True, interpret))(q, k, v, ids)

    layout = _Layout(q)
    q, k, v = map(layout.fold, (q, k, v))
    ids = layout.ids(segment_ids, segment_ids)
    out = with_precision(attend, q.dtype)(q, k, v, ids)
    return layout.unfold(out), layout.unfold(_peaks(q, k, v, ids, True, interpret))


def block_forward(
    interpret: bool, q: Array, k: Array, v: Array, q_ids: Array, k_ids: Array, causal: bool
) -> tuple[Array, Array, Array]:
    """See `xla.block_forward`."""
    layout = _Layout(q)
    q, k, v = map(layout.fold, (q, k, v))
    ids = layout.ids(q_ids, k_ids)
    out, log_total = _with_totals(q, k, v, ids, causal, interpret)
    peak = _peaks(q, k, v, ids, causal, interpret)
    return layout.unfold(out), layout.unfold(peak), layout.unfold(log_total)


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
    layout = _Layout(q)
    q, k, v, out, log_total, d_out = map(layout.fold, (q, k, v, out, log_total, d_out))
    kernel = _kernel(q, causal, interpret)
    options = {name: value for name, value in kernel.kwargs.items() if name != "interpret"}

    def row(q: Array, k: Array, v: Array, ids: Any, out: Array, total: Array, d_out: Array) -> Any:
        residuals = (q, k, v, ids, None, out, total, kernel.dq_mask_info, kernel.dkv_mask_info)
        return splash_attention_kernel._splash_attention_bwd(
            **options, interpret=interpret, res=residuals, do=d_out
        )[3:6]

    with jax.default_matmul_precision(precision(q.dtype)), _blocks_in_use(q, causal):
        d_q, d_k, d_v = jax.vmap(row)(q, k, v, layout.ids(q_ids, k_ids), out, log_total, d_out)
    return layout.unfold(d_q), layout.unfold(d_k), layout.unfold(d_v)
