"""Flash attention in plain JAX. Each query sees one range of keys, and other blocks are skipped."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import matmul, pad_to_multiple
from pallas_kernels.devices import target_platform
from pallas_kernels.softmax_attention.ranges import MASKED, Ranges


def forward(q: Array, k: Array, v: Array, ranges: Ranges) -> tuple[Array, Array, Array]:
    """Takes q [B, H, T, K], already scaled, k [B, H, S, K] and v [B, H, S, V].

    Returns the output [B, H, T, V], and each query's largest logit and log-sum-exp [B, H, T]. Those
    two are hugely negative if it sees no key.
    """
    size = _block_size(min(q.shape[2], k.shape[2]))
    keys, values = _blocks(k, size), _blocks(v, size)

    def update(block: Array, logits: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        out, peak, total = carry
        new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
        weights, fade = jnp.exp(logits - new_peak), jnp.exp(peak - new_peak)
        out = out * fade + matmul(weights, values[block], v.dtype)
        return out, new_peak, total * fade + weights.sum(-1, keepdims=True)

    def query_block(arguments: tuple[Array, Ranges]) -> tuple[Array, ...]:
        q, own = arguments
        zero = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
        start = (zero * jnp.zeros(v.shape[-1], jnp.float32), zero + MASKED, zero)
        with whole.usual_share(q.shape[2], times=len(keys)):
            out, peak, total = _over_key_blocks(q, keys, own, update, start)
        return (out / total).astype(v.dtype), peak[..., 0], (peak + jnp.log(total))[..., 0]

    whole = ranges.padded(size)
    out, peak, log_total = jax.lax.map(query_block, (_blocks(q, size), _range_blocks(whole, size)))
    return _joined(out, q), _joined(peak, q), _joined(log_total, q)


def backward(
    q: Array, k: Array, v: Array, ranges: Ranges, log_total: Array, mean: Array, d_out: Array
) -> tuple[Array, Array, Array]:
    """The gradients of q, k and v. `mean` [B, H, T] is the output's inner product with `d_out`.

    That and `log_total` may be of a softmax over more keys than these. The result is then these
    keys' share.
    """
    size, dtype = _block_size(k.shape[2]), q.dtype
    keys, values = _blocks(k, size), _blocks(v, size)

    def query_block(grads: tuple[Array, Array], arguments: tuple[Any, ...]) -> tuple[Any, Array]:
        own, q, log_total, mean, d_out = arguments

        def update(block: Array, logits: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            d_q, d_k, d_v = carry
            weights = jnp.exp(logits - log_total[..., None])
            d_logits = weights * (matmul(d_out, values[block].mT, dtype) - mean[..., None])
            return (
                d_q + matmul(d_logits, keys[block], dtype),
                d_k.at[block].add(matmul(d_logits.mT, q, dtype)),
                d_v.at[block].add(matmul(weights.mT, d_out, dtype)),
            )

        start = (jnp.zeros(q.shape, jnp.float32), *grads)
        with whole.usual_share(q.shape[2], times=len(keys)):
            d_q, d_k, d_v = _over_key_blocks(q, keys, own, update, start)
        return (d_k, d_v), d_q

    whole = ranges.padded(size)
    start = (jnp.zeros(keys.shape, jnp.float32), jnp.zeros(values.shape, jnp.float32))
    blocks = (_range_blocks(whole, size), *(_blocks(x, size) for x in (q, log_total, mean, d_out)))
    (d_k, d_v), d_q = jax.lax.scan(query_block, start, blocks)
    d_q, d_k, d_v = (_joined(d.astype(dtype), x) for d, x in [(d_q, q), (d_k, k), (d_v, v)])
    return d_q, d_k, d_v


def _block_size(length: int) -> int:
    return min(length, 128 if target_platform() == "cpu" else 1024)


def _blocks(x: Array, size: int) -> Array:
    """Cuts the tokens of x [B, H, T, ...] into blocks, which become the leading axis."""
    x = pad_to_multiple(x, size, axis=2)
    return jnp.moveaxis(x.reshape(*x.shape[:2], -1, size, *x.shape[3:]), 2, 0)


def _range_blocks(ranges: Ranges, size: int) -> Ranges:
    return jax.tree.map(lambda x: x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1), ranges)


def _joined(x: Array, like: Array) -> Array:
    x = jnp.moveaxis(x, 0, 2)
    return x.reshape(*x.shape[:2], -1, *x.shape[4:])[:, :, : like.shape[2]]


def _over_key_blocks(
    q: Array, k: Array, ranges: Ranges, update: Callable[..., Any], carry: Any
) -> Any:
    """Folds `update(block, logits, carry)` over the key blocks that a block of queries can see."""
    first, last = (x[:, None, :, None] for x in (ranges.first, ranges.last))
    size = k.shape[-2]

    def step(block: Array, carry: Any) -> Any:
        position = block * size + jnp.arange(size)
        logits = matmul(q, k[block].mT, q.dtype)
        seen = (first <= position) & (position <= last)
        if ranges.mask is not None:
            seen &= jax.lax.dynamic_slice_in_dim(ranges.mask, block * size, size, 2)[:, None]
        return update(block, jnp.where(seen, logits, MASKED), carry)

    earliest, latest = ranges.key_blocks(size, size)
    return jax.lax.fori_loop(earliest.min(), latest.max() + 1, step, carry)
