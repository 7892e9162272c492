"""A softmax that takes its keys a block at a time. The kernel and the XLA path share it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import precision
from pallas_kernels.softmax_attention.ranges import MASKED


class Partial(NamedTuple):
    out: Array  # [N, V], not yet divided by `total`.
    peak: Array  # [N, 1]
    total: Array  # [N, 1]


def nothing_seen(queries: int, value_size: int) -> Partial:
    zero = jnp.zeros((queries, 1), jnp.float32)
    return Partial(jnp.zeros((queries, value_size), jnp.float32), zero + MASKED, zero)


def add_block(
    so_far: Partial,
    q: Array,
    bits: Array,
    visible: Array,
    written: Array,
    entries_first: bool = False,
) -> Partial:
    """Takes in entries [S, W]. Each of q [N, W] sees `visible` [N, 1], and none past `written`."""

    def dot(a: Array, b: Array, axis: int) -> Array:
        contracted = (((1,), (axis,)), ((), ()))
        return jax.lax.dot_general(a, b, contracted, precision(q.dtype), jnp.float32)

    # A weight of zero would not clear a stale NaN.
    is_written = jax.lax.broadcasted_iota(jnp.int32, bits.shape, 0) < written
    entries = jax.lax.bitcast_convert_type(bits, q.dtype).astype(jnp.float32)
    entries = jnp.where(is_written, entries, 0).astype(q.dtype)
    if entries_first:
        logits = jax.lax.optimization_barrier(dot(entries, jax.lax.optimization_barrier(q.T), 0)).T
    else:
        logits = dot(q, entries, 1)
    seen = jax.lax.broadcasted_iota(jnp.int32, logits.shape, 1) < visible
    peak = jnp.maximum(so_far.peak, jnp.where(seen, logits, MASKED).max(1, keepdims=True))
    weights, fade = jnp.where(seen, jnp.exp(logits - peak), 0), jnp.exp(so_far.peak - peak)
    values = dot(weights.astype(q.dtype), entries[:, : so_far.out.shape[1]], 0)
    total = so_far.total * fade + weights.sum(1, keepdims=True)
    return Partial(so_far.out * fade + values, peak, total)


def finished(so_far: Partial) -> tuple[Array, Array]:
    """The output [N, V], and the log of the denominator [N, 1]."""
    total = jnp.maximum(so_far.total, 1)  # The peak's own weight is 1, if there is any key.
    return so_far.out / total, so_far.peak + jnp.log(total)
