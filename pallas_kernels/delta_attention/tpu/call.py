"""Calls the TPU kernels. Arrays are read as [B, T, H * D], which is how projections write them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.arrays import pad_to_multiple
from pallas_kernels.delta_attention.inputs import (
    beta_gradient,
    kernel_beta,
    make_tags,
    unsupported_bound,
)
from pallas_kernels.delta_attention.tpu.backward import backward_kernel
from pallas_kernels.delta_attention.tpu.blocks import Blocks, Grid, Inputs, Saved
from pallas_kernels.delta_attention.tpu.forward import forward_kernel
from pallas_kernels.delta_attention.tpu.registers import CHUNK, HEAD_SIZE
from pallas_kernels.delta_attention.tpu.tiles import LIFT
from pallas_kernels.devices import Interpret
from pallas_kernels.recomputation import kept_from

FORWARD = Blocks(step=32, group=8, delay=0.25)
BACKWARD = Blocks(step=16, group=4, delay=0.5)


class Options(NamedTuple):
    lower_bound: float
    interpret: Interpret
    forward: Blocks
    backward: Blocks


def unsupported(
    key_size: int, value_size: int, dtype: jnp.dtype, lower_bound: float | None
) -> str | None:
    """Says why the kernels cannot take this job, if they cannot."""
    if reason := unsupported_bound("TPU", lower_bound):
        return reason
    if key_size != HEAD_SIZE or value_size != HEAD_SIZE:
        sizes = f"keys of {key_size} and values of {value_size}"
        return f"the TPU kernel needs heads of {HEAD_SIZE}, not {sizes}"
    if dtype not in (jnp.bfloat16, jnp.float32):
        return f"the TPU kernel needs bfloat16 or float32, not {dtype}"
    return None


def _like(x: Array, shape: tuple[int, ...] | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape or x.shape, x.dtype)


def _present(specs: Any, arrays: Any) -> Any:
    """Drops the specs of the arrays that are None."""
    return jax.tree.map(lambda spec, x: None if x is None else spec, specs, arrays)


def call_forward(
    inputs: Inputs, tags: Array | None, options: Options, save: bool, transition: bool = False
) -> tuple[list[Array], Array, Saved | None]:
    """With `transition`, the values are [v | 0] and the first state is [0 | I]. There are then two
    outputs, and the final state comes transposed."""
    grid = Grid(inputs, options.forward, reverse=False)
    parts = 2 if transition else 1
    sizes = Saved.sizes(parts * HEAD_SIZE)
    saved = Saved(*(_like(inputs.q, (*grid.saved_axes, *size)) for size in sizes)) if save else None
    state = jax.ShapeDtypeStruct((*inputs.beta.shape[:2], *sizes.state), jnp.float32)
    call = grid.call(
        functools.partial(forward_kernel, grid=grid, lower_bound=options.lower_bound),
        sizes.state,
        name="kda_forward",
        in_specs=_present((grid.inputs, grid.tags), (inputs, tags)),
        out_specs=([grid.tokens] * parts, pl.BlockSpec(memory_space=pl.ANY), grid.saved(saved)),
        out_shape=([_like(inputs.v)] * parts, state, saved),
        interpret=options.interpret,
    )
    # Pallas cannot batch an output that stays in HBM, as the final state does.
    return jax.custom_batching.sequential_vmap(call)(inputs, tags)


def call_backward(
    inputs: Inputs,
    tags: Array | None,
    saved: Saved,
    d_out: Array,
    d_state: Array,
    options: Options,
    incoming: Array | None = None,
) -> Inputs:
    """`incoming` is the true first state, if `saved` comes from a pass with `transition`."""
    grid = Grid(inputs, options.backward, reverse=True)
    by_row = _like(inputs.rate, (len(d_out), *inputs.rate.shape))
    shapes = jax.tree.map(_like, inputs._replace(v=d_out))._replace(rate=by_row, bias=by_row)
    operands = (inputs._replace(beta=None, state=incoming), tags, saved, d_out, d_state)
    specs = (grid.inputs, grid.tags, grid.saved(saved), grid.tokens, grid.state)
    [grads] = grid.call(
        functools.partial(backward_kernel, grid=grid, lower_bound=options.lower_bound),
        (HEAD_SIZE, HEAD_SIZE),
        name="kda_backward",
        in_specs=_present(specs, operands),
        out_specs=[_present(grid.inputs._replace(rate=grid.row_sum, bias=grid.row_sum), shapes)],
        out_shape=[shapes],
        interpret=options.interpret,
    )(*operands)
    d_beta = beta_gradient(grads.beta * (LIFT * HEAD_SIZE**-0.5), inputs.beta)
    return grads._replace(beta=d_beta, rate=grads.rate.sum(0), bias=grads.bias.sum(0))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _kda(inputs: Inputs, tags: Array | None, options: Options) -> tuple[Array, Array]:
    [out], state, _ = call_forward(inputs, tags, options, save=False)
    return out, state


def _kda_forward(
    inputs: Inputs, tags: Array | None, options: Options
) -> tuple[tuple[Array, Array], Any]:
    [out], state, saved = call_forward(inputs, tags, options, save=True)
    out, saved = kept_from("matmuls", (out, saved))
    return (out, state), (inputs._replace(v=None), tags, saved)


def _kda_backward(
    options: Options, residuals: tuple[Inputs, Any, Saved], cotangents: tuple[Array, Array]
) -> tuple[Inputs, None]:
    return call_backward(*residuals, *cotangents, options), None


_kda.defvjp(_kda_forward, _kda_backward)


def kernel_inputs(
    q: Array,
    k: Array,
    v: Array,
    gate: Array,
    beta: Array,
    a_log: Array,
    dt_bias: Array,
    state: Array | None,
    segment_ids: Array | None,
) -> tuple[Inputs, Array | None]:
    """The operands in whole chunks, and their tags."""
    batch, length, _, _ = q.shape
    if segment_ids is None and length % CHUNK:
        segment_ids = jnp.ones((batch, length), jnp.int32)
    tags = None if segment_ids is None else make_tags(segment_ids, CHUNK)[:, None]
    q, k, v, gate = (pad_to_multiple(x.reshape(batch, length, -1), CHUNK) for x in (q, k, v, gate))
    inputs = Inputs(
        q,
        k,
        v,
        gate,
        beta=pad_to_multiple(kernel_beta(beta, segment_ids), CHUNK).mT[:, :, None],
        rate=jnp.repeat(jnp.exp(a_log.astype(jnp.float32)), HEAD_SIZE)[None],
        bias=dt_bias.astype(jnp.float32).reshape(1, -1),
        state=None if state is None else state.astype(jnp.float32),
    )
    return inputs, tags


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
    blocks: tuple[Blocks, Blocks] = (FORWARD, BACKWARD),
) -> tuple[Array, Array]:
    """See `pallas_kernels.kda`."""
    inputs, tags = kernel_inputs(q, k, v, gate, beta, a_log, dt_bias, state, segment_ids)
    out, state = _kda(inputs, tags, Options(lower_bound, interpret, *blocks))
    return out[:, : q.shape[1]].reshape(v.shape), state
