"""Flash attention for NVIDIA's Hopper, in Mosaic GPU, with or without a mask.

A program takes 128 rows of one head, 64 for each of two warpgroups. They share the blocks that
those rows can see, or be seen by, as these pass through shared memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.arrays import pad_to_multiple
from pallas_kernels.devices import Interpret
from pallas_kernels.hopper import (
    SIDE,
    Index,
    Ref,
    block,
    load_vector,
    place,
    product,
    spread,
    tiles,
)
from pallas_kernels.softmax_attention.ranges import MASKED, Ranges

OWN, SLOTS = 2 * SIDE, 2
MOST_CHANNELS = 320  # Of a key and a value together. More would not fit the registers.
MOST_OF_ONE = 256  # The columns of a product.


def unsupported(key_size: int, value_size: int, dtype: Any) -> str | None:
    sizes = [size + -size % SIDE for size in (key_size, value_size)]
    if sum(sizes) > MOST_CHANNELS or max(sizes) > MOST_OF_ONE:
        return f"the Hopper kernel holds {MOST_CHANNELS} channels of a key and a value at most"
    return None if dtype == jnp.bfloat16 else f"the Hopper kernel needs bfloat16, not {dtype}"


class Softmax(NamedTuple):
    """Of 64 queries, over the keys so far."""

    sums: Array  # [64, V], not yet divided by `total`.
    peak: Array  # [64]
    total: Array

    @classmethod
    def empty(cls, value_size: int) -> "Softmax":
        zero = jnp.max(hopper.zeros(SIDE, 8), axis=1)
        return cls(hopper.zeros(SIDE, value_size), zero + MASKED, zero)

    def add(self, logits: Array, values: Ref) -> "Softmax":
        peak = jnp.maximum(self.peak, logits.max(1))
        weights, fade = jnp.exp(logits - spread(peak, logits.shape, 0)), jnp.exp(self.peak - peak)
        faded = hopper.scale_rows(self.sums, fade)
        sums = product((weights.astype(values.dtype), values), start=faded)
        return Softmax(sums, peak, self.total * fade + weights.sum(1))


class _Program(NamedTuple):
    """What a kernel's body gets, for its own warpgroup."""

    own: Callable[[], list[Ref]]  # Its tiles of the arrays whose rows it owns.
    rows: Callable[[Ref], Ref]  # Picks its rows of an array [B, H, T, ...] or [B, T].
    # Folds `update(start, tiles, mask, carry)` over the blocks that it visits.
    visit: Callable[..., Any]


def _masked(logits: Array, keys: Array, first: Array, last: Array, mask: Ref | None) -> Array:
    is_seen = (first <= keys) & (keys <= last)
    if mask is not None:
        is_seen &= mask[...] != 0
    return jnp.where(is_seen, logits, MASKED)


def _logits(q: Ref, k: Ref, start: Array, seen: Sequence[Array], mask: Ref | None) -> Array:
    logits = product((q, k.T))
    first, last = (spread(x - start, logits.shape, 0) for x in seen)
    return _masked(logits, hopper.indices(logits.shape, 1), first, last, mask)


def _forward_kernel(program: _Program, first: Ref, last: Ref, *results: Ref) -> None:
    [q], seen = program.own(), [load_vector(program.rows(ref), 0) for ref in (first, last)]

    def add(start: Array, visited: list[Ref], mask: Ref, so_far: Softmax) -> Softmax:
        return so_far.add(_logits(q, visited[0], start, seen, mask), visited[1])

    sums, peak, total = program.visit(add, Softmax.empty(results[0].shape[-1]))
    found = (hopper.scale_rows(sums, 1 / total), peak, peak + jnp.log(total))
    for ref, value in zip(results, found, strict=True):
        hopper.store(program.rows(ref), value)


def _query_gradient_kernel(program: _Program, *refs: Ref) -> None:
    (q, d_out), (*vectors, d_q) = program.own(), refs
    *seen, log_total, mean = (load_vector(program.rows(ref), 0) for ref in vectors)

    def add(start: Array, visited: list[Ref], mask: Ref, sums: Array) -> Array:
        k, v = visited
        logits = _logits(q, k, start, seen, mask)
        weights = jnp.exp(logits - spread(log_total, logits.shape, 0))
        d_logits = weights * (product((d_out, v.T)) - spread(mean, logits.shape, 0))
        return product((d_logits.astype(k.dtype), k), start=sums)

    hopper.store(program.rows(d_q), program.visit(add, hopper.zeros(*q.shape)))


def _key_gradient_kernel(program: _Program, d_k: Ref, d_v: Ref) -> None:
    (k, v), shape = program.own(), (SIDE, SIDE)
    keys = hopper.indices(shape, 0) + place("block") * OWN + place("warpgroup") * SIDE

    def add(_: Array, visited: list[Ref], mask: Ref, sums: tuple[Array, Array]) -> Any:
        (k, v), (q, d_out, first, last, log_total, mean) = program.own(), visited

        def by_query(ref: Ref) -> Array:
            return spread(load_vector(ref, 1), shape, 1)

        logits = _masked(product((k, q.T)), keys, by_query(first), by_query(last), mask)
        weights = jnp.exp(logits - by_query(log_total)).astype(q.dtype)
        d_values = product((weights, d_out), start=sums[1])
        d_logits = weights.astype(jnp.float32) * (product((v, d_out.T)) - by_query(mean))
        return product((d_logits.astype(q.dtype), q), start=sums[0]), d_values

    sums = program.visit(add, (hopper.zeros(*k.shape), hopper.zeros(*v.shape)))
    for ref, value in zip((d_k, d_v), sums, strict=True):
        hopper.store(program.rows(ref), value)


def _call(
    kernel: Callable[..., None],
    name: str,
    ranges: Ranges,
    arrays: tuple[Sequence[Array], Sequence[Array], Sequence[Array]],
    results: Sequence[Array | ShapeDtypeStruct],
    interpret: Interpret,
) -> list[Array]:
    """The `arrays` are those whose rows a program owns, those that it visits, and those that the
    kernel reads for itself. `ranges` are padded. It returns arrays like `results`."""
    owned, visited, others = ([_padded(x) for x in group] for group in arrays)
    (batch, heads, length, _), mask = owned[0].shape, ranges.mask
    step = OWN if name == "forward" and mask is None else SIDE
    if name == "key_gradient":
        bounds, mask = (
            ranges.query_blocks(step, OWN, length // OWN),
            mask if mask is None else mask.mT,
        )
    else:
        bounds = ranges.key_blocks(OWN, step)

    def body(*refs: Any, own: list[Ref], slots: list[Ref], masks: Ref, **barriers: Ref) -> None:
        bounds, owned, visited, mask, others, *results = refs
        number, warpgroup = place("block"), place("warpgroup")
        earliest, latest = (ref[place("batch"), number] for ref in bounds)

        def pick(ref: Ref, rows: Any) -> Ref:
            return ref.at[place("batch"), *[place("head")] * (ref.ndim > 2), rows]

        def copies(i: Index, slot: Index) -> hopper.Copies:
            rows = block(earliest + i, step)
            found = [(pick(x, rows), ref.at[slot]) for x, ref in zip(visited, slots, strict=True)]
            if mask is not None:
                found.append((mask.at[place("batch"), block(number, OWN), rows], masks.at[slot]))
            return found

        def visit(update: Callable[..., Any], carry: Any) -> Any:
            def one(i: Array, slot: Array, carry: Any) -> Any:
                own_mask = None if mask is None else masks.at[slot, block(warpgroup)]
                return update((earliest + i) * step, [x.at[slot] for x in slots], own_mask, carry)

            steps = latest + 1 - earliest
            return hopper.pipelined(steps, copies, one, carry, barriers["arrived"], barriers["met"])

        def own_tiles() -> list[Ref]:
            """Called in a loop, it keeps their addresses from taking up registers throughout."""
            return [ref.at[hopper.pinned(warpgroup)] for ref in own]

        rows = functools.partial(pick, rows=block(2 * number + warpgroup))
        copies_of_own = list(zip(map(rows, owned), own_tiles(), strict=True))
        hopper.fetch(copies_of_own, barriers["first"].at[warpgroup])
        kernel(_Program(own_tiles, rows, visit), *others, *results)

    def slots(x: Array) -> Any:
        return tiles(SLOTS, step, x.shape[3]) if x.ndim == 4 else plgpu.SMEM((SLOTS, step), x.dtype)

    scratch = {
        "own": [tiles(2, SIDE, x.shape[3]) for x in owned],
        "slots": list(map(slots, visited)),
        "masks": None if mask is None else tiles(SLOTS, OWN, step, dtype=jnp.int8),
        "first": hopper.barrier(len(owned), 2),
        "arrived": hopper.barrier(len(visited) + (mask is not None), SLOTS),
        "met": hopper.barrier(2),
    }
    shapes = [ShapeDtypeStruct(jax.eval_shape(_padded, x).shape, x.dtype) for x in results]
    grid = {"batch": batch, "head": heads, "block": length // OWN}
    call = hopper.launch(body, f"attention_{name}", shapes, scratch, grid, interpret, warpgroups=2)
    with ranges.usual_share(OWN, times=visited[0].shape[2] // step):
        found = call(
            bounds, owned, visited, mask if mask is None else mask.astype(jnp.int8), others
        )
    return [x[*map(slice, like.shape)] for x, like in zip(found, results, strict=True)]


def _padded(x: Array) -> Array:
    return x if x.ndim == 2 else pad_to_multiple(pad_to_multiple(x, OWN, axis=2), SIDE, axis=3)


@functools.partial(jax.jit, static_argnames="interpret")
def forward(
    q: Array, k: Array, v: Array, ranges: Ranges, interpret: Interpret
) -> tuple[Array, Array, Array]:
    """See `xla.forward`."""
    each, ranges = ShapeDtypeStruct(q.shape[:3], jnp.float32), ranges.padded(OWN)
    results = (ShapeDtypeStruct((*q.shape[:3], v.shape[3]), v.dtype), each, each)
    arrays = ([q], [k, v], [ranges.first, ranges.last])
    out, peak, log_total = _call(_forward_kernel, "forward", ranges, arrays, results, interpret)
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
    ranges = ranges.padded(OWN)
    vectors = [ranges.first, ranges.last, log_total, mean]
    by_query, by_key = ([q, d_out], [k, v], vectors), ([k, v], [q, d_out, *vectors], ())
    [d_q] = _call(_query_gradient_kernel, "query_gradient", ranges, by_query, [q], interpret)
    d_k, d_v = _call(_key_gradient_kernel, "key_gradient", ranges, by_key, [k, v], interpret)
    return d_q, d_k, d_v
