"""Flash attention in plain JAX. Each query sees one range of keys, and other blocks are skipped."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import matmul, pad_to_multiple
from pallas_kernels.devices import target_platform
from pallas_kernels.scopes import repeated

MASKED = -1e30  # Finite, so that a block with no visible key gives no NaN.


def ranged_attention(
    q: Array, k: Array, v: Array, first: Array, last: Array
) -> tuple[Array, Array]:
    """Query t attends to keys first[t] to last[t], both included.

    Args:
        q: [B, H, T, K], already scaled.
        k: [B, H, S, K].
        v: [B, H, S, V].
        first: [B, T].
        last: [B, T].

    Returns:
        The output [B, H, T, V], and each query's largest logit [B, H, T], which has no gradient.
    """
    out, peak = _attend(_blocks(q), _blocks(k), _blocks(v), _visible(first, last))
    return _joined(out, q), jax.lax.stop_gradient(_joined(peak, q))


def block_forward(
    q: Array, k: Array, v: Array, q_ids: Array, k_ids: Array, causal: bool
) -> tuple[Array, Array, Array]:
    """Attention to one block of a longer row: the queries' own if `causal`, or else an earlier one.

    The ids [B, T] are positive and never fall along the row. Returns the output, and each query's
    largest logit and log-sum-exp [B, H, T]. Those two are hugely negative if it sees no key.
    """
    visible = _visible_by_ids(q_ids, k_ids, causal)
    (out, peak), (*_, log_total) = _forward(_blocks(q), _blocks(k), _blocks(v), visible)
    return _joined(out, q), _joined(peak, q), _joined(log_total[..., 0], q)


def block_backward(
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
    """This block's share of the gradients of q, k and v, given the results over the whole row."""
    visible = _visible_by_ids(q_ids, k_ids, causal)
    residuals = (*map(_blocks, (q, k, v)), visible, _blocks(out), _blocks(log_total[..., None]))
    d_q, d_k, d_v, _ = _backward(residuals, (_blocks(d_out),))
    return _joined(d_q, q), _joined(d_k, k), _joined(d_v, v)


def _block_size(length: int) -> int:
    return min(length, 128 if target_platform() == "cpu" else 1024)


def _blocks(x: Array, axis: int = 2) -> Array:
    """Cuts the tokens' axis into blocks, which become the leading axis."""
    size = _block_size(x.shape[axis])
    x = pad_to_multiple(x, size, axis)
    return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), axis, 0)


def _joined(x: Array, like: Array) -> Array:
    x = jnp.moveaxis(x, 0, 2)
    return x.reshape(*x.shape[:2], -1, *x.shape[4:])[:, :, : like.shape[2]]


def _visible(first: Array, last: Array) -> tuple[Array, Array]:
    missing = -first.shape[1] % _block_size(first.shape[1])
    first, last = (jnp.pad(x, [(0, 0), (0, missing)], mode="edge") for x in (first, last))
    return _blocks(first, axis=1), _blocks(last, axis=1)


def _visible_by_ids(q_ids: Array, k_ids: Array, causal: bool) -> tuple[Array, Array]:
    first = jax.vmap(jnp.searchsorted)(k_ids, q_ids)
    last = jnp.arange(k_ids.shape[1]) if causal else k_ids.shape[1] - 1
    return _visible(first, jnp.broadcast_to(last, first.shape))


def _over_key_blocks(
    q: Array, k: Array, visible: tuple[Array, Array], update: Callable[..., Any], carry: Any
) -> Any:
    """Folds `update(block, logits, carry)` over the key blocks that a block of queries can see."""
    first, last = (x[:, None, :, None] for x in visible)
    size = k.shape[-2]

    def step(block: Array, carry: Any) -> Any:
        position = block * size + jnp.arange(size)
        logits = matmul(q, k[block].mT, q.dtype)
        seen = (first <= position) & (position <= last)
        return update(block, jnp.where(seen, logits, MASKED), carry)

    # At least one block, so that the totals are above zero even where no key is visible.
    earliest, latest = jnp.minimum(first, last).min(), last.max()
    with repeated("key_blocks", len(k) + 1, of=2):
        return jax.lax.fori_loop(earliest // size, latest // size + 1, step, carry)


@jax.custom_vjp
def _attend(q: Array, k: Array, v: Array, visible: tuple[Array, Array]) -> tuple[Array, Array]:
    """Every argument and result has a leading axis of blocks."""
    return _forward(q, k, v, visible)[0]


def _forward(q: Array, k: Array, v: Array, visible: tuple[Array, Array]) -> tuple[Any, Any]:
    def update(block: Array, logits: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        out, peak, total = carry
        new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
        weights, fade = jnp.exp(logits - new_peak), jnp.exp(peak - new_peak)
        out = out * fade + matmul(weights, v[block], v.dtype)
        return out, new_peak, total * fade + weights.sum(-1, keepdims=True)

    def query_block(arguments: tuple[Any, ...]) -> tuple[Array, ...]:
        q, visible = arguments
        zero = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
        start = (zero * jnp.zeros(v.shape[-1], jnp.float32), zero + MASKED, zero)
        out, peak, total = _over_key_blocks(q, k, visible, update, start)
        return (out / total).astype(v.dtype), peak[..., 0], peak + jnp.log(total)

    out, peak, log_total = jax.lax.map(query_block, (q, visible))
    return (out, peak), (q, k, v, visible, out, log_total)


def _backward(residuals: tuple[Any, ...], cotangents: tuple[Array, ...]) -> tuple[Any, ...]:
    q, k, v, visible, out, log_total = residuals
    dtype = q.dtype

    def query_block(grads: tuple[Array, Array], arguments: tuple[Any, ...]) -> tuple[Any, Array]:
        q, visible, out, log_total, d_out = arguments
        mean = jnp.sum(out.astype(jnp.float32) * d_out, axis=-1, keepdims=True)

        def update(block: Array, logits: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            d_q, d_k, d_v = carry
            weights = jnp.exp(logits - log_total)
            d_logits = weights * (matmul(d_out, v[block].mT, dtype) - mean)
            return (
                d_q + matmul(d_logits, k[block], dtype),
                d_k.at[block].add(matmul(d_logits.mT, q, dtype)),
                d_v.at[block].add(matmul(weights.mT, d_out, dtype)),
            )

        start = (jnp.zeros(q.shape, jnp.float32), *grads)
        d_q, d_k, d_v = _over_key_blocks(q, k, visible, update, start)
        return (d_k, d_v), d_q

    start = (jnp.zeros(k.shape, jnp.float32), jnp.zeros(v.shape, jnp.float32))
    (d_k, d_v), d_q = jax.lax.scan(query_block, start, (q, visible, out, log_total, cotangents[0]))
    return d_q.astype(dtype), d_k.astype(dtype), d_v.astype(dtype), None


_attend.defvjp(_forward, _backward)
