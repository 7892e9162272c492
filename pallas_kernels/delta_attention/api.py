"""The public KDA op: checks its arguments and picks an implementation."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P

from pallas_kernels.delta_attention import gpu, hopper, reference, tpu, xla
from pallas_kernels.devices import Interpret, Kernel, Kernels, choose, resolve, target_platform


def kda_kernels(
    key_size: int, value_size: int, dtype: Any, lower_bound: float | None, gate_dtype: Any = None
) -> Kernels:
    job = (key_size, value_size, jnp.dtype(dtype), lower_bound)
    widest = jnp.promote_types(dtype, gate_dtype or dtype)
    drawback = None
    if jnp.dtype(dtype) == jnp.float32:
        drawback = "in float32 the GPU kernel has no tensor cores to use"
    return {
        "tpu": Kernel(tpu.unsupported(*job)),
        "hopper": Kernel(hopper.unsupported(key_size, value_size, widest, lower_bound)),
        "gpu": Kernel(gpu.unsupported(*job), drawback),
    }


def choose_kda(
    key_size: int, value_size: int, dtype: Any, lower_bound: float | None
) -> tuple[str, str | None]:
    """Returns the implementation that `kda` picks on the current mesh, and why if it falls back."""
    return choose(kda_kernels(key_size, value_size, dtype, lower_bound))


def kda(
    q: Array,
    k: Array,
    v: Array,
    gate: Array,
    beta: Array,
    a_log: Array,
    dt_bias: Array,
    lower_bound: float | None = -5.0,
    initial_state: Array | None = None,
    segment_ids: Array | None = None,
    implementation: str | None = None,
    interpret: Interpret = False,
) -> tuple[Array, Array]:
    """Kimi Delta Attention. Per head and token, with q and k L2-normalised and q scaled by K^-1/2:

        S <- diag(exp g) S;    S <- S + beta k (v - S'k)';    out = S'q

    Differentiable in every floating-point argument, through both results. On an explicit mesh, the
    batch and head axes of `q` may be sharded, and the other arguments follow them.

    Args:
        q: Queries [B, T, H, K], after the convolution. Matmul operands are rounded to their dtype.
        k: Keys [B, T, H, K], of the same dtype.
        v: Values [B, T, H, V], of the same dtype.
        gate: Decay logits [B, T, H, K].
        beta: Write strengths [B, T, H], in (0, 1).
        a_log: [H].
        dt_bias: [H, K].
        lower_bound: K3's log-decay is g = lower_bound * sigmoid(exp(a_log) * (gate + dt_bias)).
            None gives Kimi Linear's, g = -exp(a_log) * softplus(gate + dt_bias).
        initial_state: [B, H, K, V], for each row's first document. Zeros by default.
        segment_ids: [B, T]. A change starts a new document. 0 is padding, which is skipped as if
            it were not there, and whose output is 0.
        implementation: "reference", "xla", "tpu", "hopper" or "gpu". One that cannot do the job
            raises ValueError. None picks one that can, for the mesh's device. Only
            "reference" allows `jax.jvp` and second derivatives.
        interpret: Whether to run a Pallas kernel in the interpreter, which works on any device.

    Returns:
        The output [B, T, H, V], and the float32 state [B, H, K, V] after the last real token.
    """
    if q.ndim != 4 or v.ndim != 4:
        raise ValueError(f"kda: q and v must be [B, T, H, D], not {q.shape} and {v.shape}.")
    lower_bound = static_bound("kda", lower_bound)
    check_arguments("kda", q, k, v, gate, beta, a_log, dt_bias, initial_state, segment_ids)
    if implementation is None and q.shape[1] == 1:
        implementation = "reference"
    kernels = kda_kernels(q.shape[-1], v.shape[-1], q.dtype, lower_bound, gate.dtype)
    implementation = resolve("kda", kernels, implementation, interpret)
    arrays = (q, k, v, gate, beta, a_log, dt_bias, initial_state, segment_ids)
    return _run(arrays, lower_bound, implementation, interpret)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _run(
    arrays: tuple[Any, ...], lower_bound: float | None, implementation: str, interpret: Interpret
) -> tuple[Array, Array]:
    implementations: dict[str, Any] = {
        "reference": reference.recurrent_kda,
        # Short chunks do the least arithmetic; accelerators gain more from fewer, larger steps.
        "xla": functools.partial(xla.chunked_kda, chunk=16 if target_platform() == "cpu" else 64),
        "tpu": functools.partial(tpu.fused_kda, interpret=interpret),
        "hopper": functools.partial(hopper.fused_kda, interpret=interpret),
        "gpu": functools.partial(gpu.fused_kda, interpret=interpret),
    }

    def local(*arrays: Any) -> tuple[Array, Array]:
        *inputs, state, segment_ids = arrays
        q, _, v, *_ = inputs
        if state is None and (implementation in ("reference", "xla") or q.size == 0):
            shape = (len(q), *q.shape[2:], v.shape[-1])
            state = jnp.zeros_like(q, jnp.float32, shape)
        if q.size == 0:
            return v, state
        return implementations[implementation](*inputs, state, segment_ids, lower_bound)

    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return local(*arrays)
    batch, length, heads, size = jax.typeof(arrays[0]).sharding.spec
    if length or size:
        raise ValueError("kda: only the batch and head axes of q may be sharded.")
    tokens, state = P(batch, None, heads), P(batch, heads)
    specs = (*[tokens] * 5, P(heads), P(heads), state, P(batch))
    arrays = tuple(
        x if x is None else jax.reshard(x, s) for x, s in zip(arrays, specs, strict=True)
    )
    return jax.shard_map(local, out_specs=(tokens, state), check_vma=False)(*arrays)


def check_arguments(
    op: str,
    q: Array,
    k: Array,
    v: Array,
    gate: Array,
    beta: Array,
    a_log: Array,
    dt_bias: Array,
    state: Array | None,
    segment_ids: Array | None = None,
) -> None:
    *leading, heads, size = q.shape
    state_name = "initial_state" if op == "kda" else "state"
    expected = {
        "k": (k, q.shape),
        "v": (v, (*leading, heads, v.shape[-1])),
        "gate": (gate, q.shape),
        "beta": (beta, (*leading, heads)),
        "a_log": (a_log, (heads,)),
        "dt_bias": (dt_bias, (heads, size)),
        state_name: (state, (len(q), heads, size, v.shape[-1])),
        "segment_ids": (segment_ids, tuple(leading)),
    }
    for name, (array, shape) in expected.items():
        if array is not None and array.shape != shape:
            raise ValueError(f"{op}: with q {q.shape}, {name} must be {shape}, not {array.shape}.")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in (jnp.bfloat16, jnp.float32, jnp.float64):
        # float16 is left out because the decay factors reach e^40.
        raise ValueError(
            f"{op}: q, k and v must all be bfloat16, float32 or float64, "
            f"not {q.dtype}, {k.dtype} and {v.dtype}."
        )


def static_bound(op: str, lower_bound: Any) -> float | None:
    """The kernels are compiled for one bound."""
    if lower_bound is None:
        return None
    if isinstance(lower_bound, jax.core.Tracer):
        raise ValueError(f"{op}: lower_bound cannot be traced; make it a static argument of jit.")
    if not -math.inf < float(lower_bound) < 0:
        raise ValueError(f"{op}: lower_bound must be negative, or None, not {lower_bound}.")
    return float(lower_bound)
