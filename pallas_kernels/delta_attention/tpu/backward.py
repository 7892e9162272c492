"""The backward kernel. It reads what the forward one saved, and recomputes the decay factors."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.arrays import split_for_matmul
from pallas_kernels.delta_attention.inputs import TILE, inverse_length
from pallas_kernels.delta_attention.tpu.blocks import Grid, Inputs, Saved, Unit
from pallas_kernels.delta_attention.tpu.masks import Masks, read_tags
from pallas_kernels.delta_attention.tpu.registers import (
    CHUNK,
    HEAD_SIZE,
    by_head,
    flat,
    halves,
    indices,
    keep,
    matmul,
    operand,
    pad_rows,
    stack_rows,
    sum_rows,
)
from pallas_kernels.delta_attention.tpu.stagger import Stages, stagger, wait_for
from pallas_kernels.delta_attention.tpu.tiles import LIFT, Tiles, make_tiles, running_decay


def _score_gradients(
    x: Tiles,
    seen: list[Array],
    d_p: Array,
    d_n: Array,
    d_readers: Array,
    d_writers: Array,
    dtype: jnp.dtype,
) -> Stages[tuple[Array, ...]]:
    """The gradients of x's queries, keys and columns, with the columns' share as writers apart."""
    by_tile: list[tuple[Array, ...]] = []
    d_seen: Array | None = None
    to_end = 2.0**x.shift
    for rows, columns, step, from_start in reversed(
        list(zip(x.rows, seen, x.steps, x.from_start(), strict=True))
    ):
        d_products = stack_rows([d_p[:, rows], d_n[:, rows]])
        d_rows = halves(matmul(d_products, pad_rows(columns), dtype))
        d_query, d_key = (
            direct + through_state[:, rows] * from_start
            for direct, through_state in zip(d_rows, halves(d_readers), strict=True)
        )
        both = stack_rows([x.queries[:, rows], x.keys[:, rows]])
        later = 0.0 if d_seen is None else d_seen[:, : rows.stop] * step
        d_seen = later + matmul(d_products[:, :, : rows.stop], both, dtype, (1, 1))
        to_end *= step
        by_tile.append((d_query, d_key, d_seen[:, rows], d_writers[:, rows] * to_end))
        if rows.start % (2 * TILE) == 0:
            yield
    return tuple(map(stack_rows, zip(*reversed(by_tile), strict=True)))


def _sum_decay_terms(from_here: Array, before: Array, masks: Masks, dtype: jnp.dtype) -> Array:
    """Row t sums `from_here` over the rest of its document, and `before` over earlier rows."""
    t, s = indices()
    cancelling = [(masks.onward, part) for part in split_for_matmul(from_here, dtype)]
    return sum_rows([*cancelling, (s < t, before)], dtype)


def _unnormalize(d_unit: Array, unit: Array, scale: Array) -> Array:
    return (d_unit - unit * jnp.sum(d_unit * unit, axis=-1, keepdims=True)) * scale


def _from_true_start(saved: Saved, start: Array, dtype: jnp.dtype) -> Saved:
    """Turns what was saved with the transition into what the state `start` [G, K, V] would give."""
    state, transition = halves(saved.state[...])
    written, per_state = jnp.split(saved.written[...], 2, axis=-1)
    return saved._replace(
        state=operand(state + matmul(start, transition, dtype, (1, 1)), dtype),
        written=operand(written + matmul(per_state, start, dtype), dtype),
    )


def backward_kernel(
    refs: Inputs,
    tags_ref: Any,
    saved_refs: Saved,
    d_out_ref: Any,
    d_final_ref: Any,
    grads: Inputs,
    d_state_ref: Any,
    *,
    grid: Grid,
    lower_bound: float,
) -> None:
    """In place of beta's gradient, it gives that of LIFT / beta."""
    dtype = refs.q.dtype
    d_states: dict[Unit, Array] = {}  # Those that a chunk hands to the one before within this step.
    t, s = indices()

    def chain(unit: Unit, masks: Masks) -> Stages[None]:
        saved = Saved(*(ref.at[unit.chunk, unit.heads] for ref in saved_refs))
        rate, bias = (by_head(ref[:, unit.channels]) for ref in (refs.rate, refs.bias))
        biased = keep(masks.real, unit.load(refs.gate) + bias)
        sigmoid = jax.nn.sigmoid(rate * biased)
        decay = running_decay(sigmoid, lower_bound, masks, TILE, dtype)
        yield
        q, k = (keep(masks.real, unit.load(ref).astype(jnp.float32)) for ref in (refs.q, refs.k))
        q_scale, k_scale = inverse_length(q), inverse_length(k)
        q, k = q * q_scale, k * k_scale
        x = make_tiles(q, k, decay, masks, TILE, dtype)
        *seen, at_end = x.seen()
        writers = keep(masks.writes, at_end * 2.0**x.shift)
        if refs.state is not None:
            saved = _from_true_start(saved, refs.state[unit.heads], dtype)
        yield

        is_last = unit.chunk == grid.chunks - 1
        d_state = d_state_ref[unit.heads] if is_last else (yield from wait_for(d_states, unit))
        d_state *= x.remainder
        d_out = keep(masks.real, operand(unit.load(d_out_ref), dtype))
        d_written = matmul(saved.scores[...], d_out, dtype, (1, 1))
        d_written += matmul(writers, d_state, dtype, (2, 2))
        d_writers = keep(masks.writes, matmul(saved.written[...], d_state, dtype))
        yield
        d_v = matmul(saved.solver[...], d_written, dtype, (1, 1))
        unit.store(grads.v, d_v * HEAD_SIZE**-0.5)
        yield
        d_reads = stack_rows([d_out, operand(-d_v, dtype)])
        d_p, d_n = halves(matmul(d_reads, saved.written[...], dtype, (2, 2)))
        d_reads = stack_rows([keep(masks.reads, half) for half in halves(d_reads)])
        d_kept = d_state * keep(masks.reads, x.reach[-1], slice(CHUNK - 1, CHUNK))
        d_state = d_kept + matmul(d_reads, x.readers(), dtype, (1, 1))
        d_readers = matmul(d_reads, saved.state[...], dtype)
        if unit.chunk == 0:
            d_state_ref[unit.heads] = d_state
        yield
        d_states[unit._replace(chunk=unit.chunk - 1)] = d_state

        # The solver is (1 / beta + N)^-1, so 1 / beta acts as the diagonal of N.
        grads.beta[unit.heads, :, unit.tokens] = jnp.sum(keep(t == s, d_n), axis=1, keepdims=True)
        d_p = operand(keep(masks.causal, d_p), dtype)
        d_n = operand(keep(masks.causal & (s < t), d_n), dtype)
        d_queries, d_keys, d_columns, d_stored = yield from _score_gradients(
            x, seen, d_p, d_n, d_readers, d_writers, dtype
        )
        d_q = _unnormalize(d_queries * x.row_factor, q, q_scale * HEAD_SIZE**-0.5)
        d_k_stored = d_stored * x.column_factor
        d_k = d_keys * x.row_factor + d_columns * x.column_factor + d_k_stored
        unit.store(grads.q, d_q)
        unit.store(grads.k, _unnormalize(d_k, k, k_scale * HEAD_SIZE**-0.5))
        # A pair's term enters at its row and leaves at its column. Taken from the rounded operands
        # the two are one number, so they cancel to float32 precision, the diagonal's included.
        queries, keys, columns = (z.astype(dtype) for z in (x.queries, x.keys, x.columns))
        from_here = d_queries * queries + d_keys * keys - d_columns * columns
        d_decay = _sum_decay_terms(from_here, d_k_stored * k, masks, dtype)
        yield
        d_decay += jnp.sum(d_kept * saved.state[...], axis=1, keepdims=True)
        d_logit = keep(masks.real, d_decay * (sigmoid * (1 - sigmoid)))
        factor = lower_bound * HEAD_SIZE**-0.5
        d_gate = d_logit * (factor * rate)
        unit.store(grads.gate, d_gate)
        grads.rate[:, unit.channels] += factor * flat(jnp.sum(d_logit * biased, 1, keepdims=True))
        grads.bias[:, unit.channels] += flat(jnp.sum(d_gate, axis=1, keepdims=True))

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        d_state_ref[...] = d_final_ref[...].mT * (LIFT * HEAD_SIZE**0.5)
        grads.rate[...] = jnp.zeros_like(grads.rate)
        grads.bias[...] = jnp.zeros_like(grads.bias)

    masks = {
        unit.chunk: read_tags(None if tags_ref is None else tags_ref[:, unit.tokens], TILE)
        for unit in grid.units()
        if unit.first == 0
    }
    stagger([chain(unit, masks[unit.chunk]) for unit in grid.units()], grid.delay)

    if grads.state is not None:

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _() -> None:
            grads.state[...] = d_state_ref[...].mT / (LIFT * HEAD_SIZE**0.5)
