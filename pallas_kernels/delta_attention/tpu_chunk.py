"""One chunk of one head on a TPU, forward and backward: the maths of `xla.py` on 128 x 128 arrays.

The decay between tokens s <= t is split into a factor for the row t and one for the column s, so
that the scores are plain matmuls. Each tile of 16 tokens has its own anchor, and the lower bound
keeps the factors inside a tile within 2^±58. Anchors are whole powers of two apart, so moving a
rounded operand from one tile's anchor to the next is exact.

The state is held as [value, key], which makes its decay a broadcast along rows.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.delta_attention.inputs import L2_EPSILON, TILE_DECAY

CHUNK = 128
TILE = 16
HEAD_SIZE = 128
LOG2_E = math.log2(math.e)
CENTRE = math.ceil(TILE_DECAY * LOG2_E / 2)
TILES = [slice(start, start + TILE) for start in range(0, CHUNK, TILE)]


class Masks(NamedTuple):
    """A chunk's document structure, each [C, C]. None stands for all true."""

    causal: Array  # s <= t, in one document.
    real: Array | None = None  # Row t is not padding.
    continues: Array | None = None  # Row t's document began before its tile.
    reads: Array | None = None  # Row t's document owns the incoming state.
    writes: Array | None = None  # Row t's document owns the outgoing state.


class Saved(NamedTuple):
    """What the backward pass keeps of a chunk, each [128, 128] in the inputs' dtype."""

    state: Any
    scores: Any  # P
    solver: Any  # (I + beta N)^-1 beta
    written: Any  # U


class Operands(NamedTuple):
    """Normalised queries and keys with their decay factors, as the matmuls take them."""

    row_factor: Array  # [C, K] float32
    column_factor: Array
    queries: Array  # [C, K], times the row factor
    keys: Array
    columns: Array  # Keys times the column factor.
    steps: list[Array]  # Per tile, [1, K]: the power of two from its anchor to the next.
    reach: list[Array]  # Per tile and for the end, [1, K]: from the chunk's start to its anchor.
    remainder: Array  # [1, K]: the decay from the last anchor to the chunk's end.


class DecayTerms(NamedTuple):
    """The parts of a token's log-decay gradient, by which rows of its document are summed."""

    from_here: Array  # [C, K]: its own row and the later ones.
    before: Array  # [C, K]: the earlier rows, whose writes it decays on their way to the state.
    always: Array  # [1, K]: the incoming state's share of the outgoing one.


def matmul(a: Array, b: Array, contract: tuple[int, int] = (1, 0)) -> Array:
    precision = "highest" if a.dtype == jnp.float32 else None
    dimensions = (((contract[0],), (contract[1],)), ((), ()))
    return jax.lax.dot_general(a, b, dimensions, precision, jnp.float32)


def keep(mask: Array | None, x: Array, rows: slice = slice(None)) -> Array:
    return x if mask is None else jnp.where(mask[rows], x, jnp.zeros_like(x))


def indices(rows: int = CHUNK) -> tuple[Array, Array]:
    shape = (rows, CHUNK)
    t, s = (jax.lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    return t, s


def _inverse_length(x: Array) -> Array:
    return jax.lax.rsqrt(jnp.sum(x * x, axis=1, keepdims=True) + L2_EPSILON)


def _power_of_two(exponent: Array) -> Array:
    """Exact, which the hardware's exp2 does not promise."""
    return jax.lax.bitcast_convert_type((exponent.astype(jnp.int32) + 127) << 23, jnp.float32)


def _operands(q: Array, k: Array, tile_decay: Array, masks: Masks, dtype: jnp.dtype) -> Operands:
    """Takes unit q and k [C, K], and the running log2-decay within each tile and document."""
    exponents, steps = [], []
    reach = [jnp.ones((1, HEAD_SIZE), jnp.float32)]
    remainder = jnp.zeros((1, HEAD_SIZE), jnp.float32)
    for tile in TILES:
        last = slice(tile.stop - 1, tile.stop)
        if masks.continues is None:
            exponents.append(tile_decay[tile] + (remainder + CENTRE))
        else:
            exponents.append(
                tile_decay[tile] + jnp.where(masks.continues[tile], remainder + CENTRE, CENTRE)
            )
        total = tile_decay[last] + keep(masks.continues, remainder, last)
        whole = jnp.floor(total + 0.5)
        remainder = total - whole
        steps.append(_power_of_two(whole))
        reach.append(reach[-1] * steps[-1])
    exponent = jnp.concatenate(exponents)
    rows, columns = jnp.exp2(exponent), jnp.exp2(-exponent)
    products = ((q * rows).astype(dtype), (k * rows).astype(dtype), (k * columns).astype(dtype))
    return Operands(rows, columns, *products, steps, reach, jnp.exp2(remainder))


def _scale(x: Array, power_of_two: Array) -> Array:
    factor = jnp.broadcast_to(power_of_two, (TILE, HEAD_SIZE)).astype(x.dtype)
    return x * jnp.concatenate([factor] * (len(x) // TILE))


def _columns_by_tile(x: Operands) -> list[Array]:
    """For each tile, the keys up to its end as seen from its anchor: [16 (i + 1), K]."""
    seen = [x.columns[TILES[0]]]
    for tile, step in zip(TILES[1:], x.steps, strict=False):
        seen.append(jnp.concatenate([_scale(seen[-1], step), x.columns[tile]]))
    return seen


def _readers(x: Operands) -> Array:
    """Queries above keys, decayed since the chunk's start: [2 C, K]."""
    factors = [reach * 2.0**-CENTRE for reach in x.reach]
    return jnp.concatenate(
        [
            _scale(rows[tile], f)
            for rows in (x.queries, x.keys)
            for tile, f in zip(TILES, factors, strict=False)
        ]
    )


def _pad_rows(x: Array) -> Array:
    if len(x) == CHUNK:
        return x
    return jnp.concatenate([x, jnp.zeros((CHUNK - len(x), x.shape[1]), x.dtype)])


def _fold(x: Array, size: int) -> Array:
    """Lays the diagonal blocks of x [C, C] side by side: [size, C]."""
    block = indices(size)[1] // size
    folded = x[:size]
    for i in range(1, CHUNK // size):
        folded = jnp.where(block == i, x[i * size : (i + 1) * size], folded)
    return folded


def _unfold(x: Array, rows: int = CHUNK) -> Array:
    """Undoes `_fold`, with zeros between the blocks. Fewer `rows` fold into larger blocks."""
    size = len(x)
    if size == rows:
        return x
    block = indices(size)[1] // size % (rows // size)
    return jnp.concatenate([keep(block == i, x) for i in range(rows // size)])


def _solver(n: Array, beta: Array, dtype: jnp.dtype) -> Array:
    """Returns (I + beta N)^-1 beta, by merging diagonal blocks. Only N's lower triangle is read.

    While the blocks are small they lie side by side, so that the matmuls have few rows.
    """
    t, s = indices(TILE)
    s %= TILE
    pairs = -_fold(n, TILE) * (beta * jnp.roll(beta, -1, axis=1))
    solver = jnp.where(t == s, beta, keep((t == s + 1) & (t % 2 == 1), pairs))
    for half in (2, 4, 8, 16, 32, 64):
        size = max(2 * half, TILE)
        t, s = indices(size)
        s %= size
        between = keep((s < t) & (half <= t ^ s) & (t ^ s < 2 * half), _fold(n, size))
        weights = _unfold(solver.astype(dtype))
        if half < TILE:
            right = matmul(between.astype(dtype), weights)
            solver -= matmul(solver.astype(dtype), _unfold(right.astype(dtype)))
        else:
            upper, lower = jnp.split(_unfold(solver, size), 2)
            right = matmul(between[half:].astype(dtype), weights).astype(dtype)
            right = _unfold(jnp.concatenate([jnp.zeros_like(right), right]))
            solver = jnp.concatenate([upper, lower - matmul(lower.astype(dtype), right)])
    return solver.astype(dtype)


def forward(
    q: Array, k: Array, v: Array, tile_decay: Array, beta: Array, state: Array, masks: Masks
) -> tuple[Array, Array, Saved]:
    """Takes beta as [1, C]. Returns the output, the next state, and what `backward` needs."""
    dtype = q.dtype
    q, k = q.astype(jnp.float32), k.astype(jnp.float32)
    x = _operands(
        q * (_inverse_length(q) * HEAD_SIZE**-0.5), k * _inverse_length(k), tile_decay, masks, dtype
    )
    columns = _columns_by_tile(x)
    products = [
        matmul(jnp.concatenate([x.queries[tile], x.keys[tile]]), _pad_rows(seen), (1, 1))
        for tile, seen in zip(TILES, columns, strict=True)
    ]
    scores = keep(masks.causal, jnp.concatenate([p[:TILE] for p in products])).astype(dtype)
    n = jnp.concatenate([p[TILE:] for p in products])
    solver = _solver(n if masks.real is None else keep(masks.causal, n), beta, dtype)

    rounded = state.astype(dtype)
    recalled, predicted = jnp.split(matmul(_readers(x), rounded, (1, 1)), 2)
    surprise = v.astype(jnp.float32) - keep(masks.reads, predicted)
    written = matmul(solver, surprise.astype(dtype)).astype(dtype)
    out = keep(masks.reads, recalled) + matmul(scores, written)
    writers = keep(masks.writes, _scale(columns[-1], x.steps[-1] * 2.0**CENTRE))
    kept = keep(masks.reads, x.reach[-1], slice(CHUNK - 1, CHUNK))
    state = (state * kept + matmul(written, writers, (0, 0))) * x.remainder
    return out, state, Saved(rounded, scores, solver, written)


def backward(
    q: Array, k: Array, tile_decay: Array, saved: Saved, d_out: Array, d_state: Array, masks: Masks
) -> tuple[Any, ...]:
    """Returns the gradients of q, k, v, the log-decay, 1 / beta and the incoming state."""
    dtype = q.dtype
    q, k = q.astype(jnp.float32), k.astype(jnp.float32)
    q_scale, k_scale = _inverse_length(q), _inverse_length(k)
    q, k = q * q_scale, k * k_scale
    x = _operands(q * HEAD_SIZE**-0.5, k, tile_decay, masks, dtype)
    columns = _columns_by_tile(x)
    to_end = x.steps[-1] * 2.0**CENTRE
    writers = keep(masks.writes, _scale(columns[-1], to_end))
    kept = keep(masks.reads, x.reach[-1], slice(CHUNK - 1, CHUNK))

    d_state = d_state * x.remainder
    d_rounded = d_state.astype(dtype)
    d_written = matmul(saved.scores, d_out, (0, 0)) + matmul(writers, d_rounded, (1, 1))
    d_v = matmul(saved.solver, d_written.astype(dtype), (0, 0))
    d_reads = jnp.concatenate([d_out, (-d_v).astype(dtype)])
    d_p, d_n = jnp.split(matmul(d_reads, saved.written, (1, 1)), 2)
    t, s = indices()
    # The solver is (1 / beta + N)^-1, so 1 / beta acts as the diagonal of N.
    d_inverse_beta = jnp.sum(keep(t == s, d_n), axis=0, keepdims=True)
    d_p, d_n = (
        keep(masks.causal, d_p).astype(dtype),
        keep(masks.causal & (s < t), d_n).astype(dtype),
    )
    d_reads = jnp.concatenate([keep(masks.reads, half) for half in jnp.split(d_reads, 2)])
    d_readers = jnp.split(matmul(d_reads, saved.state), 2)
    d_writers = keep(masks.writes, matmul(saved.written, d_rounded))

    by_tile = []
    d_seen: Any = 0.0
    for i, tile in reversed(list(enumerate(TILES))):
        d_products = jnp.concatenate([d_p[tile], d_n[tile]])
        d_rows = matmul(d_products, _pad_rows(columns[i]))
        from_start = x.reach[i] * 2.0**-CENTRE
        d_query = d_rows[:TILE] + d_readers[0][tile] * from_start
        d_key = d_rows[TILE:] + d_readers[1][tile] * from_start
        rows = jnp.concatenate([x.queries[tile], x.keys[tile]])
        d_seen += matmul(d_products[:, : tile.stop], rows, (0, 0))
        by_tile.append((d_query, d_key, d_seen[tile], d_writers[tile] * to_end))
        if i:
            d_seen = d_seen[: tile.start] * x.steps[i - 1]
            to_end *= x.steps[i - 1]
    d_queries, d_keys, d_columns, d_stored = map(
        jnp.concatenate, zip(*reversed(by_tile), strict=True)
    )

    # A pair's term enters at its row and leaves at its column. Using the rounded operands makes
    # the two the same number, so they cancel to float32 precision even in bfloat16.
    d_kept = d_state * kept
    d_decay = DecayTerms(
        d_queries * x.queries + d_keys * x.keys - d_columns * x.columns,
        d_writers * writers,
        jnp.sum(d_kept * saved.state, axis=0, keepdims=True),
    )
    d_columns += d_stored

    def unnormalize(d_unit: Array, unit: Array, scale: Array) -> Array:
        return (d_unit - unit * jnp.sum(d_unit * unit, axis=1, keepdims=True)) * scale

    d_q = unnormalize(d_queries * x.row_factor, q, q_scale * HEAD_SIZE**-0.5)
    d_k = unnormalize(d_keys * x.row_factor + d_columns * x.column_factor, k, k_scale)
    return d_q, d_k, d_v, d_decay, d_inverse_beta, d_kept + matmul(d_reads, _readers(x), (0, 0))
