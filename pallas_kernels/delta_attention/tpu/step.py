"""The kernel for one token. XLA would read each state twice; this reads it once, in float32."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.arrays import divisor_for_cores
from pallas_kernels.delta_attention.inputs import LOWEST_BOUND, inverse_length, log_decay
from pallas_kernels.delta_attention.tpu.call import unsupported
from pallas_kernels.delta_attention.tpu.registers import HEAD_SIZE, keep
from pallas_kernels.devices import Interpret, tpu_cores
from pallas_kernels.scopes import repeated

STATES_A_STEP = 64


def unsupported_step(key_size: int, value_size: int, dtype: jnp.dtype) -> str | None:
    """One token needs no tiles, so any decay will do."""
    return unsupported(key_size, value_size, dtype, LOWEST_BOUND)


def _column_pairs(q: Array, k: Array, dtype: jnp.dtype) -> Callable[[slice], tuple[Array, Array]]:
    """Gives a function from a row of q and k [N, K] to both as columns.

    Spreading columns over the lanes is what limits the kernel, so two in bfloat16 share a word.
    """
    if dtype != jnp.bfloat16:
        q, k = q.T, k.T
        return lambda row: (q[:, row], k[:, row])
    bits = jax.lax.bitcast_convert_type
    words = (bits(q, jnp.uint32) | bits(k, jnp.uint32) >> 16).T

    def unpack(row: slice) -> tuple[Array, Array]:
        both = jnp.broadcast_to(words[:, row], (HEAD_SIZE, HEAD_SIZE))
        return bits(both >> 16 << 16, jnp.float32), bits(both << 16, jnp.float32)

    return unpack


def _kernel(
    tokens: tuple[Any, ...],
    scalars_ref: Any,
    state_ref: Any,
    out_ref: Any,
    new_ref: Any,
    *,
    lower_bound: float | None,
) -> None:
    beta, a_log, reset, active = (
        jnp.broadcast_to(scalars_ref[:, i : i + 1], out_ref.shape) for i in range(4)
    )
    q, k, v, gate = (keep(active != 0, ref[...].astype(jnp.float32)) for ref in tokens)
    beta = keep(active != 0, beta)
    decay = jnp.exp(keep(active != 0, log_decay(gate, a_log, lower_bound))).T
    # The norms are applied to the results, so that q and k still fit their own dtype.
    k_scale = jnp.broadcast_to(inverse_length(k), k.shape)
    query_and_key = _column_pairs(q, k, tokens[0].dtype)
    out = []
    for i in range(len(v)):
        this = slice(i, i + 1)
        query, key = query_and_key(this)
        state = jnp.where(reset[this] != 0, 0, state_ref[i]) * decay[:, this]
        surprise = v[this] - k_scale[this] * jnp.sum(state * key, axis=0, keepdims=True)
        state += key * (k_scale[this] * beta[this] * surprise)
        new_ref[i] = state
        out.append(jnp.sum(state * query, axis=0, keepdims=True))
    out_ref[...] = (jnp.concatenate(out) * inverse_length(q) * HEAD_SIZE**-0.5).astype(
        out_ref.dtype
    )


def _kernel_inputs(
    inputs: tuple[Array, ...], reset: Array, active: Array
) -> tuple[tuple[Array, ...], Array]:
    """The tokens' vectors and their scalars, each [B, H, K]."""
    q, k, v, gate, beta, a_log, dt_bias = inputs
    # Each state's scalars go in the first lanes of a row: XLA is slow to make a narrow array.
    scalars = jnp.zeros(q.shape, jnp.float32)
    for lane, x in enumerate((beta, a_log, reset[:, None], active[:, None])):
        scalars = jnp.where(
            jnp.arange(HEAD_SIZE) == lane, x[..., None].astype(jnp.float32), scalars
        )
    return (q, k, v, gate.astype(jnp.float32) + dt_bias), scalars


def fused_step(
    *arrays: Array, lower_bound: float | None, interpret: Interpret
) -> tuple[Array, Array]:
    """Takes the arrays of `pallas_kernels.kda_step`. Rows and heads are one axis here."""
    *inputs, state, reset, active = arrays
    v, square = inputs[2], (HEAD_SIZE, HEAD_SIZE)
    count = v.size // HEAD_SIZE
    block = min(count, STATES_A_STEP)
    operands = _kernel_inputs(tuple(inputs), reset, active)
    vectors = pl.BlockSpec((block, HEAD_SIZE), lambda i: (i, 0))
    states = pl.BlockSpec((block, *square), lambda i: (i, 0, 0))
    out, new_state = pl.pallas_call(
        functools.partial(_kernel, lower_bound=lower_bound),
        name="kda_step",
        grid=(pl.cdiv(count, block),),
        in_specs=((vectors,) * 4, vectors, states),
        out_specs=(vectors, states),
        out_shape=(
            jax.ShapeDtypeStruct((count, HEAD_SIZE), v.dtype),
            jax.ShapeDtypeStruct((count, *square), jnp.float32),
        ),
        input_output_aliases={5: 1},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel",), vmem_limit_bytes=32 * 2**20
        ),
        interpret=interpret,
    )(
        *jax.tree.map(lambda x: x.reshape(count, HEAD_SIZE), operands),
        state.astype(jnp.float32).reshape(count, *square),
    )
    return out.reshape(v.shape), new_state.reshape(state.shape)


def fused_step_in_slots(
    inputs: tuple[Array, ...],
    states: Array,
    layer: Array | int,
    slots: Array,
    reset: Array,
    active: Array,
    lower_bound: float | None,
    interpret: Interpret,
) -> tuple[Array, Array]:
    """See `step_in_slots`. The same kernel, on a grid over the active rows alone."""
    v = inputs[2]
    rows, heads, _ = v.shape
    block = divisor_for_cores(heads, STATES_A_STEP, tpu_cores())
    shape = (rows, heads // block, block, HEAD_SIZE)
    operands = _kernel_inputs(inputs, reset & active, active)
    order = jnp.argsort(~active)
    vectors = pl.BlockSpec((None, None, block, HEAD_SIZE), lambda j, i, row, *_: (row[i], j, 0, 0))
    in_slots = pl.BlockSpec(
        (None, None, block, HEAD_SIZE, HEAD_SIZE),
        lambda j, i, _, layer, slots: (layer[0], slots[i], j, 0, 0),
    )
    call = pl.pallas_call(
        lambda *refs: _kernel(*refs[3:], lower_bound=lower_bound),
        name="kda_step",
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(heads // block, jnp.maximum(active.sum(), 1)),
            in_specs=((vectors,) * 4, vectors, in_slots),
            out_specs=(vectors, in_slots),
        ),
        out_shape=(
            jax.ShapeDtypeStruct(shape, v.dtype),
            jax.ShapeDtypeStruct(states.shape, states.dtype),
        ),
        input_output_aliases={8: 1},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=32 * 2**20
        ),
        interpret=interpret,
    )
    tables = (order, jnp.reshape(layer, 1), slots[order])
    with repeated("tiles", rows):
        out, states = call(*tables, *jax.tree.map(lambda x: x.reshape(shape), operands), states)
    return jnp.where(active[:, None, None], out.reshape(v.shape), 0), states
