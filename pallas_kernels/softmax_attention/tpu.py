"""Flash attention on a TPU. A grid step takes one block of queries and one of keys.

A pair of blocks in which no query sees a key is neither fetched nor computed. The backward kernel
finds all three gradients from one set of logits, and holds a head's gradient of q in VMEM.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, Ref, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.arrays import LANES, ceil_div, matmul, matmul_transposed, pad_to_multiple
from pallas_kernels.devices import Interpret
from pallas_kernels.softmax_attention.ranges import MASKED, Ranges

KEYS_AT_ONCE = 512  # Of a block, so that the logits stay small.
VMEM_BYTES = 48 * 2**20


def _vmem_bytes() -> int:
    there = pltpu.get_tpu_info().vmem_capacity_bytes if pltpu.is_tpu_device() else VMEM_BYTES
    return min(there, VMEM_BYTES)


def _block_size(length: int) -> int:
    """Large blocks make fewer grid steps, but waste more on the causal diagonal."""
    most = 1024 if length > 4096 and _vmem_bytes() == VMEM_BYTES else 512
    return min(most, ceil_div(length, LANES) * LANES)


def _by_head(x: Array, block: int) -> Array:
    """[B, H, T, ...] -> [B * H, T, ...], in whole blocks. Two cores share the first axis."""
    return pad_to_multiple(x.reshape(-1, *x.shape[2:]), block)


def _like(x: Array, given: Array) -> Array:
    return x.reshape(*given.shape[:2], *x.shape[1:])[:, :, : given.shape[2]]


def _key_parts(keys: Ref) -> Iterator[slice]:
    size = min(KEYS_AT_ONCE, keys.shape[0])
    return (slice(start, start + size) for start in range(0, keys.shape[0], size))


def _bounds(tables: tuple[Any, ...], row: Any, block: Any, blocks: Any) -> tuple[Any, ...]:
    """The tables are flat, or SMEM would pad each of their rows."""
    return tuple(table[row * blocks + block] for table in tables)


def _call(
    kernel: Callable[..., None],
    name: str,
    semantics: Any,
    interpret: Interpret,
    shapes: Any,
    **grid: Any,
) -> Any:
    return pl.pallas_call(
        kernel,
        shapes,
        grid_spec=pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=2, **grid),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=semantics, vmem_limit_bytes=_vmem_bytes()
        ),
        interpret=interpret,
        name=name,
    )


def _forward_kernel(*refs: Ref, heads: int) -> None:
    q, k, v, first, last, *mask, out, summary, weighted, peak, total = refs[2:]
    row, block = jax.lax.div(pl.program_id(0), heads), pl.program_id(2)
    earliest, latest = _bounds(refs[:2], row, pl.program_id(1), pl.num_programs(1))

    @pl.when(block == 0)
    def _start() -> None:
        weighted[...] = jnp.zeros(weighted.shape, jnp.float32)
        peak[...] = jnp.full(peak.shape, MASKED, jnp.float32)
        total[...] = jnp.zeros(total.shape, jnp.float32)

    @pl.when((earliest <= block) & (block <= latest))
    def _add() -> None:
        for part in _key_parts(k):
            logits = matmul_transposed(q[...], k[part, :])
            position = jax.lax.broadcasted_iota(jnp.int32, logits.shape, 1)
            position += block * k.shape[0] + part.start
            seen = (first[...] <= position) & (position <= last[...])
            if mask:
                seen &= mask[0][:, part].astype(jnp.int32) != 0
            logits = jnp.where(seen, logits, MASKED)
            new_peak = jnp.maximum(peak[...], logits.max(1, keepdims=True))
            weights, fade = jnp.exp(logits - new_peak), jnp.exp(peak[...] - new_peak)
            weighted[...] = weighted[...] * fade + matmul(weights, v[part, :], v.dtype)
            total[...] = total[...] * fade + weights.sum(1, keepdims=True)
            peak[...] = new_peak

    @pl.when(block == pl.num_programs(2) - 1)
    def _finish() -> None:
        out[...] = (weighted[...] / total[...]).astype(out.dtype)
        # HBM pads a row to 128 lanes, so one array has room for both.
        lane = jax.lax.broadcasted_iota(jnp.int32, summary.shape, 1)
        summary[...] = peak[...] + jnp.where(lane == 0, 0.0, jnp.log(total[...]))


@functools.partial(jax.jit, static_argnames="interpret")
def forward(
    q: Array, k: Array, v: Array, ranges: Ranges, interpret: Interpret
) -> tuple[Array, Array, Array]:
    """See `xla.forward`."""
    heads, block, given = q.shape[1], _block_size(min(q.shape[2], k.shape[2])), q
    q, k, v = (_by_head(x, block) for x in (q, k, v))
    ranges, blocks = ranges.padded(block), q.shape[1] // block

    def of_queries(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, block, width), lambda h, i, *_: (h, i, 0))

    def key_index(h: Any, i: Any, j: Any, *tables: Any) -> tuple[Any, ...]:
        """A step that is skipped names a neighbour's block, which is not fetched again."""
        earliest, latest = _bounds(tables, jax.lax.div(h, heads), i, blocks)
        return h, jnp.minimum(jnp.maximum(j, earliest), latest), 0

    of_keys = [pl.BlockSpec((None, block, x.shape[2]), key_index) for x in (k, v)]
    column = pl.BlockSpec((None, block, 1), lambda h, i, *_: (jax.lax.div(h, heads), i, 0))
    masks = [] if ranges.mask is None else [ranges.mask.astype(jnp.int8)]
    of_mask = pl.BlockSpec(
        (None, block, block),
        lambda h, i, *at: (jax.lax.div(h, heads), i, key_index(h, i, *at)[1]),
    )
    call = _call(
        functools.partial(_forward_kernel, heads=heads),
        "attention_forward",
        ("parallel", "parallel", "arbitrary"),
        interpret,
        [
            ShapeDtypeStruct((*q.shape[:2], v.shape[2]), v.dtype),
            ShapeDtypeStruct((*q.shape[:2], LANES), jnp.float32),
        ],
        grid=(len(q), blocks, k.shape[1] // block),
        in_specs=[of_queries(q.shape[2]), *of_keys, column, column, *[of_mask] * len(masks)],
        out_specs=[of_queries(v.shape[2]), of_queries(LANES)],
        scratch_shapes=[pltpu.VMEM((block, n), jnp.float32) for n in (v.shape[2], 1, 1)],
    )
    tables = (x.ravel() for x in ranges.key_blocks(block, block))
    columns = (ranges.first[..., None], ranges.last[..., None])
    with ranges.usual_share(block):
        out, summary = call(*tables, q, k, v, *columns, *masks)
    return _like(out, given), _like(summary[..., 0], given), _like(summary[..., 1], given)


def _backward_kernel(*refs: Ref, heads: int) -> None:
    """The logits are transposed here, so that what belongs to a query lies along the lanes."""
    q, d_out, k, v, first, last, log_total, mean, *mask, d_q, d_k, d_v, k_sum, v_sum = refs[2:]
    row, key_block, block = jax.lax.div(pl.program_id(0), heads), *map(pl.program_id, (1, 2))
    earliest, latest = _bounds(refs[:2], row, key_block, pl.num_programs(1))
    queries = pl.ds(pl.multiple_of(block * q.shape[0], q.shape[0]), q.shape[0])

    @pl.when(key_block == 0)
    def _start_queries() -> None:
        d_q[queries, :] = jnp.zeros(q.shape, jnp.float32)

    @pl.when(block == 0)
    def _start_keys() -> None:
        k_sum[...] = jnp.zeros(k_sum.shape, jnp.float32)
        v_sum[...] = jnp.zeros(v_sum.shape, jnp.float32)

    @pl.when((earliest <= block) & (block <= latest))
    def _add() -> None:
        for part in _key_parts(k):
            logits = matmul_transposed(k[part, :], q[...])
            position = jax.lax.broadcasted_iota(jnp.int32, logits.shape, 0)
            position += key_block * k.shape[0] + part.start
            seen = (first[...] <= position) & (position <= last[...])
            if mask:
                seen &= mask[0][part, :].astype(jnp.int32) != 0
            weights = jnp.exp(jnp.where(seen, logits, MASKED) - log_total[...])
            d_logits = weights * (matmul_transposed(v[part, :], d_out[...]) - mean[...])
            v_sum[part, :] += matmul(weights, d_out[...], q.dtype)
            k_sum[part, :] += matmul(d_logits, q[...], q.dtype)
            d_q[queries, :] += matmul(d_logits.T, k[part, :], q.dtype)

    @pl.when(block == pl.num_programs(2) - 1)
    def _finish() -> None:
        d_k[...], d_v[...] = k_sum[...].astype(d_k.dtype), v_sum[...].astype(d_v.dtype)


@functools.partial(jax.jit, static_argnames="interpret")
def backward(
    q: Array,
    k: Array,
    v: Array,
    ranges: Ranges,
    log_total: Array,
    mean: Array,
    d_out: Array,
    interpret: Interpret,
) -> tuple[Array, Array, Array]:
    """See `xla.backward`. More queries than VMEM has room for are taken a span at a time."""
    heads, block, given = q.shape[1], _block_size(k.shape[2]), (q, k, v)
    block_bytes = 2 * block * 4 * ceil_div(q.shape[3], LANES) * LANES  # Double-buffered.
    blocks = ceil_div(q.shape[2], block)
    spans = ceil_div(blocks, max(_vmem_bytes() * 3 // 8 // block_bytes, 1))
    span = ceil_div(blocks, spans) * block
    k, v, ranges = _by_head(k, block), _by_head(v, block), ranges.padded(span, block)
    queries = (ranges, *(_by_head(x, span) for x in (q, d_out, log_total, mean)))

    def of_span(queries: Any) -> tuple[Array, Array, Array]:
        return _backward_of_span(k, v, queries, heads, block, ranges, interpret)

    def add_span(sums: list[Array], queries: Any) -> tuple[list[Array], Array]:
        d_q, *others = of_span(queries)
        return list(map(jnp.add, sums, others)), d_q.astype(q.dtype)

    if spans == 1:
        gradients = of_span(queries)
    else:
        split = jax.tree.map(
            lambda x: x.reshape(len(x), spans, span, *x.shape[2:]).swapaxes(0, 1), queries
        )
        (d_k, d_v), d_q = jax.lax.scan(
            add_span, [jnp.zeros(x.shape, jnp.float32) for x in (k, v)], split
        )
        gradients = d_q.swapaxes(0, 1).reshape(len(k), spans * span, -1), d_k, d_v
    d_q, d_k, d_v = (_like(d, x).astype(x.dtype) for d, x in zip(gradients, given, strict=True))
    return d_q, d_k, d_v


def _backward_of_span(
    k: Array,
    v: Array,
    queries: tuple[Ranges, Array, Array, Array, Array],
    heads: int,
    block: int,
    whole: Ranges,
    interpret: Interpret,
) -> tuple[Array, Array, Array]:
    (ranges, q, d_out, log_total, mean), key_blocks = queries, k.shape[1] // block

    def query_block(h: Any, j: Any, i: Any, *tables: Any) -> Any:
        earliest, latest = _bounds(tables, jax.lax.div(h, heads), j, key_blocks)
        return jnp.maximum(jnp.minimum(jnp.maximum(i, earliest), latest), 0)

    def along_lanes(heads_a_row: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, 1, block), lambda h, *at: (jax.lax.div(h, heads_a_row), 0, query_block(h, *at))
        )

    of_queries = [
        pl.BlockSpec((None, block, x.shape[2]), lambda h, *at: (h, query_block(h, *at), 0))
        for x in (q, d_out)
    ]
    of_keys = [pl.BlockSpec((None, block, x.shape[2]), lambda h, j, *_: (h, j, 0)) for x in (k, v)]
    masks = [] if ranges.mask is None else [ranges.mask.astype(jnp.int8).mT]
    of_mask = pl.BlockSpec(
        (None, block, block), lambda h, j, *at: (jax.lax.div(h, heads), j, query_block(h, j, *at))
    )
    of_rows = [*map(along_lanes, (heads, heads, 1, 1)), *[of_mask] * len(masks)]
    call = _call(
        functools.partial(_backward_kernel, heads=heads),
        "attention_backward",
        ("parallel", "arbitrary", "arbitrary"),
        interpret,
        [
            ShapeDtypeStruct(q.shape, jnp.float32),
            *(ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v)),
        ],
        grid=(len(q), key_blocks, q.shape[1] // block),
        in_specs=[*of_queries, *of_keys, *of_rows],
        out_specs=[pl.BlockSpec((None, *q.shape[1:]), lambda h, *_: (h, 0, 0)), *of_keys],
        scratch_shapes=[pltpu.VMEM((block, x.shape[2]), jnp.float32) for x in (k, v)],
    )
    tables = (x.ravel() for x in ranges.query_blocks(block, block, key_blocks))
    rows = (x[:, None] for x in (ranges.first, ranges.last, log_total, mean))
    with whole.usual_share(block):
        d_q, d_k, d_v = call(*tables, q, d_out, k, v, *rows, *masks)
    return d_q, d_k, d_v
