"""The forward kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.arrays import lane_groups
from pallas_kernels.delta_attention.inputs import TILE, inverse_length
from pallas_kernels.delta_attention.tpu.blocks import Grid, Inputs, Saved, Unit
from pallas_kernels.delta_attention.tpu.masks import Masks, read_tags
from pallas_kernels.delta_attention.tpu.registers import (
    CHUNK,
    HEAD_SIZE,
    by_head,
    halves,
    indices,
    keep,
    matmul,
    operand,
    pad_rows,
    stack_rows,
)
from pallas_kernels.delta_attention.tpu.solver import solve
from pallas_kernels.delta_attention.tpu.stagger import Stages, stagger, wait_for
from pallas_kernels.delta_attention.tpu.tiles import (
    LIFT,
    WIDE_TILE,
    make_tiles,
    running_decay,
)


def forward_kernel(
    refs: Inputs,
    tags_ref: Any,
    out_refs: list[Any],
    final_ref: Any,
    saved_refs: Saved | None,
    state_ref: Any,
    *,
    grid: Grid,
    lower_bound: float,
) -> None:
    """A second output asks for the transition too: see `call_forward`."""
    dtype, transition = refs.q.dtype, len(out_refs) == 2
    tile = WIDE_TILE if dtype == jnp.bfloat16 else TILE
    states: dict[Unit, Array] = {}  # Those that a chunk hands to the next within this step.

    def chain(unit: Unit, masks: Masks) -> Stages[None]:
        rate, bias = (by_head(ref[:, unit.channels]) for ref in (refs.rate, refs.bias))
        sigmoid = jax.nn.sigmoid(rate * (unit.load(refs.gate) + bias))
        decay = running_decay(sigmoid, lower_bound, masks, tile, dtype)
        yield
        q, k = (keep(masks.real, unit.load(ref).astype(jnp.float32)) for ref in (refs.q, refs.k))
        q, k = q * inverse_length(q), k * inverse_length(k)
        x = make_tiles(q, k, decay, masks, tile, dtype)
        *seen, at_end = x.seen()
        yield
        products = []
        for rows, columns in zip(x.rows, seen, strict=True):
            both = stack_rows([x.queries[:, rows], x.keys[:, rows]])
            products.append(halves(matmul(both, pad_rows(columns), dtype, (2, 2))))
        yield
        scores, n = map(stack_rows, zip(*products, strict=True))
        scores = operand(keep(masks.causal, scores), dtype)
        n = n if masks.real is None else keep(masks.causal, n)
        solver = yield from solve(n, refs.beta[unit.heads, :, unit.tokens] / LIFT, dtype)

        state = (yield from wait_for(states, unit)) if unit.chunk else state_ref[unit.heads]
        incoming = operand(state, dtype)
        recalled, predicted = halves(matmul(x.readers(), incoming, dtype, (2, 2)))
        yield
        values = unit.load(refs.v)
        if transition:
            values = jnp.concatenate([values, jnp.zeros_like(values)], axis=-1)
        surprise = keep(masks.real, values - keep(masks.reads, predicted))
        written = operand(matmul(solver, surprise, dtype), dtype)
        yield
        writers = keep(masks.writes, at_end * 2.0**x.shift)
        kept = keep(masks.reads, x.reach[-1], slice(CHUNK - 1, CHUNK))
        state = (state * kept + matmul(written, writers, dtype, (1, 1))) * x.remainder
        out = keep(masks.reads, recalled) + matmul(scores, written, dtype)
        for ref, part in zip(out_refs, lane_groups(out), strict=True):
            unit.store(ref, out[..., part] * HEAD_SIZE**-0.5)
        for ref, value in zip(saved_refs or (), (incoming, scores, solver, written), strict=False):
            ref[unit.chunk, unit.heads] = value.astype(dtype)
        if unit.chunk == grid.chunks - 1:
            state_ref[unit.heads] = state
        yield
        states[unit._replace(chunk=unit.chunk + 1)] = state

    row, head_block = pl.program_id(0), pl.program_id(1)

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        empty = refs.state is None
        state_ref[...] = jnp.zeros_like(state_ref) if empty else refs.state[...].mT / LIFT
        if transition:
            identity = jnp.where(jnp.equal(*indices()), 1 / LIFT, 0.0)
            state_ref[:, HEAD_SIZE:] = jnp.broadcast_to(identity, (grid.heads, *identity.shape))

    masks = {
        unit.chunk: read_tags(None if tags_ref is None else tags_ref[:, unit.tokens], tile)
        for unit in grid.units()
        if unit.first == 0
    }
    stagger([chain(unit, masks[unit.chunk]) for unit in grid.units()], grid.delay)

    @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
    def _() -> None:
        state_ref[...] = (state_ref[...] if transition else state_ref[...].mT) * LIFT
        heads = pl.ds(head_block * grid.heads, grid.heads)
        pltpu.sync_copy(state_ref, final_ref.at[row, heads])
