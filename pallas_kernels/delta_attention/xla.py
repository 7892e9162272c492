"""KDA in chunks, in plain JAX. It takes any head size and any decay, bounded or not.

For one chunk of tokens as rows, an incoming state S, and G the running sum of the log-decay:

    P[t, s] = q_t . (k_s exp(G_t - G_s))  for s <= t     N[t, s]: the same with k_t, for s < t
    U = (I + beta N)^-1 beta (V - (K exp G) S)           what each token writes
    O = (Q exp G) S + P U                                S' = exp(G_last) S + (K exp(G_last - G))' U
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.arrays import matmul, pad_to_multiple, round_to
from pallas_kernels.delta_attention.inputs import (
    TILE_DECAY,
    activate,
    clear_padding,
    documents_by_chunk,
)
from pallas_kernels.devices import target_platform
from pallas_kernels.recomputation import kept_from

_exact_matmul = functools.partial(jnp.matmul, precision="highest")


def _level(size: int, half: int) -> np.ndarray:
    """Marks the pairs s < t that lie in the two halves of an aligned block of 2 * half tokens."""
    t, s = np.indices((size, size))
    return (s < t) & (half <= t ^ s) & (t ^ s < 2 * half)


def _powers_of_two(start: int, stop: int) -> list[int]:
    return [1 << n for n in range(start.bit_length() - 1, stop.bit_length() - 1)]


@jax.custom_jvp
def _invert_unit_lower(a: Array) -> Array:
    """Returns (I + a)^-1 for strictly lower-triangular a [..., C, C].

    It merges ever larger diagonal blocks. A power series would take fewer matmuls, but on a run of
    similar keys its terms grow huge before they cancel.
    """
    size = a.shape[-1]
    inverse = jnp.eye(size, dtype=a.dtype) - jnp.where(_level(size, 1), a, 0)
    for half in _powers_of_two(2, size):
        between = jnp.where(_level(size, half), a, 0)
        inverse -= _exact_matmul(inverse, _exact_matmul(between, inverse))
    return inverse


@_invert_unit_lower.defjvp
def _invert_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _invert_unit_lower(*primals)
    return inverse, -_exact_matmul(inverse, _exact_matmul(*tangents, inverse))


def _sum_decay(terms: Array | np.ndarray, log_decay: Array, dtype: jnp.dtype) -> Array:
    """Row t sums log_decay [..., C, K] over the tokens that terms[t] marks.

    Exponents are summed directly: differences of running sums would lose the small ones.
    """
    # With one `terms` for the whole batch, XLA would transpose the decays, which costs more.
    terms = jnp.broadcast_to(terms, (*log_decay.shape[:-1], terms.shape[-1]))
    if dtype == jnp.bfloat16 and target_platform() != "cpu":
        return _sum_in_two_passes(terms, log_decay)
    return _exact_matmul(terms.astype(log_decay.dtype), log_decay)


@jax.custom_vjp
def _sum_in_two_passes(terms: Array, x: Array) -> Array:
    """The terms are 0 or 1, so only x needs more bits than bfloat16 has. Two parts hold 16 of them,
    where a product in float32 would take six passes of the matrix unit."""
    high = round_to(x, jnp.dtype(jnp.bfloat16))
    return matmul(terms, high, high.dtype) + matmul(terms, x - high, high.dtype)


_sum_in_two_passes.defvjp(
    lambda terms, x: (_sum_in_two_passes(terms, x), terms),
    lambda terms, d_sums: (None, _sum_in_two_passes(terms.mT, d_sums)),
)


def _tile_size(chunk: int, lower_bound: float | None) -> int:
    """The most tokens whose decay can be split into a row factor and a column factor."""
    if lower_bound is None:
        return 1
    sizes = _powers_of_two(2, 2 * chunk)
    return max((size for size in sizes if size * -lower_bound <= TILE_DECAY), default=1)


def _product_forward(
    q: Array, k: Array, row_exponent: Array, column_exponent: Array, dtype: jnp.dtype
) -> tuple[Array, tuple[Array, ...]]:
    row_factor, column_factor = jnp.exp(row_exponent), jnp.exp(column_exponent)
    rows = round_to(jnp.concatenate([q * row_factor, k * row_factor], axis=-2), dtype)
    columns = round_to(k * column_factor, dtype)
    return matmul(rows, columns.mT, dtype), (rows, columns, row_factor, column_factor)


def _product_backward(
    dtype: jnp.dtype, residuals: tuple[Array, ...], d_product: Array
) -> tuple[Array, ...]:
    """A pair's term enters the decay's gradient at its row and leaves at its column.

    Taken from the rounded operands, the two are one number and cancel. Autodiff's would not.
    """
    rows, columns, row_factor, column_factor = residuals
    d_rows, d_columns = matmul(d_product, columns, dtype), matmul(d_product.mT, rows, dtype)
    d_q, d_k = jnp.split(d_rows, 2, axis=-2)
    return (
        d_q * row_factor,
        d_k * row_factor + d_columns * column_factor,
        jnp.add(*jnp.split(d_rows * rows, 2, axis=-2)),
        d_columns * columns,
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _product(
    q: Array, k: Array, row_exponent: Array, column_exponent: Array, dtype: jnp.dtype
) -> Array:
    """Decayed queries above decayed keys, times the keys as columns: [..., 2 C, C]."""
    return _product_forward(q, k, row_exponent, column_exponent, dtype)[0]


_product.defvjp(_product_forward, _product_backward)


def _scores(
    q: Array, k: Array, log_decay: Array, same: Array, lower_bound: float | None, dtype: jnp.dtype
) -> tuple[Array, Array]:
    """Returns P and N, each [..., C, C]. `same` marks the pairs in one document."""
    chunk = q.shape[-2]
    t, s = np.indices((chunk, chunk))

    def product(row_exponent: Array, column_exponent: Array, pairs: np.ndarray) -> Array:
        both = _product(q, k, row_exponent, column_exponent, dtype)
        return jnp.where(jnp.concatenate([same & pairs] * 2, axis=-2), both, 0)

    parts = []
    tile = _tile_size(chunk, lower_bound)
    if lower_bound is not None and tile > 1:
        # A constant centres the factors. Anchoring them on the tile's middle token would let
        # rounding carry later gates into earlier outputs.
        inside = t // tile == s // tile
        exponent = _sum_decay(same & inside & (s <= t), log_decay, dtype) - lower_bound * tile / 2
        parts.append(product(exponent, -exponent, inside & (s < t)))
    for half in _powers_of_two(tile, chunk):
        # Anchored on the border between two halves, neither factor exceeds 1, whatever the decay.
        towards_border = (t // half == s // half) & np.where(t // half % 2, s <= t, s > t)
        exponent = _sum_decay(towards_border, log_decay, dtype)
        parts.append(product(exponent, exponent, _level(chunk, half)))
    p, n = jnp.split(functools.reduce(jnp.add, parts), 2, axis=-2)
    # The diagonal has no decay. Apart, it adds no cancelling terms to the decay's gradient.
    return jnp.where(t == s, jnp.sum(q * k, axis=-1, keepdims=True), p), n


def chunked_kda(
    q: Array,
    k: Array,
    v: Array,
    gate: Array,
    beta: Array,
    a_log: Array,
    dt_bias: Array,
    state: Array,
    segment_ids: Array | None,
    lower_bound: float | None,
    chunk: int,
) -> tuple[Array, Array]:
    """See `pallas_kernels.kda`. `chunk` is a power of two."""
    batch, length, heads, _ = q.shape
    dtype = q.dtype
    if segment_ids is None:
        segment_ids = jnp.ones((batch, length), jnp.int32)
    t, s = np.indices((chunk, chunk))

    def step(state: Array, tokens: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, gate, beta, real, document = tokens  # [B, H or 1, C, D or 1]
        q, k, log_decay = activate(q, k, gate, a_log[:, None, None], dt_bias[:, None], lower_bound)
        log_decay = jnp.where(real, log_decay, 0)
        p, n = _scores(q, k, log_decay, document == document.mT, lower_bound, dtype)
        since_start = jnp.where(document == 0, jnp.exp(_sum_decay(s <= t, log_decay, dtype)), 0)
        survives = document == document[..., -1:, :]
        until_end = jnp.where(survives, jnp.exp(_sum_decay(s > t, log_decay, dtype)), 0)

        readers = jnp.concatenate([q * since_start, k * since_start], axis=-2)
        recalled, predicted = jnp.split(matmul(readers, state, dtype), 2, axis=-2)
        written = matmul(_invert_unit_lower(beta * n), beta * (v - predicted), dtype)
        out = recalled + matmul(p, written, dtype)
        state = state * since_start[..., -1, :, None] + matmul((k * until_end).mT, written, dtype)
        return state, jnp.where(real, out, 0).astype(v.dtype)

    def split(x: Array) -> Array:
        """[B, T, H, D] -> [T / C, B, H, C, D]."""
        x = pad_to_multiple(x, chunk)
        return x.reshape(batch, -1, chunk, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    document = documents_by_chunk(pad_to_multiple(segment_ids, chunk), chunk).reshape(
        batch, -1, 1, 1
    )
    tokens = [clear_padding(x, segment_ids) for x in (q, k, v, gate, beta[..., None])]
    chunks = tuple(map(split, [*tokens, segment_ids[..., None, None] != 0, document]))
    state = state.astype(jnp.promote_types(dtype, jnp.float32))
    # If each chunk's first state and the output are kept, the backward pass skips this scan.
    recomputed = jax.checkpoint(step, prevent_cse=False)
    state, out = jax.lax.scan(lambda x, y: recomputed(kept_from("matmuls", x), y), state, chunks)
    out = kept_from("matmuls", out)
    return out.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, v.shape[-1])[:, :length], state
