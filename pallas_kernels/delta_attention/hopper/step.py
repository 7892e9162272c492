"""KDA's decoding step for Hopper. It reads each state once, where it lies, and writes it back."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import hopper
from pallas_kernels.delta_attention.inputs import activate
from pallas_kernels.devices import Interpret
from pallas_kernels.hopper import SIDE, Ref, block, load_vector, place, scale_rows, spread


def unsupported_step(key_size: int, value_size: int, dtype: Any) -> str | None:
    if key_size not in (SIDE, 2 * SIDE) or value_size % SIDE:
        sizes = f"{key_size} and {value_size}"
        return f"the Hopper kernel needs keys of 64 or 128, and values in 64s, not {sizes}"
    return "the Hopper kernel cannot compute in float64" if dtype == jnp.float64 else None


def _kernel(by_key: Ref, v: Ref, beta: Ref, where: Ref, states: Ref, out: Ref) -> None:
    row, head, values = place("row"), place("head"), block(place("block"))
    layer, slot, is_reset, is_active = (where[row, i] for i in range(4))

    @pl.when(is_active != 0)
    def _() -> None:
        own = states.at[layer, slot, head, :, values]
        q, k, decay = (load_vector(by_key.at[row, head, i], 0) for i in range(3))
        state = scale_rows(jnp.where(is_reset != 0, 0.0, hopper.load(own)), decay)
        predicted = jnp.sum(scale_rows(state, k), axis=0)
        written = beta[row, head] * (load_vector(v.at[row, head, values], 1) - predicted)
        state += scale_rows(spread(written, state.shape, 1), k)
        hopper.store(own, state)
        hopper.store(out.at[row, head, values], jnp.sum(scale_rows(state, q), axis=0))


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
    """See `step_in_slots`. An idle row's output is 0."""
    q, k, v, gate, beta, a_log, dt_bias = inputs
    q, k, log_decay = activate(q, k, gate, a_log[:, None], dt_bias, lower_bound)
    by_key = jnp.stack([q, k, jnp.exp(log_decay)], axis=2)
    # The kernel does not check its addresses. XLA's form clips them too.
    layer, slots = jnp.clip(layer, 0, len(states) - 1), jnp.clip(slots, 0, states.shape[1] - 1)
    where = jnp.stack(
        [jnp.broadcast_to(layer, slots.shape), slots, reset, active], 1, dtype=jnp.int32
    )
    grid = {"block": v.shape[2] // SIDE, "head": v.shape[1], "row": len(v)}
    call = hopper.launch(_kernel, "kda_step", [], {}, grid, interpret)
    tokens = (by_key, v.astype(jnp.float32), beta.astype(jnp.float32), where)

    @pl.run_state
    def in_place(refs: tuple[Ref, Ref]) -> None:
        call(*tokens, *refs)

    states, out = in_place((states, jnp.zeros(v.shape, jnp.float32)))
    return out.astype(v.dtype), states


def fused_step(
    *arrays: Array, lower_bound: float | None, interpret: Interpret
) -> tuple[Array, Array]:
    """See `kda_step`, which clears an idle row that is reset. So such a row gets a blank token."""
    *tokens, a_log, dt_bias, state, reset, active = arrays
    tokens = [jnp.where(jnp.expand_dims(active, range(1, x.ndim)), x, 0) for x in tokens]
    where = (0, jnp.arange(len(state)), reset, active | reset)
    inputs, states = (*tokens, a_log, dt_bias), state.astype(jnp.float32)[None]
    out, states = fused_step_in_slots(inputs, states, *where, lower_bound, interpret)
    return out, states[0]
