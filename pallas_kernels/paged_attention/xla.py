"""Paged attention as a loop over the blocks of entries that are in use."""

import jax
from jax import Array

from pallas_kernels.arrays import largest_divisor
from pallas_kernels.devices import target_platform
from pallas_kernels.paged_attention.softmax import Partial, add_block, finished, nothing_seen


def attend(
    q: Array, pool: Array, layer: Array, pages: Array, visible: Array, value_size: int
) -> tuple[Array, Array]:
    """See `paged_attention`."""
    is_cpu = target_platform() == "cpu"
    is_few = is_cpu and q.shape[1] < 128  # A CPU repacks a product's right side: keep it small.
    size = largest_divisor(pool.shape[2], 128 if is_few else 256 if is_cpu else 1024)
    per_page = pool.shape[2] // size

    def row(arguments: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        q, pages, visible = arguments
        most = visible.max()

        def add(block: Array, so_far: Partial) -> Partial:
            corner = (layer, pages[block // per_page], block % per_page * size, 0)
            bits = jax.lax.dynamic_slice(pool, corner, (1, 1, size, pool.shape[3]))[0, 0]
            start = block * size
            return add_block(so_far, q, bits, visible[:, None] - start, most - start, is_few)

        start = nothing_seen(len(q), value_size)
        out, log_total = finished(jax.lax.fori_loop(0, -(-most // size), add, start))
        return out, log_total[:, 0]

    # An accelerator needs all rows at once to keep busy, though each then waits for the longest.
    rows = (q, pages, visible)
    return jax.lax.map(row, rows) if is_cpu else jax.vmap(row)(rows)
