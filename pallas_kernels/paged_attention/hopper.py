"""Paged attention for NVIDIA's Hopper, in Mosaic GPU. The host does not wait on its loop.

A program takes 64 queries through a share of their row's entries, and XLA merges the shares. Each
of its two warpgroups finds the same weights, and sums half of the values' channels.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from pallas_kernels import hopper
from pallas_kernels.arrays import ceil_div, pad_to_multiple
from pallas_kernels.devices import Interpret
from pallas_kernels.hopper import ROW_UNIT, SIDE, Index, Ref, block, place, spread, tiles
from pallas_kernels.softmax_attention.hopper import Softmax
from pallas_kernels.softmax_attention.ranges import MASKED

SLOTS = 2
WIDEST = 576  # The queries and two blocks of entries then fill the shared memory.
SHORTEST_SHARE = 4  # In blocks. A shorter one's partial result would be more bytes than it reads.


def unsupported(width: int, value_size: int, dtype: Any, page_size: int = SIDE) -> str | None:
    if width % SIDE or width > WIDEST or value_size % (2 * SIDE):
        wanted = f"entries of up to {WIDEST} channels in {SIDE}s, with values in {2 * SIDE}s"
        return f"the Hopper kernel needs {wanted}, not {width} and {value_size}"
    if page_size % ROW_UNIT:
        return f"the Hopper kernel needs pages of a multiple of {ROW_UNIT} tokens, not {page_size}"
    return None if dtype == jnp.bfloat16 else f"the Hopper kernel needs bfloat16, not {dtype}"


def _piece_size(pool: Any) -> int:
    """A block of entries is copied in pieces, each of which lies in one page."""
    return math.gcd(pool.shape[2], SIDE)


def _kernel(*refs: Ref, queries: Ref, slots: Ref, first: Ref, arrived: Ref, met: Ref) -> None:
    q, pool, layer, pages, visible, longest, out, log_totals = refs
    row, share, own = place("row"), place("share"), place("warpgroup")
    rows, written = block(place("block")), longest[row, place("block")]
    blocks = jax.lax.div(written + SIDE - 1, SIDE)
    each = jax.lax.div(blocks + out.shape[1] - 1, out.shape[1])
    piece, channels = _piece_size(pool), block(own, out.shape[3] // 2)
    seen = hopper.load_vector(visible.at[row, rows], 0)

    def copies(step: Index, slot: Index) -> hopper.Copies:
        found = []
        for part in range(SIDE // piece):
            # Past the row's end it takes the last piece again, since the table may end there.
            token = jnp.minimum((share * each + step) * SIDE + part * piece, written - 1)
            page, offset = jax.lax.div(token, pool.shape[2]), jax.lax.rem(token, pool.shape[2])
            source = pool.at[layer[0], pages[row, page], block(jax.lax.div(offset, piece), piece)]
            found.append((source, slots.at[slot, block(part, piece)]))
        return found

    def add(step: Array, slot: Array, so_far: Softmax) -> Softmax:
        start, entries = (share * each + step) * SIDE, slots.at[slot]
        logits = hopper.product((queries, entries.T))
        is_seen = hopper.indices(logits.shape, 1) < spread(seen - start, logits.shape, 0)

        @pl.when(start + SIDE > written)
        def _() -> None:  # A weight of zero would not clear a stale NaN.
            hopper.meet(met)
            values = entries.at[:, channels]
            hopper.clear_rows(values, lambda shape: hopper.indices(shape, 0) < written - start)

        return so_far.add(jnp.where(is_seen, logits, MASKED), entries.at[:, channels])

    hopper.fetch_for_both([(q.at[row, rows], queries)], first)
    steps = jnp.minimum(each, blocks - share * each)
    softmax = hopper.pipelined(steps, copies, add, Softmax.empty(channels.size), arrived, met)
    # Where a query sees nothing, its weights were all equal, and not 0.
    total = jnp.maximum(softmax.total, 1)
    scale = (softmax.peak > MASKED).astype(jnp.float32) / total
    hopper.store(out.at[row, share, rows, channels], hopper.scale_rows(softmax.sums, scale))
    log_total = softmax.peak + jnp.log(total)
    pl.when(own == 0)(lambda: hopper.store(log_totals.at[row, share, rows], log_total))


@functools.partial(jax.jit, static_argnums=(5, 6))
def attend(
    q: Array,
    pool: Array,
    layer: Array,
    pages: Array,
    visible: Array,
    value_size: int,
    interpret: Interpret,
) -> tuple[Array, Array]:
    """See `paged_attention`."""
    (rows, count, width), most = q.shape, pages.shape[1] * pool.shape[2]
    visible = jnp.minimum(visible, most).astype(jnp.int32)  # Beyond is the next row's table.
    q, visible = pad_to_multiple(q, SIDE), pad_to_multiple(visible, SIDE)
    blocks = ceil_div(count, SIDE)
    shares = max(min(hopper.MULTIPROCESSORS // (rows * blocks), most // SIDE // SHORTEST_SHARE), 1)
    by_query = (rows, shares, blocks * SIDE)
    results = [ShapeDtypeStruct(x, jnp.float32) for x in ((*by_query, value_size), by_query)]
    scratch = {
        "queries": tiles(SIDE, width),
        "slots": tiles(SLOTS, SIDE, width),
        "first": hopper.barrier(1),
        "arrived": hopper.barrier(SIDE // _piece_size(pool), SLOTS),
        "met": hopper.barrier(2),
    }
    grid = {"row": rows, "share": shares, "block": blocks}
    call = hopper.launch(
        _kernel, "paged_attention", results, scratch, grid, interpret, warpgroups=2
    )
    entries, layer = jax.lax.bitcast_convert_type(pool, q.dtype), jnp.int32(layer).reshape(1)
    longest = visible.reshape(rows, blocks, SIDE).max(2)
    outs, log_totals = (x[:, :, :count] for x in call(q, entries, layer, pages, visible, longest))
    weights = jax.nn.softmax(log_totals, axis=1)
    return jnp.sum(outs * weights[..., None], axis=1), jax.nn.logsumexp(log_totals, axis=1)
