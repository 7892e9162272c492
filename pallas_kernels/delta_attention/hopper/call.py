"""Calls the Hopper kernels, on pieces of each row that are joined exactly.

One pass finds what each piece does to any incoming state, as `pieces.py` explains. Small matmuls
then give each piece its true incoming state, and a second pass gives the output. The backward pass
does the same from the other end. States here are transposed, [value, key].
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from pallas_kernels.arrays import ceil_div, matmul, pad_to_multiple
from pallas_kernels.delta_attention.hopper.chunk import CHUNK, SIZE, Documents, Pieces, Tokens
from pallas_kernels.delta_attention.hopper.forward import Options, forward, summarise
from pallas_kernels.delta_attention.hopper.gradients import gradients
from pallas_kernels.delta_attention.hopper.reverse import reverse
from pallas_kernels.delta_attention.inputs import (
    beta_gradient,
    document_starts,
    kernel_beta,
    unsupported_bound,
)
from pallas_kernels.devices import Interpret
from pallas_kernels.hopper import MULTIPROCESSORS
from pallas_kernels.recomputation import kept_from

SHORTEST_PIECE = 4  # In chunks. A shorter one's states would be more bytes than its tokens.
_exact_matmul = functools.partial(matmul, dtype=jnp.dtype(jnp.float32))


def unsupported(
    key_size: int, value_size: int, dtype: jnp.dtype, lower_bound: float | None
) -> str | None:
    """Says why the kernels cannot take this job, if they cannot."""
    if reason := unsupported_bound("Hopper", lower_bound):
        return reason
    if (key_size, value_size) != (SIZE, SIZE):
        sizes = f"keys of {key_size} and values of {value_size}"
        return f"the Hopper kernel needs heads of {SIZE}, not {sizes}"
    if dtype != jnp.bfloat16:
        return f"the Hopper kernel needs q, k, v and the gate in bfloat16, not {dtype}"
    return None


def cut_into_pieces(chunks: int, rows_and_heads: int, most: int | None = None) -> Pieces:
    """As many as run at once, since a piece takes a whole multiprocessor. Chunks go in twos."""
    count = most or min(MULTIPROCESSORS // rows_and_heads, chunks // SHORTEST_PIECE)
    return Pieces(chunks, 2 * ceil_div(chunks, 2 * max(count, 1)))


def _join(transitions: Array, offsets: Array, state: Array, backwards: bool = False) -> Any:
    """Takes a state through the pieces [P, ...]. Returns the last, and what each piece took in."""
    states, order = [state], -1 if backwards else 1
    for piece in range(len(offsets))[::order]:
        transition = transitions[piece].mT if backwards else transitions[piece]
        states.append(_exact_matmul(states[-1], transition) + offsets[piece])
    return states[-1], jnp.stack(states[:-1][::order])


def _exchanged(transitions: Array, offsets: Array, exchange: Partial) -> Any:
    """The incoming state that `exchange` gives for all these pieces as one, and its pullback."""
    transition = functools.reduce(_exact_matmul, jnp.unstack(transitions))
    offset, _ = _join(transitions, offsets, jnp.zeros_like(offsets[0]))
    # Only Z is differentiated: through it the backward kernels account for A too.
    return jax.vjp(lambda offset: exchange(transition.mT, offset.mT).mT, offset)


def _forward(
    tokens: Tokens, start: Any, documents: Documents, options: Options, is_traced: bool = True
) -> tuple[tuple[Array, Array], Any]:
    """`start` is the incoming state, or the `exchange` that supplies it."""
    transitions = solvers = pullback = None
    if options.pieces.count == 1 and not isinstance(start, Partial):
        starts = start[None]
    else:
        transitions, offsets, solvers = summarise(tokens, documents, options)
        if isinstance(start, Partial):
            start, pullback = _exchanged(transitions, offsets, start)
        _, starts = _join(transitions, offsets, start)
    out, finals, trace = forward(tokens, documents, starts, solvers, options, is_traced)
    out, *saved = kept_from("matmuls", (out, trace, transitions, pullback))
    return (out, finals[-1]), (tokens._replace(v=None), documents, *saved)


def _backward(options: Options, residuals: Any, cotangents: tuple[Array, Array]) -> Any:
    (tokens, documents, trace, transitions, pullback), (d_out, d_final) = residuals, cotangents
    carry_back = functools.partial(reverse, tokens, documents, trace.prepared, d_out)
    d_finals = d_final[None]
    if transitions is not None:
        added, *_ = carry_back(None, options)
        if pullback is not None:
            [d_final] = pullback(_join(transitions, added, d_final, backwards=True)[0])
        _, d_finals = _join(transitions, added, d_final, backwards=True)
    d_starts, d_v, d_states = carry_back(d_finals, options)
    assert d_v is not None and d_states is not None
    grads = gradients(tokens, documents, trace, (d_out, d_v, d_states), options)
    grads = Tokens(
        q=_unnormalize(grads.q, tokens.q, trace.scales[0], tokens.beta, SIZE),
        k=_unnormalize(grads.k, tokens.k, trace.scales[1], tokens.beta, 1),
        v=d_v,
        gate=grads.gate,
        beta=beta_gradient(grads.beta, tokens.beta),
        rate=grads.rate.sum((0, 2, 3)),
        bias=grads.bias.sum((0, 2)).ravel(),
    )
    return grads, d_starts[0] if pullback is None else None, None


def _unnormalize(d_scaled: Array, x: Array, scale: Array, beta: Array, shrunk: int) -> Array:
    """Through x * scale, whose square length is 1 / `shrunk`. It needs a head's every channel."""
    by_head, scale = (*x.shape[:2], -1, SIZE), scale.mT[..., None]
    scaled = jnp.where(beta.mT[..., None] != 0, x.reshape(by_head), 0) * scale
    d_scaled = d_scaled.reshape(by_head).astype(jnp.float32)
    along = shrunk * jnp.sum(d_scaled * scaled, axis=-1, keepdims=True)
    return (scale * (d_scaled - along * scaled)).astype(x.dtype).reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _kda(tokens: Tokens, start: Any, documents: Documents, options: Options) -> tuple[Array, Array]:
    return _forward(tokens, start, documents, options, is_traced=False)[0]


_kda.defvjp(_forward, _backward)


def _documents(segment_ids: Array) -> Documents:
    by_chunk = (len(segment_ids), -1, CHUNK)
    starts = document_starts(segment_ids).reshape(by_chunk)
    t = jnp.arange(CHUNK, dtype=jnp.int32)
    places = t + CHUNK * jax.lax.cummax(jnp.where(starts, t + 1, 0), axis=2)
    has_padding = jnp.any(segment_ids.reshape(by_chunk) == 0, axis=2)
    return Documents(places.reshape(segment_ids.shape), has_padding.astype(jnp.int32))


def _run(
    inputs: tuple[Array, ...],
    start: Any,
    segment_ids: Array | None,
    lower_bound: float,
    interpret: Interpret,
    pieces: int | None,
) -> tuple[Array, Array]:
    *wide, beta, a_log, dt_bias = inputs
    batch, length, heads = beta.shape
    if segment_ids is None:
        segment_ids = jnp.ones((batch, length), jnp.int32)
    flat = [*(x.reshape(batch, length, -1) for x in wide), kernel_beta(beta, segment_ids)]
    q, k, v, gate, beta, ids = (pad_to_multiple(x, 2 * CHUNK) for x in (*flat, segment_ids))
    rate, bias = jnp.exp(a_log.astype(jnp.float32)), dt_bias.astype(jnp.float32).ravel()
    cut = cut_into_pieces(q.shape[1] // CHUNK, batch * heads, pieces)
    tokens = Tokens(q, k, v, gate, beta.mT, rate, bias)
    out, final = _kda(tokens, start, _documents(ids), Options(lower_bound, cut, interpret))
    return out[:, :length].reshape(batch, length, heads, SIZE), final.mT


def fused_kda(
    q: Array,
    k: Array,
    v: Array,
    gate: Array,
    beta: Array,
    a_log: Array,
    dt_bias: Array,
    state: Array | None,
    segment_ids: Array | None,
    lower_bound: float,
    interpret: Interpret,
    pieces: int | None = None,
) -> tuple[Array, Array]:
    """See `pallas_kernels.kda`. `pieces` replaces the most that a row is cut into."""
    if state is None:
        state = jnp.zeros((len(q), q.shape[2], SIZE, SIZE), jnp.float32)
    inputs = (q, k, v, gate, beta, a_log, dt_bias)
    return _run(inputs, state.astype(jnp.float32).mT, segment_ids, lower_bound, interpret, pieces)


def fused_piece(
    inputs: tuple[Array, ...],
    segment_ids: Array | None,
    exchange: Partial,
    lower_bound: float,
    interpret: Interpret,
) -> Array:
    """See `kda_piece`, whose first seven arguments are the `inputs`."""
    return _run(inputs, exchange, segment_ids, lower_bound, interpret, None)[0]
