"""KDA for a server, whose states lie in the slots of one array [L, S, H, K, V] and stay there.

`step_in_slots` decodes one token a row. For speculative decoding, `verify_in_slots` runs a few
tokens and leaves the states alone, and `commit_in_slots` then adds as many as were accepted. Each
token t adds a term of rank one, so no state is ever kept for a draft:

    u_t = beta_t (v_t - (diag(a_t) S_{t-1})' k_t)
    S_n = diag(a_1 ... a_n) S_0 + sum over t <= n of diag(a_{t+1} ... a_n) k_t u_t'

All three compute in float32, on one device's arrays, and have no gradient.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.delta_attention.inputs import activate
from pallas_kernels.delta_attention.step import STEP_KERNELS, step_kernels
from pallas_kernels.devices import Interpret, resolve, target_platform

_exact_matmul = functools.partial(jnp.matmul, precision="highest")


class Slots(NamedTuple):
    """Where the rows' states are."""

    layer: Array | int
    slots: Array  # [B]. Those of the active rows all differ.
    reset: Array  # [B]: these rows start from an empty state, whatever their slots hold.
    active: Array  # [B]: the other rows change nothing, and their outputs mean nothing.


class Corrections(NamedTuple):
    """What tokens do to a state. Each is float32 [B, H, T, ...]."""

    keys: Array  # Normalised.
    log_decays: Array
    written: Array  # u, above.


def step_in_slots(
    inputs: tuple[Array, ...],
    states: Array,
    at: Slots,
    lower_bound: float | None,
    implementation: str | None = None,
    interpret: Interpret = False,
) -> tuple[Array, Array]:
    """`inputs` are the first seven arguments of `kda_step`. Returns its output, and `states`."""
    q, k, v, gate, beta, a_log, dt_bias = inputs
    kernels = step_kernels(q.shape[-1], v.shape[-1], q.dtype)
    if module := STEP_KERNELS.get(resolve("step_in_slots", kernels, implementation, interpret)):
        return module.fused_step_in_slots(inputs, states, *at, lower_bound, interpret)
    q, k, log_decay = activate(q, k, gate, a_log[:, None], dt_bias, lower_bound)
    decay = jnp.exp(log_decay)

    def correction(read: Array, v: Array, beta: Array) -> Array:
        return beta * (v - read[..., 0, :])

    def write(state: Array, read: Array, v: Array, beta: Array, k: Array, decay: Array) -> Array:
        return state * decay[..., None] + k[..., None] * correction(read, v, beta)[..., None, :]

    # With the decay folded into the key and the query, one pass over the state serves both.
    readers, beta = jnp.stack([k * decay, q * decay], -2), beta[..., None]
    read, states = _visit(states, at, readers, write, (v, beta, k, decay))
    out = read[..., 1, :] + jnp.sum(q * k, -1, keepdims=True) * correction(read, v, beta)
    return out.astype(v.dtype), states


def verify_in_slots(
    inputs: tuple[Array, ...], states: Array, at: Slots, lower_bound: float | None
) -> tuple[Array, Corrections]:
    """`inputs` are the first seven arguments of `kda`, for a few tokens. Gives their output."""
    *tokens, a_log, dt_bias = inputs
    q, k, v, gate, beta = (x.swapaxes(1, 2) for x in tokens)
    q, k, log_decays = activate(q, k, gate, a_log[:, None, None], dt_bias[:, None], lower_bound)
    length = q.shape[2]
    both = jnp.stack([k, q], axis=2)
    readers = (both * jnp.exp(jnp.cumsum(log_decays, axis=2))[:, :, None]).reshape(
        *q.shape[:2], 2 * length, -1
    )
    read, _ = _visit(states, at, readers)
    predicted, out = jnp.split(read, 2, axis=2)

    # Each token's key as every later token sees it: [B, H, reader, writer, K].
    t, s = np.indices((length, length))
    is_later = (t > s)[..., None]
    faded = k[:, :, None] * jnp.exp(
        jnp.cumsum(jnp.where(is_later, log_decays[:, :, :, None], 0), 2)
    )
    by_key, by_query = jnp.unstack(jnp.sum(both[..., None, :] * faded[:, :, None], -1), axis=2)

    def add_token(i: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        """Selects, and never multiplies by zero: a later draft may be padding or a NaN."""
        surprise, out = so_far
        u = (beta[:, :, i, None] * surprise[:, :, i])[:, :, None]
        after = jnp.arange(length)[:, None] - i
        return (
            jnp.where(after > 0, surprise - by_key[..., i, None] * u, surprise),
            jnp.where(after >= 0, out + by_query[..., i, None] * u, out),
        )

    unroll = target_platform() != "cpu"  # Where an iteration costs a launch.
    surprise, out = jax.lax.fori_loop(0, length, add_token, (v - predicted, out), unroll=unroll)
    corrections = Corrections(k, log_decays, beta[..., None] * surprise)
    return out.swapaxes(1, 2).astype(v.dtype), corrections


def commit_in_slots(states: Array, at: Slots, corrections: Corrections, counts: Array) -> Array:
    """Adds each row's first `counts` [B] tokens to its state."""
    position = jnp.arange(corrections.keys.shape[2])[:, None]
    keys, log_decays, written = (
        jnp.where(position < counts[:, None, None, None], x, 0) for x in corrections
    )
    from_here = jax.lax.cumsum(log_decays, axis=2, reverse=True)
    until_end = jnp.pad(from_here[:, :, 1:], [(0, 0), (0, 0), (0, 1), (0, 0)])

    def write(state: Array, _: None, decay: Array, keys: Array, written: Array) -> Array:
        return state * decay[..., None] + _exact_matmul(keys.mT, written)

    rows = (jnp.exp(from_here[:, :, 0]), keys * jnp.exp(until_end), written)
    return _visit(states, at, None, write, rows)[1]


def _visit(
    states: Array,
    at: Slots,
    readers: Array | None,
    write: Callable[..., Array] | None = None,
    rows: tuple[Array, ...] = (),
) -> tuple[Any, Array]:
    """Multiplies `readers` [B, H, N, K] by the states, which become `write(state, that, *rows)`.

    Gathering the states and scattering them back would triple the traffic. That is left for a few
    rows of many slots on an accelerator, where a loop over them would cost more.
    """
    count, (_, slots, heads, _, value_size) = len(at.slots), states.shape

    def visit(
        states: Array, corner: tuple, at: Slots, readers: Any, rows: Any
    ) -> tuple[Any, Array]:
        """For the states that follow each other from this slot and head on."""
        like = rows[0] if readers is None else readers
        start, shape = (at.layer, *corner, 0, 0), (1, *like.shape[:2], *states.shape[3:])
        read = _read(readers, jax.lax.dynamic_slice(states, start, shape)[0], at)
        if not write:
            return read, states
        # Without this, XLA reads the old states while it writes the new ones, and copies them all.
        read, rows, states = jax.lax.optimization_barrier((read, rows, states))
        old = jax.lax.dynamic_slice(states, start, shape)[0]
        new = _where(at.active, write(_where(at.reset, 0, old), read, *rows), old)
        return read, jax.lax.dynamic_update_slice(states, new[None], start)

    if target_platform() == "cpu":
        # A head at a time, a state stays in the cache and the whole loop is compiled as one.

        def visit_head(i: Array, so_far: tuple[Any, Array]) -> tuple[Any, Array]:
            row, head = jax.lax.div(i, heads), jax.lax.rem(i, heads)
            own = Slots(at.layer, *(jax.lax.dynamic_slice_in_dim(x, row, 1) for x in at[1:]))
            arrays = jax.tree.map(lambda x: x[row, head][None, None], (readers, rows))
            read, states = visit(so_far[1], (own.slots[0], head), own, *arrays)
            if read is None:
                return None, states
            return jax.lax.dynamic_update_slice(so_far[0], read, (row, head, 0, 0)), states

        zeros = jax.tree.map(lambda x: jnp.zeros((*x.shape[:3], value_size)), readers)
        used = jnp.max(jnp.arange(1, count + 1), where=at.active, initial=0)
        return jax.lax.fori_loop(0, used * heads, visit_head, (zeros, states))
    if count == 1:
        return visit(states, (at.slots[0], 0), at, readers, rows)
    if 2 * count >= slots:
        is_in = at.active & (at.slots == jnp.arange(slots)[:, None])
        reset, *by_slot = jax.tree.map(lambda x: x[is_in.argmax(1)], (at.reset, readers, rows))
        read, states = visit(
            states, (0, 0), at._replace(reset=reset, active=is_in.any(1)), *by_slot
        )
        return jax.tree.map(lambda x: x[at.slots], read), states
    old = states[at.layer, at.slots]
    read = _read(readers, old, at)
    if write:
        read, rows = jax.lax.optimization_barrier((read, rows))
        places = states.at[at.layer, jnp.where(at.active, at.slots, slots)]
        states = places.set(write(_where(at.reset, 0, old), read, *rows), mode="drop")
    return read, states


def _read(readers: Array | None, states: Array, at: Slots) -> Array | None:
    if readers is None:
        return None
    if readers.shape[:3] == (1, 1, 2):  # A CPU multiplies by a vector without copying the state.
        read = jnp.stack([_exact_matmul(x, states[0, 0]) for x in readers[0, 0]])[None, None]
    else:
        read = _exact_matmul(readers, states)
    return _where(at.reset, 0, read)


def _where(rows: Array, chosen: Array | int, states: Array) -> Array:
    return jnp.where(rows[:, None, None, None], chosen, states)
