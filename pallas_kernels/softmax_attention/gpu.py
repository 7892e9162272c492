"""Flash attention on an NVIDIA GPU, as Pallas kernels through Triton.

A program takes one block of one head, and loops over just the blocks that it can see or be seen by.
Triton's arrays have sides that are powers of two, so a head's channels are held in pieces: 192 as
128 and 64.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, Ref, ShapeDtypeStruct
from jax.experimental import pallas as pl

from pallas_kernels.arrays import matmul, pad_to_multiple
from pallas_kernels.devices import Interpret, import_triton, is_large_gpu
from pallas_kernels.softmax_attention.ranges import MASKED, Ranges

LEAST_SIDE = 16  # Of Triton's matmul.
MOST_CHANNELS = 320  # Of a key and a value together, for which the blocks fit in shared memory.
ALIGNMENT = 128  # Every block's size divides it.
type Pieces = list[Array]


class Launch(NamedTuple):
    """Chosen by the compiler's report of shared memory and spills, not by timing."""

    own: int  # The rows of a program's own block.
    other: int  # The rows of each block that it visits.


def _launch(name: str) -> Launch:
    if not is_large_gpu():
        return Launch(64, 32)
    return Launch(128, 64 if name == "forward" else 32)


def _channels(ref: Ref) -> list[Any]:
    width = ref.shape[1]
    sizes = [1 << bit for bit in reversed(range(width.bit_length())) if width >> bit & 1]
    return [pl.ds(sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def _load(ref: Ref, rows: Any) -> Pieces:
    return [ref[rows, channels] for channels in _channels(ref)]


def _store(ref: Ref, rows: Any, pieces: Sequence[Array]) -> None:
    for channels, piece in zip(_channels(ref), pieces, strict=True):
        ref[rows, channels] = piece.astype(ref.dtype)


def _zeros(rows: int, like: Ref) -> Pieces:
    return [jnp.zeros((rows, channels.size), jnp.float32) for channels in _channels(like)]


def _inner(a: Pieces, b: Pieces) -> Array:
    """The inner product of each row of a with each row of b."""
    return functools.reduce(jnp.add, (matmul(x, y.T, x.dtype) for x, y in zip(a, b, strict=True)))


def _add_product(sums: Pieces, weights: Array, values: Pieces) -> Pieces:
    return [total + matmul(weights, x, x.dtype) for total, x in zip(sums, values, strict=True)]


def _rows(block: Any, size: int) -> Any:
    return pl.ds(pl.multiple_of(block * size, size), size)


def _visit[T](bounds: Sequence[Ref], update: Callable[[Array, T], T], start: T) -> T:
    earliest, latest = (ref[pl.program_id(0)] for ref in bounds)
    return jax.lax.fori_loop(earliest, latest + 1, update, start)


def _masked(logits: Array, first: Array, last: Array, block: Any, key_axis: int) -> Array:
    position = block * logits.shape[key_axis] + jnp.arange(logits.shape[key_axis])
    position = jnp.expand_dims(position, 1 - key_axis)
    first, last = (jnp.expand_dims(x, key_axis) for x in (first, last))
    return jnp.where((first <= position) & (position <= last), logits, MASKED)


def _forward_kernel(*refs: Ref, launch: Launch) -> None:
    first, last, q, k, v, out, peak_ref, log_total = refs[2:]
    rows = _rows(pl.program_id(0), launch.own)
    queries, seen = _load(q, rows), (first[rows], last[rows])

    def add(block: Array, so_far: tuple[Pieces, Array, Array]) -> tuple[Pieces, Array, Array]:
        (sums, peak, total), keys = so_far, _rows(block, launch.other)
        logits = _masked(_inner(queries, _load(k, keys)), *seen, block, key_axis=1)
        new_peak = jnp.maximum(peak, logits.max(1))
        weights, fade = jnp.exp(logits - new_peak[:, None]), jnp.exp(peak - new_peak)
        sums = _add_product([x * fade[:, None] for x in sums], weights, _load(v, keys))
        return sums, new_peak, total * fade + weights.sum(1)

    zero = jnp.zeros(launch.own, jnp.float32)
    sums, peak, total = _visit(refs[:2], add, (_zeros(launch.own, v), zero + MASKED, zero))
    _store(out, rows, [x / total[:, None] for x in sums])
    peak_ref[rows], log_total[rows] = peak, peak + jnp.log(total)


def _query_gradient_kernel(*refs: Ref, launch: Launch) -> None:
    first, last, q, k, v, log_total, mean, d_out, d_q = refs[2:]
    rows = _rows(pl.program_id(0), launch.own)
    queries, d_outs, seen = _load(q, rows), _load(d_out, rows), (first[rows], last[rows])
    log_totals, means = log_total[rows][:, None], mean[rows][:, None]

    def add(block: Array, sums: Pieces) -> Pieces:
        keys, values = (_load(ref, _rows(block, launch.other)) for ref in (k, v))
        weights = jnp.exp(_masked(_inner(queries, keys), *seen, block, key_axis=1) - log_totals)
        return _add_product(sums, weights * (_inner(d_outs, values) - means), keys)

    _store(d_q, rows, _visit(refs[:2], add, _zeros(launch.own, q)))


def _key_gradient_kernel(*refs: Ref, launch: Launch) -> None:
    first, last, q, k, v, log_total, mean, d_out, d_k, d_v = refs[2:]
    own = pl.program_id(0)
    keys, values = (_load(ref, _rows(own, launch.own)) for ref in (k, v))

    def add(block: Array, sums: tuple[Pieces, Pieces]) -> tuple[Pieces, Pieces]:
        rows = _rows(block, launch.other)
        queries, d_outs = _load(q, rows), _load(d_out, rows)
        logits = _masked(_inner(keys, queries), first[rows], last[rows], own, key_axis=0)
        weights = jnp.exp(logits - log_total[rows][None])
        d_logits = weights * (_inner(values, d_outs) - mean[rows][None])
        return _add_product(sums[0], d_logits, queries), _add_product(sums[1], weights, d_outs)

    sums = _visit(refs[:2], add, (_zeros(launch.own, k), _zeros(launch.own, v)))
    for ref, pieces in zip((d_k, d_v), sums, strict=True):
        _store(ref, _rows(own, launch.own), pieces)


def _call(
    kernel: Callable[..., None],
    name: str,
    ranges: Ranges,
    arrays: Sequence[Array],
    results: Sequence[Array | ShapeDtypeStruct],
    interpret: Interpret,
) -> list[Array]:
    """The `arrays` begin with q and k. It returns arrays like `results`."""
    launch, ranges = _launch(name), ranges.padded(ALIGNMENT)
    arrays = [_padded(x) for x in arrays]
    batch, heads, queries, _ = arrays[0].shape
    keys = arrays[1].shape[2]
    if name == "key_gradient":
        bounds, others = ranges.query_blocks(launch.other, launch.own, keys // launch.own), queries
    else:
        bounds, others = ranges.key_blocks(launch.own, launch.other), keys
    by_row = [*bounds, ranges.first, ranges.last]
    shapes = [jax.eval_shape(_padded, x) for x in results]

    def of_head(x: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, *x.shape[2:]), lambda i, h, b: (b, h, *[0] * (x.ndim - 2)))

    rows = [pl.BlockSpec((None, x.shape[1]), lambda i, h, b: (b, 0)) for x in by_row]
    call = pl.pallas_call(
        functools.partial(kernel, launch=launch),
        [ShapeDtypeStruct(x.shape, x.dtype) for x in shapes],
        grid=(bounds[0].shape[1], heads, batch),
        in_specs=[*rows, *map(of_head, arrays)],
        out_specs=list(map(of_head, shapes)),
        compiler_params=import_triton().CompilerParams(num_warps=8, num_stages=2),
        interpret=interpret,
        name=f"attention_{name}",
    )
    with ranges.usual_share(launch.own, times=others // launch.other):
        found = call(*by_row, *arrays)
    return [x[*map(slice, like.shape)] for x, like in zip(found, results, strict=True)]


def _padded(x: Array) -> Array:
    return pad_to_multiple(pad_to_multiple(x, ALIGNMENT, axis=2), LEAST_SIDE, axis=3)


@functools.partial(jax.jit, static_argnames="interpret")
def forward(
    q: Array, k: Array, v: Array, ranges: Ranges, interpret: Interpret
) -> tuple[Array, Array, Array]:
    """See `xla.forward`."""
    each = ShapeDtypeStruct(q.shape[:3], jnp.float32)
    results = (ShapeDtypeStruct((*q.shape[:3], v.shape[3]), v.dtype), each, each)
    out, peak, log_total = _call(_forward_kernel, "forward", ranges, (q, k, v), results, interpret)
    return out, peak, log_total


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
    """See `xla.backward`."""
    arrays = (q, k, v, log_total, mean, d_out)
    [d_q] = _call(_query_gradient_kernel, "query_gradient", ranges, arrays, [q], interpret)
    d_k, d_v = _call(_key_gradient_kernel, "key_gradient", ranges, arrays, [k, v], interpret)
    return d_q, d_k, d_v
