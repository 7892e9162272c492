"""The forward kernel that is parallel over chunks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.delta_attention.gpu.chunk import (
    CHUNK,
    Level,
    Tokens,
    indices,
    inverse_length,
    keep,
    level,
    matmul,
    over_levels,
    read_channels,
    read_tags,
    state_factors,
)
from pallas_kernels.delta_attention.inputs import Prepared


def _solve(n: Array, beta: Array, dtype: jnp.dtype) -> Array:
    """Returns (I + beta N)^-1 beta, by merging ever larger diagonal blocks."""
    t, s = indices()
    solver = jnp.where(t == s, beta[None], keep(level(1), -n * beta[:, None] * beta[None]))
    for half in (2, 4, 8, 16, 32):
        solver -= matmul(matmul(solver, keep(level(half), n), dtype), solver, dtype)
    return solver


def prepare_kernel(
    refs: Tokens, tags_ref: Any, out: Prepared, *, lower_bound: float, channels: int
) -> None:
    dtype, size = refs.q.dtype, refs.q.shape[1]
    documents = read_tags(tags_ref[...])
    scales = (inverse_length(refs.q, documents) * size**-0.5, inverse_length(refs.k, documents))

    def add_channels(i: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        scores, n, diagonal = sums
        block = pl.ds(i * channels, channels)
        x = read_channels(refs, block, scales, documents, lower_bound)
        since_start, until_end, out.kept[block] = state_factors(x, documents, dtype)
        out.queries[:, block] = (x.q * since_start).astype(dtype)
        out.keys[:, block] = (x.k * since_start).astype(dtype)
        out.writers[:, block] = (x.k * until_end).astype(dtype)

        def add_level(each: Level, sums: list[Array]) -> list[Array]:
            products = (
                matmul(z * each.rows, x.k * each.columns, dtype, (1, 1)) for z in (x.q, x.k)
            )
            return [total + keep(each.pairs, z) for total, z in zip(sums, products, strict=True)]

        scores, n = over_levels(add_level, [scores, n], x, documents, dtype)
        return scores, n, diagonal + jnp.sum(x.q * x.k, axis=1)

    zeros = jnp.zeros((CHUNK, CHUNK), jnp.float32)
    start = (zeros, zeros, jnp.zeros(CHUNK, jnp.float32))
    scores, n, diagonal = jax.lax.fori_loop(0, size // channels, add_channels, start)
    t, s = indices()
    out.scores[...] = jnp.where(t == s, diagonal[:, None], scores).astype(dtype)
    out.solver[...] = _solve(n, refs.beta[...], dtype).astype(dtype)
