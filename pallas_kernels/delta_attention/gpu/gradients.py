"""The backward kernel that is parallel over chunks."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.arrays import split_for_matmul
from pallas_kernels.delta_attention.gpu.chunk import (
    Level,
    Tokens,
    indices,
    inverse_length,
    keep,
    matmul,
    over_levels,
    read_channels,
    read_tags,
    state_factors,
)
from pallas_kernels.delta_attention.gpu.scan import Trace


def gradients_kernel(
    refs: Tokens,
    tags_ref: Any,
    trace: Trace,
    d_state_ref: Any,
    d_out_ref: Any,
    d_v_ref: Any,
    grads: Tokens,
    *,
    lower_bound: float,
    channels: int,
) -> None:
    """Gives the gradients of the normalised q and k, of 1 / beta, and of the rest as they are."""
    dtype, size = refs.q.dtype, refs.q.shape[1]
    documents = read_tags(tags_ref[...])
    scales = (inverse_length(refs.q, documents) * size**-0.5, inverse_length(refs.k, documents))
    t, s = indices()
    d_out, d_v, written = keep(documents.real, d_out_ref[...]), d_v_ref[...], trace.written[...]
    d_p, d_n = matmul(d_out, written, dtype), -matmul(d_v, written, dtype)
    # The solver is (1 / beta + N)^-1, so 1 / beta acts as the diagonal of N.
    grads.beta[...] = jnp.sum(keep(t == s, d_n), axis=1)
    # P's diagonal has no decay. Apart, it adds no cancelling terms to the decay's gradient.
    d_diagonal = jnp.sum(keep(t == s, d_p), axis=1)[:, None]
    d_p, d_n = d_p.astype(dtype), d_n.astype(dtype)

    def spread(terms: Array, d_exponent: Array) -> Array:
        """Hands each row's gradient to the decays that it summed."""
        return matmul(terms.astype(jnp.float32), d_exponent, dtype, (0, 0))

    @pl.loop(0, size // channels)
    def _(i: Array) -> None:
        block = pl.ds(i * channels, channels)
        x = read_channels(refs, block, scales, documents, lower_bound)
        since_start, until_end, kept = state_factors(x, documents, dtype)
        state, d_state = trace.states[:, block], d_state_ref[:, block]
        d_q = matmul(d_out, state, dtype) * since_start
        d_k = -matmul(d_v, state, dtype) * since_start
        d_writers = matmul(written, d_state, dtype, (0, 0)) * until_end
        d_decay = spread(s <= t, d_q * x.q + d_k * x.k) + spread(s > t, d_writers * x.k)
        d_decay += (kept * jnp.sum(state.astype(jnp.float32) * d_state, axis=0))[None]
        d_q += d_diagonal * x.k
        d_k += d_diagonal * x.q + d_writers

        def add_level(each: Level, sums: Any) -> tuple[Array, Array, Array]:
            d_q, d_k, d_decay = sums
            factors = (x.q * each.rows, x.k * each.rows, x.k * each.columns)
            queries, keys, others = (z.astype(dtype) for z in factors)
            own_p, own_n = keep(each.pairs, d_p), keep(each.pairs, d_n)
            d_queries, d_keys = matmul(own_p, others, dtype), matmul(own_n, others, dtype)
            d_others = matmul(own_p, queries, dtype, (0, 0)) + matmul(own_n, keys, dtype, (0, 0))
            # Inside a tile, a pair's term enters at its row and leaves at its column. From the
            # rounded operands the two are one number, and in two parts they cancel to 16 bits.
            d_exponent = d_queries * queries + d_keys * keys + each.sign * d_others * others
            for part in split_for_matmul(d_exponent, dtype):
                d_decay += spread(each.terms, part)
            d_k += d_keys * each.rows + d_others * each.columns
            return d_q + d_queries * each.rows, d_k, d_decay

        d_q, d_k, d_decay = over_levels(add_level, (d_q, d_k, d_decay), x, documents, dtype)
        d_logit = d_decay * (lower_bound * x.sigmoid * (1 - x.sigmoid))
        d_gate = d_logit * refs.rate[block][None]
        grads.q[:, block] = d_q.astype(dtype)
        grads.k[:, block] = d_k.astype(dtype)
        grads.gate[:, block] = d_gate.astype(grads.gate.dtype)
        grads.rate[block] = jnp.sum(d_logit * x.biased, axis=0)
        grads.bias[block] = jnp.sum(d_gate, axis=0)
