"""Paged attention on a TPU. The pool stays in HBM, and each block is fetched during the last."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.arrays import LANES, ceil_div, largest_divisor, pad_to_multiple
from pallas_kernels.devices import Interpret
from pallas_kernels.paged_attention.softmax import Partial, add_block, finished, nothing_seen

MOST_QUERIES = 256
MOST_ENTRIES = 512
MOST_PAGES = 2**17  # Of one call's table, which then takes half of a core's 1 MiB of SMEM.


def suits(pool: Array, pages: Array) -> bool:
    is_aligned = pool.shape[2] % LANES == 0 and pool.shape[3] % LANES == 0
    return is_aligned and pages.shape[1] <= MOST_PAGES


def _kernel(
    layer: Any,
    pages: Any,
    most_visible: Any,
    q_ref: Any,
    visible_ref: Any,
    pool: Any,
    out_ref: Any,
    log_total_ref: Any,
    buffers: Any,
    arrived: Any,
) -> None:
    """One tile of one row's queries. The tables in SMEM are flat, or each row is padded."""
    row, size = pl.program_id(0), buffers.shape[1]
    per_page, per_row = pool.shape[2] // size, pages.shape[0] // pl.num_programs(0)
    most = most_visible[row * pl.num_programs(1) + pl.program_id(1)]
    count = pl.cdiv(most, size)

    def fetch(block: Any) -> Any:
        page = pages[row * per_row + block // per_page]
        entries = pl.ds(pl.multiple_of(block % per_page * size, size), size)
        return pltpu.make_async_copy(
            pool.at[layer[0], page, entries], buffers.at[block % 2], arrived.at[block % 2]
        )

    def add(block: Array, so_far: Partial) -> Partial:
        pl.when(block + 1 < count)(lambda: fetch(block + 1).start())
        fetch(block).wait()
        start = block * size
        visible = visible_ref[...] - start
        return add_block(so_far, q_ref[...], buffers[block % 2], visible, most - start)

    pl.when(count > 0)(lambda: fetch(0).start())
    so_far = jax.lax.fori_loop(0, count, add, nothing_seen(*out_ref.shape))
    out_ref[...], log_total_ref[...] = finished(so_far)


def attend(
    q: Array,
    pool: Array,
    layer: Array,
    pages: Array,
    visible: Array,
    value_size: int,
    interpret: Interpret,
) -> tuple[Array, Array]:
    """See `paged_attention`. Rows whose page tables overflow SMEM together are taken in turns."""
    calls = ceil_div(len(q), max(MOST_PAGES // pages.shape[1], 1))
    parts = zip(*(jnp.array_split(x, calls) for x in (q, pages, visible)), strict=True)
    results = [_attend(q, pool, layer, *tables, value_size, interpret) for q, *tables in parts]
    out, log_total = map(jnp.concatenate, zip(*results, strict=True))
    return out, log_total


@functools.partial(jax.jit, static_argnames=("value_size", "interpret"))
def _attend(
    q: Array,
    pool: Array,
    layer: Array,
    pages: Array,
    visible: Array,
    value_size: int,
    interpret: Interpret,
) -> tuple[Array, Array]:
    rows, queries, width = q.shape
    height, size = min(MOST_QUERIES, queries + -queries % 16), pool.shape[2]
    if size % LANES == 0:
        size = LANES * largest_divisor(size // LANES, MOST_ENTRIES // LANES)
    q, visible = pad_to_multiple(q, height), pad_to_multiple(visible, height)

    def tile(columns: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, height, columns), lambda row, i, *_: (row, i, 0))

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=3,
        grid=(rows, q.shape[1] // height),
        in_specs=[tile(width), tile(1), pl.BlockSpec(memory_space=pl.ANY)],
        out_specs=[tile(value_size), tile(1)],
        scratch_shapes=[pltpu.VMEM((2, size, width), pool.dtype), pltpu.SemaphoreType.DMA((2,))],
    )
    tables = jnp.reshape(layer, 1), pages.ravel(), visible.reshape(-1, height).max(1)
    out, log_total = pl.pallas_call(
        _kernel,
        [jax.ShapeDtypeStruct((*visible.shape, n), jnp.float32) for n in (value_size, 1)],
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel"), vmem_limit_bytes=2**25
        ),
        interpret=interpret,
        name="paged_attention",
    )(*tables, q, visible[..., None], pool)
    return out[:, :queries], log_total[:, :queries, 0]
