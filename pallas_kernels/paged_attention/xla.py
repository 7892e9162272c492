"""Paged attention as a loop over the blocks of entries that are in use."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import ceil_div, largest_divisor
from pallas_kernels.devices import target_platform
from pallas_kernels.paged_attention.softmax import Partial, add_block, finished, nothing_seen

# On an accelerator, an iteration costs several launches, and on a GPU a wait for the host too. So
# it takes as many entries as these limits allow.
MOST_ENTRIES = 2**14  # Of one row. A short row pays for all of them.
MOST_ELEMENTS = 2**26  # Of all the rows' entries and logits.


def _block_entries(rows: int, queries: int, width: int) -> int:
    if target_platform() == "cpu":  # It repacks a product's right side, which should stay in cache.
        return 128 if queries < 128 else 256
    return min(MOST_ENTRIES, max(MOST_ELEMENTS // (rows * (queries + width)), 256))


def attend(
    q: Array, pool: Array, layer: Array, pages: Array, visible: Array, value_size: int
) -> tuple[Array, Array]:
    """See `paged_attention`. A block is gathered from pieces, which are pages or parts of one."""
    is_cpu, (_, _, page_size, width) = target_platform() == "cpu", pool.shape
    wanted = min(_block_entries(*q.shape), pages.shape[1] * page_size)
    piece_size = largest_divisor(page_size, wanted)
    per_page, per_block = page_size // piece_size, wanted // piece_size
    size = per_block * piece_size

    def row(arguments: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        q, pages, visible = arguments
        most = visible.max()
        last_piece = jnp.maximum(most - 1, 0) // piece_size

        def read(piece: Array) -> Array:
            corner = (layer, pages[piece // per_page], piece % per_page * piece_size, 0)
            return jax.lax.dynamic_slice(pool, corner, (1, 1, piece_size, width))

        def add(block: Array, so_far: Partial) -> Partial:
            pieces = jnp.minimum(block * per_block + jnp.arange(per_block), last_piece)
            bits, start = jax.vmap(read)(pieces).reshape(size, width), block * size
            entries_first = is_cpu and len(q) < 128
            return add_block(so_far, q, bits, visible[:, None] - start, most - start, entries_first)

        start = nothing_seen(len(q), value_size)
        out, log_total = finished(jax.lax.fori_loop(0, ceil_div(most, size), add, start))
        return out, log_total[:, 0]

    # An accelerator needs all rows at once to keep busy, though each then waits for the longest.
    rows = (q, pages, visible)
    return jax.lax.map(row, rows) if is_cpu else jax.vmap(row)(rows)
