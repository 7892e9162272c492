"""The kernels that carry the state through the chunks, each for one head and a block of values.

They work on transposes, [value, key] and [value, token]. What one matmul hands to the next is then
always the left operand, which stays in registers, and the right operands can be fetched ahead.
"""

from typing import Any, NamedTuple

import jax
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.delta_attention.gpu.chunk import CHUNK, keep, matmul
from pallas_kernels.delta_attention.inputs import Prepared


class Trace(NamedTuple):
    """A scan's values in every chunk, in the inputs' dtype."""

    states: Any  # [B, H, T / C, V, K]: the incoming state, or the outgoing one's gradient.
    written: Any  # [B, H, T / C, V, C]: U


def _load_real(ref: Any, tags_ref: Any, tokens: Any) -> Array:
    return keep(tags_ref[tokens][:, None] & 1 == 1, ref[tokens, :]).T


def scan_kernel(
    x: Prepared,
    tags_ref: Any,
    v_ref: Any,
    state_ref: Any,
    out_ref: Any,
    final_ref: Any,
    trace: Trace | None,
) -> None:
    dtype = v_ref.dtype

    def step(chunk: Array, state: Array) -> Array:
        tokens = pl.ds(chunk * CHUNK, CHUNK)
        predicted = matmul(state, x.keys[tokens, :], dtype, (1, 1))
        surprise = _load_real(v_ref, tags_ref, tokens) - predicted
        written = matmul(surprise, x.solver[tokens, :], dtype, (1, 1))
        out = matmul(state, x.queries[tokens, :], dtype, (1, 1))
        out += matmul(written, x.scores[tokens, :], dtype, (1, 1))
        out_ref[tokens, :] = out.astype(dtype).T
        if trace is not None:
            trace.states[chunk] = state.astype(dtype)
            trace.written[chunk] = written.astype(dtype)
        return state * x.kept[chunk][None] + matmul(written, x.writers[tokens, :], dtype)

    final_ref[...] = jax.lax.fori_loop(0, len(x.kept), step, state_ref[...].T).T


def reverse_scan_kernel(
    x: Prepared,
    tags_ref: Any,
    d_out_ref: Any,
    d_final_ref: Any,
    d_v_ref: Any,
    d_initial_ref: Any,
    d_states_ref: Any,
) -> None:
    dtype, chunks = d_out_ref.dtype, len(x.kept)

    def step(done: Array, d_state: Array) -> Array:
        chunk = chunks - 1 - done
        tokens = pl.ds(chunk * CHUNK, CHUNK)
        d_states_ref[chunk] = d_state.astype(dtype)
        d_out = _load_real(d_out_ref, tags_ref, tokens)
        d_written = matmul(d_out, x.scores[tokens, :], dtype)
        d_written += matmul(d_state, x.writers[tokens, :], dtype, (1, 1))
        d_v = matmul(d_written, x.solver[tokens, :], dtype)
        d_v_ref[tokens, :] = d_v.astype(dtype).T
        d_state = d_state * x.kept[chunk][None] + matmul(d_out, x.queries[tokens, :], dtype)
        return d_state + matmul(-d_v, x.keys[tokens, :], dtype)

    d_initial_ref[...] = jax.lax.fori_loop(0, chunks, step, d_final_ref[...].T).T
