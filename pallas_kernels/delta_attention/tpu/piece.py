"""One piece of a longer sequence on a TPU: see `pieces.py` for the maths.

The chunks' solvers are found once. The forward kernel carries the transition beside the state, and
a light kernel then adds what the incoming state contributes. In the backward pass another light
kernel finds that state's gradient, the exchange turns it into the final state's, and the ordinary
backward kernel runs once, mending what was saved from a zero start as it goes.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.tree_util import Partial

from pallas_kernels.arrays import divisor_for_cores, lane_groups, largest_divisor, matmul
from pallas_kernels.delta_attention.tpu.blocks import Blocks, Inputs
from pallas_kernels.delta_attention.tpu.call import (
    BACKWARD,
    FORWARD,
    Options,
    call_backward,
    call_forward,
    kernel_inputs,
)
from pallas_kernels.delta_attention.tpu.registers import CHUNK, HEAD_SIZE
from pallas_kernels.devices import Interpret, cores_per_row
from pallas_kernels.recomputation import kept_from


def _recall_kernel(readers_ref: Any, out_ref: Any, state_ref: Any, sum_ref: Any) -> None:
    for head, channels in enumerate(lane_groups(readers_ref)):
        recalled = matmul(readers_ref[:, channels], state_ref[head], readers_ref.dtype)
        sum_ref[:, channels] = (out_ref[:, channels] + recalled).astype(sum_ref.dtype)


def _recall_gradient_kernel(readers_ref: Any, d_out_ref: Any, d_state_ref: Any) -> None:
    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        d_state_ref[...] = jnp.zeros_like(d_state_ref)

    for head, channels in enumerate(lane_groups(readers_ref)):
        readers, d_out = readers_ref[:, channels], d_out_ref[:, channels]
        d_state_ref[head] += matmul(readers.T, d_out, readers.dtype)


def _recall(readers: Array, out: Array, state: Array | None, interpret: Interpret) -> Array:
    """out + readers @ state for each head. With no state, its gradient from that of `out`."""
    batch, length, channels = readers.shape
    heads = channels // HEAD_SIZE
    group = divisor_for_cores(heads, 16 // readers.dtype.itemsize, cores_per_row(batch))
    rows = CHUNK * largest_divisor(length // CHUNK, 8)
    tokens = pl.BlockSpec((None, rows, group * HEAD_SIZE), lambda b, h, t: (b, t, h))
    states = pl.BlockSpec((None, group, HEAD_SIZE, HEAD_SIZE), lambda b, h, t: (b, h, 0, 0))
    call = functools.partial(
        pl.pallas_call,
        grid=(batch, heads // group, length // rows),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary"), vmem_limit_bytes=32 * 2**20
        ),
        interpret=interpret,
    )
    if state is None:
        shape = jax.ShapeDtypeStruct((batch, heads, HEAD_SIZE, HEAD_SIZE), jnp.float32)
        layout: dict[str, Any] = {
            "in_specs": [tokens, tokens],
            "out_specs": states,
            "out_shape": shape,
        }
        return call(_recall_gradient_kernel, name="kda_recall_backward", **layout)(readers, out)
    shape = jax.ShapeDtypeStruct(out.shape, out.dtype)
    layout = {"in_specs": [tokens, tokens, states], "out_specs": tokens, "out_shape": shape}
    return call(_recall_kernel, name="kda_recall", **layout)(readers, out, state)


def _forward(
    inputs: Inputs, tags: Array | None, exchange: Partial, options: Options, save: bool = True
) -> tuple[Array, Any]:
    (out, readers), both, saved = call_forward(inputs, tags, options, save, transition=True)
    final, transition = jnp.split(both.mT, 2, axis=-1)
    # Only Z is differentiated: through it the backward kernel accounts for A too.
    incoming, pullback = jax.vjp(functools.partial(exchange, transition), final)
    incoming = incoming.astype(out.dtype)
    out = _recall(readers, out, incoming, options.interpret)
    out, *residuals = kept_from("matmuls", (out, saved, readers, incoming, pullback))
    return out, (inputs._replace(v=None), tags, *residuals)


def _backward(options: Options, residuals: Any, d_out: Array) -> tuple[Inputs, None, None]:
    inputs, tags, saved, readers, incoming, pullback = residuals
    [d_final] = pullback(_recall(readers, d_out, None, options.interpret))
    return call_backward(inputs, tags, saved, d_out, d_final, options, incoming), None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _piece(inputs: Inputs, tags: Array | None, exchange: Partial, options: Options) -> Array:
    return _forward(inputs, tags, exchange, options, save=False)[0]


_piece.defvjp(_forward, _backward)


def fused_piece(
    q: Array,
    k: Array,
    v: Array,
    gate: Array,
    beta: Array,
    a_log: Array,
    dt_bias: Array,
    segment_ids: Array | None,
    exchange: Partial,
    lower_bound: float,
    interpret: Interpret,
    blocks: tuple[Blocks, Blocks] = (FORWARD, BACKWARD),
) -> Array:
    """See `kda_piece`."""
    inputs, tags = kernel_inputs(q, k, v, gate, beta, a_log, dt_bias, None, segment_ids)
    out = _piece(inputs, tags, exchange, Options(lower_bound, interpret, *blocks))
    return out[:, : q.shape[1]].reshape(v.shape)
