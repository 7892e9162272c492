"""The public op for decoding: KDA on one token a row."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P

from pallas_kernels.delta_attention import hopper, tpu
from pallas_kernels.delta_attention.api import check_arguments, static_bound
from pallas_kernels.delta_attention.inputs import activate
from pallas_kernels.devices import HOPPER_ALONE, Interpret, Kernel, Kernels, resolve

STEP_KERNELS: dict[str, Any] = {"tpu": tpu, "hopper": hopper}


def step_kernels(key_size: int, value_size: int, dtype: Any) -> Kernels:
    job = (key_size, value_size, jnp.dtype(dtype))
    own = {name: Kernel(module.unsupported_step(*job)) for name, module in STEP_KERNELS.items()}
    return own | {"gpu": HOPPER_ALONE}


def kda_step(
    q: Array,
    k: Array,
    v: Array,
    gate: Array,
    beta: Array,
    a_log: Array,
    dt_bias: Array,
    state: Array,
    lower_bound: float | None = -5.0,
    *,
    reset: Array | None = None,
    active: Array | None = None,
    implementation: str | None = None,
    interpret: Interpret = False,
) -> tuple[Array, Array]:
    """`kda` for one token, in float32. Under a jit that donates `state`, it is updated in place.

    Args:
        q: Queries [B, H, K].
        k: Keys [B, H, K].
        v: Values [B, H, V].
        gate: Decay logits [B, H, K].
        beta: Write strengths [B, H].
        a_log: [H].
        dt_bias: [H, K].
        state: [B, H, K, V].
        lower_bound: As for `kda`.
        reset: [B]. These rows start from an empty state, whatever `state` holds.
        active: [B]. The other rows have no token: their output is 0, and only `reset` changes them.
        implementation: "tpu", "hopper", or "xla", which is also the "reference". None picks by the
            mesh's device.
        interpret: Whether to run the Pallas kernel in the interpreter.

    Returns:
        The output [B, H, V] and the new float32 state.
    """
    if q.ndim != 3 or v.ndim != 3:
        raise ValueError(f"kda_step: q and v must be [B, H, D], not {q.shape} and {v.shape}.")
    if state is None:
        raise ValueError("kda_step: state cannot be None; an empty one is zeros of [B, H, K, V].")
    lower_bound = static_bound("kda_step", lower_bound)
    check_arguments("kda_step", q, k, v, gate, beta, a_log, dt_bias, state)
    reset = jnp.zeros(len(q), bool) if reset is None else jnp.asarray(reset, bool)
    active = jnp.ones(len(q), bool) if active is None else jnp.asarray(active, bool)
    if not reset.shape == active.shape == (len(q),):
        shapes = f"{reset.shape} and {active.shape}"
        raise ValueError(f"kda_step: reset and active must be {(len(q),)}, not {shapes}.")
    kernels = step_kernels(q.shape[-1], v.shape[-1], q.dtype)
    implementation = resolve("kda_step", kernels, implementation, interpret)
    arrays = (q, k, v, gate, beta, a_log, dt_bias, state, reset, active)
    return _run(arrays, lower_bound, implementation, interpret)


def _plain_step(*arrays: Array, lower_bound: float | None) -> tuple[Array, Array]:
    q, k, v, gate, beta, a_log, dt_bias, state, reset, active = arrays
    dtype = v.dtype
    q, k, log_decay = activate(q, k, gate, a_log[:, None], dt_bias, lower_bound)
    q, k, v, log_decay, beta = (
        jnp.where(active[:, None, None], x, 0) for x in (q, k, v, log_decay, beta[..., None])
    )
    state, decay = jnp.where(reset[:, None, None, None], 0, state), jnp.exp(log_decay)
    # With the decay folded into the key and the query, one pass over the state serves both.
    read = jnp.matmul(jnp.stack([k, q], -2) * decay[..., None, :], state, precision="highest")
    written = beta * (v - read[..., 0, :])
    out = read[..., 1, :] + jnp.sum(q * k, -1, keepdims=True) * written
    # Or XLA computes these again, from the convolution on, for every element of the state.
    k, written, decay = jax.lax.optimization_barrier((k, written, decay))
    return out.astype(dtype), state * decay[..., None] + k[..., None] * written[..., None, :]


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _run(
    arrays: tuple[Any, ...], lower_bound: float | None, implementation: str, interpret: Interpret
) -> tuple[Array, Array]:
    local: Callable[..., tuple[Array, Array]] = functools.partial(
        _plain_step, lower_bound=lower_bound
    )
    if (kernels := STEP_KERNELS.get(implementation)) and arrays[0].size:
        options: dict[str, Any] = {"lower_bound": lower_bound, "interpret": interpret}
        step: Any = functools.partial(kernels.fused_step, **options)
        if implementation == "hopper":  # JAX cannot batch its update in place.
            step = jax.custom_batching.sequential_vmap(step)
        fused = jax.custom_jvp(lambda *arrays: step(*arrays))
        fused.defjvp(functools.partial(jax.jvp, local))  # Gradients are left to XLA.
        local = fused
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return local(*arrays)
    batch, heads, size = jax.typeof(arrays[0]).sharding.spec
    if size:
        raise ValueError("kda_step: only the batch and head axes of q may be sharded.")
    both = P(batch, heads)
    specs = (*[both] * 5, P(heads), P(heads), both, P(batch), P(batch))
    return jax.shard_map(local, out_specs=both, check_vma=False)(*map(jax.reshard, arrays, specs))
