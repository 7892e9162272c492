"""The kernels that walk a piece of a row forwards, two chunks at a time.

Each of two warpgroups prepares one of the chunks. Then each takes half of the state through both.
They hold its transpose, [value, key]: what one product hands to the next is then always the left
operand, which may stay in registers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.delta_attention.hopper.chunk import (
    CHUNK,
    SIZE,
    Documents,
    Pieces,
    Tokens,
    Trace,
    clear_padding,
    of_head,
    of_tokens,
)
from pallas_kernels.delta_attention.hopper.prepare import Workspace, prepare
from pallas_kernels.delta_attention.inputs import Prepared
from pallas_kernels.devices import Interpret
from pallas_kernels.hopper import Ref, block, place, product, send, share, spread, tiles
from pallas_kernels.scopes import repeated

HALF_STATE = (SIZE // 2, SIZE)


class Options(NamedTuple):
    lower_bound: float
    pieces: Pieces
    interpret: Interpret


class Shared(NamedTuple):
    """Each has a first axis of 2, for the chunks and the warpgroups that prepare them."""

    work: Workspace
    values: Ref  # [2, 2, C, V / 2]: a tile for each warpgroup's half, in which its output leaves.
    arrived: Ref
    met: Ref


def _shared(has_queries: bool, copies: int) -> Shared:
    wide, decays = tiles(2, CHUNK, SIZE), tiles(2, CHUNK, SIZE, dtype=jnp.float16)
    q, squares = wide if has_queries else None, tiles(2, 2, CHUNK, CHUNK)
    work = Workspace(q, wide, wide, squares, plgpu.SMEM((2, SIZE), jnp.float32), decays, spare=q)
    return Shared(work, tiles(2, 2, CHUNK, SIZE // 2), hopper.barrier(copies, 2), hopper.barrier(2))


def _walk(
    tokens: Tokens,
    documents: Documents,
    solvers: Ref | None,
    shared: Shared,
    options: Options,
    when_prepared: Callable[[Array, Prepared, Any], None],
    step: Callable[[Array, Prepared, Ref, Array], Array],
    state: Array,
) -> Array:
    """Folds `step(chunk, prepared, values, state)` over the piece, for this warpgroup's values."""
    first, count = options.pieces.own()

    def two_chunks(number: Array, state: Array) -> Array:
        # Or the compiler works out every tile's address before the loop, and spills them.
        own = hopper.pinned(place("warpgroup"))
        chunk, work = first + 2 * number + own, shared.work.slot(own)
        inputs: list[Any] = [(tokens.k, None, work.k), (tokens.gate, None, work.gate)]
        inputs += [(tokens.v, half, shared.values.at[own, half]) for half in range(2)]
        if tokens.q is not None:
            inputs.append((tokens.q, None, work.q))
        copies = [(of_tokens(x, chunk, half), ref) for x, half, ref in inputs]
        if solvers is not None:
            copies.append((of_head(solvers).at[block(chunk)], work.prepared.solver))
        following = jnp.minimum(chunk + 2, first + count - 1)
        later = [of_tokens(x, following, half) for x, half, _ in inputs]
        hopper.fetch(copies, shared.arrived.at[own], later)
        clear_padding([ref for *_, ref in inputs], tokens.beta, documents, chunk)
        scales = prepare(work, tokens, documents, chunk, options.lower_bound, solvers is not None)
        when_prepared(chunk, work.prepared, scales)
        hopper.meet(shared.met)

        def one(slot: Array, state: Array) -> Array:
            values = shared.values.at[slot, own]
            return step(first + 2 * number + slot, shared.work.slot(slot).prepared, values, state)

        state = jax.lax.fori_loop(0, 2, one, state)
        hopper.await_sent()
        hopper.meet(shared.met)
        return state

    with repeated("chunks", options.pieces.chunks, of=2 * options.pieces.count):
        state = jax.lax.fori_loop(0, count >> 1, two_chunks, state)
    hopper.await_sent(is_last=True)
    return state


def _written(x: Prepared, rounded: Array, values: Ref | None) -> Array:
    """U, transposed. With no values, it is what zeros would give."""
    surprise = -product((rounded, x.keys.T))
    if values is not None:
        surprise += hopper.load_transposed(values).astype(jnp.float32)
    return product((surprise.astype(rounded.dtype), x.solver.T)).astype(rounded.dtype)


def decayed(x: Prepared, state: Array) -> Array:
    return state * spread(hopper.load_vector(x.kept, 1), state.shape, 1)


def own_state(ref: Ref) -> Ref:
    """This warpgroup's half of its piece's state, in an array [P, B, H, V, K]."""
    return of_head(ref.at[place("piece")]).at[block(place("warpgroup"))]


def grid(tokens: Tokens, options: Options) -> dict[str, int]:
    batch, heads, _ = tokens.beta.shape
    return {"batch": batch, "piece": options.pieces.count, "head": heads}


def summarise(tokens: Tokens, documents: Documents, options: Options) -> tuple[Array, Array, Array]:
    """Each piece maps a transposed state S to S A + Z. Returns A, Z and the chunks' solvers."""

    def kernel(
        tokens: Tokens, documents: Documents, *results: Ref, shared: Shared, parked: Ref
    ) -> None:
        transitions, offsets, solvers = results
        # A is what the identity becomes with no values. The registers have no room for both states.
        transition, row = parked.at[place("warpgroup")], hopper.indices(HALF_STATE, 0)
        is_diagonal = row + place("warpgroup") * HALF_STATE[0] == hopper.indices(HALF_STATE, 1)
        share(transition, jnp.where(is_diagonal, 1.0, 0.0))

        def send_solver(chunk: Array, x: Prepared, _: Any) -> None:
            send(x.solver, of_head(solvers).at[block(chunk)])

        def advance(x: Prepared, values: Ref | None, state: Array) -> Array:
            written = _written(x, state.astype(x.keys.dtype), values)
            return product((written, x.writers), start=decayed(x, state))

        def step(_: Array, x: Prepared, values: Ref, state: Array) -> Array:
            share(transition, advance(x, None, transition[...]))
            return advance(x, values, state)

        empty = hopper.zeros(*HALF_STATE)
        offset = _walk(tokens, documents, None, shared, options, send_solver, step, empty)
        hopper.store(own_state(offsets), offset)
        hopper.store(own_state(transitions), transition[...])

    batch, heads, length = tokens.beta.shape
    states = ShapeDtypeStruct((options.pieces.count, batch, heads, SIZE, SIZE), jnp.float32)
    results = [states, states, ShapeDtypeStruct((batch, heads, length, CHUNK), tokens.k.dtype)]
    scratch = {"shared": _shared(False, 4), "parked": tiles(2, *HALF_STATE, dtype=jnp.float32)}
    layout = (results, scratch, grid(tokens, options), options.interpret)
    return hopper.launch(kernel, "kda_summary", *layout, warpgroups=2)(
        tokens._replace(q=None), documents
    )


def _trace_shapes(tokens: Tokens, has_solvers: bool) -> Trace:
    (batch, heads, length), dtype = tokens.beta.shape, tokens.q.dtype
    by_chunk = (batch, heads, length // CHUNK, SIZE)
    wide, square = (ShapeDtypeStruct((batch, heads, length, n), dtype) for n in (SIZE, CHUNK))
    kept, scale = (ShapeDtypeStruct(x, jnp.float32) for x in (by_chunk, tokens.beta.shape))
    prepared = Prepared(wide, wide, wide, square, None if has_solvers else square, kept)
    states, written = (ShapeDtypeStruct((*by_chunk, n), dtype) for n in (SIZE, CHUNK))
    return Trace(prepared, states, written, (scale, scale))


def forward(
    tokens: Tokens,
    documents: Documents,
    starts: Array,
    solvers: Array | None,
    options: Options,
    is_traced: bool,
) -> tuple[Array, Array, Trace | None]:
    """From each piece's incoming state [P, B, H, V, K], the output and the outgoing states."""

    def kernel(tokens: Tokens, documents: Documents, *refs: Any, shared: Shared) -> None:
        starts, solvers, out, finals, trace = refs
        own = place("warpgroup")

        def send_prepared(chunk: Array, x: Prepared, scales: tuple[Array, Array]) -> None:
            if trace is None:
                return
            for ref, target in zip(x[:-1], trace.prepared[:-1], strict=True):
                if target is not None:
                    send(ref, of_head(target).at[block(chunk)])
            send(x.kept, of_head(trace.prepared.kept).at[chunk])
            for target, scale in zip(trace.scales, scales, strict=True):
                hopper.store(of_head(target).at[block(chunk)], scale)

        def step(chunk: Array, x: Prepared, values: Ref, state: Array) -> Array:
            rounded = state.astype(values.dtype)
            if trace is not None:
                send(
                    shared.work.spare.at[own], of_head(trace.states).at[chunk, block(own)], rounded
                )
            written = _written(x, rounded, values)
            if trace is not None:
                send(values, of_head(trace.written).at[chunk, block(own)], written)
            result = product((rounded, x.queries.T), (written, x.scores.T))
            send(values, of_tokens(out, chunk, own), result, transposed=True)
            return product((written, x.writers), start=decayed(x, state))

        state = hopper.load(own_state(starts))
        state = _walk(tokens, documents, solvers, shared, options, send_prepared, step, state)
        hopper.store(own_state(finals), state)

    has_solvers = solvers is not None
    results: list[Any] = [ShapeDtypeStruct(x.shape, x.dtype) for x in (tokens.v, starts)]
    results.append(_trace_shapes(tokens, has_solvers) if is_traced else None)
    scratch = {"shared": _shared(True, 5 + has_solvers)}
    layout = (results, scratch, grid(tokens, options), options.interpret)
    out, finals, trace = hopper.launch(kernel, "kda_forward", *layout, warpgroups=2)(
        tokens, documents, starts, solvers
    )
    if trace is not None and has_solvers:
        trace = trace._replace(prepared=trace.prepared._replace(solver=solvers))
    return out, finals, trace
