"""The kernel that carries the state's gradient backwards through a piece, as `forward` holds it."""

from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper
from pallas_kernels.delta_attention.hopper.chunk import (
    CHUNK,
    SIZE,
    Documents,
    Tokens,
    clear_padding,
    of_head,
    of_tokens,
)
from pallas_kernels.delta_attention.hopper.forward import (
    HALF_STATE,
    Options,
    decayed,
    grid,
    own_state,
)
from pallas_kernels.delta_attention.inputs import Prepared
from pallas_kernels.hopper import Index, Ref, block, place, product, send, tiles
from pallas_kernels.scopes import repeated

SLOTS = 2


def reverse(
    tokens: Tokens,
    documents: Documents,
    prepared: Prepared,
    d_out: Array,
    d_finals: Array | None,
    options: Options,
) -> tuple[Array, Array | None, Array | None]:
    """Returns the gradients of the pieces' incoming states, v, and the chunks' outgoing states.

    With no `d_finals` [P, B, H, V, K], it finds only the first, and only what `d_out` adds to it.
    """

    def kernel(*refs: Any, slots: Prepared, incoming: Ref, outgoing: Any, **barriers: Ref) -> None:
        beta, documents, prepared, d_out, d_finals, d_starts, d_v, d_states = refs
        own, (first, count) = place("warpgroup"), options.pieces.own()

        def copies(step: Index, slot: Index) -> hopper.Copies:
            chunk = first + count - 1 - step
            sources = [of_head(x).at[block(chunk)] for x in prepared[:-1]]
            sources += [of_head(prepared.kept).at[chunk], of_tokens(d_out, chunk)]
            return [(x, ref.at[slot]) for x, ref in zip(sources, (*slots, incoming), strict=True)]

        def step(number: Array, slot: Array, d_state: Array) -> Array:
            chunk, x = first + count - 1 - number, Prepared._make(ref.at[slot] for ref in slots)
            d_outs, rounded = incoming.at[slot, :, block(own)], d_state.astype(incoming.dtype)
            clear_padding([d_outs], beta, documents, chunk)
            if d_states is not None:
                send(outgoing[0].at[own], of_head(d_states).at[chunk, block(own)], rounded)
            d_written = product((d_outs.T, x.scores), (rounded, x.writers.T))
            d_values = product((d_written.astype(rounded.dtype), x.solver))
            if d_v is not None:
                send(outgoing[1].at[own], of_tokens(d_v, chunk, own), d_values, transposed=True)
            erased = (-d_values).astype(rounded.dtype)
            return product((d_outs.T, x.queries), (erased, x.keys), start=decayed(x, d_state))

        d_state = (
            hopper.zeros(*HALF_STATE) if d_finals is None else hopper.load(own_state(d_finals))
        )
        with repeated("chunks", options.pieces.chunks, of=options.pieces.count):
            d_state = hopper.pipelined(count, copies, step, d_state, **barriers)
        hopper.store(own_state(d_starts), d_state)
        hopper.await_sent(is_last=True)

    batch, heads, _ = tokens.beta.shape
    results: list[Any] = [
        ShapeDtypeStruct((options.pieces.count, batch, heads, SIZE, SIZE), jnp.float32),
        ShapeDtypeStruct(d_out.shape, d_out.dtype),
        ShapeDtypeStruct((batch, heads, options.pieces.chunks, SIZE, SIZE), d_out.dtype),
    ]
    if d_finals is None:
        results[1:] = None, None
    wide, square = tiles(SLOTS, CHUNK, SIZE), tiles(SLOTS, CHUNK, CHUNK)
    scratch = {
        "slots": Prepared(wide, wide, wide, square, square, plgpu.SMEM((SLOTS, SIZE), jnp.float32)),
        "incoming": wide,
        "outgoing": None
        if d_finals is None
        else [tiles(2, *HALF_STATE), tiles(2, CHUNK, SIZE // 2)],
        "arrived": hopper.barrier(7, SLOTS),
        "met": hopper.barrier(2),
    }
    name = "kda_reverse_summary" if d_finals is None else "kda_reverse"
    layout = (results, scratch, grid(tokens, options), options.interpret)
    return hopper.launch(kernel, name, *layout, warpgroups=2)(
        tokens.beta, documents, prepared, d_out, d_finals
    )
