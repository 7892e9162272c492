"""KDA on one piece of a sequence, whose other pieces run at the same time elsewhere.

A piece maps its incoming state S to A S + Z, and its outputs are affine in S as well. Running the
recurrence on the values [v | 0] from the state [0 | I] finds both maps in one pass: the state ends
as [Z | A], and the output is [what it would be from S = 0 | the queries with which S is read].
"""

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from pallas_kernels.arrays import matmul
from pallas_kernels.delta_attention import hopper, tpu
from pallas_kernels.delta_attention.api import kda, kda_kernels
from pallas_kernels.devices import Interpret, resolve


def kda_piece(
    q: Array,
    k: Array,
    v: Array,
    gate: Array,
    beta: Array,
    a_log: Array,
    dt_bias: Array,
    lower_bound: float | None,
    segment_ids: Array | None,
    exchange: Partial,
    implementation: str | None = None,
    interpret: Interpret = False,
) -> Array:
    """Takes what `kda` takes, and returns its output from the state that `exchange` supplies.

    `exchange(A, Z)` gets this piece's transition [B, H, K, K] and its final state from a zero start
    [B, H, K, V], both float32. It must return the state [B, H, K, V] that the earlier pieces leave,
    having used each piece's pair only as A S + Z.
    """
    batch, _, heads, size = q.shape
    kernels = kda_kernels(size, v.shape[-1], q.dtype, lower_bound, gate.dtype)
    implementation = resolve("kda_piece", kernels, implementation, interpret)
    if implementation == "tpu":
        arrays = (q, k, v, gate, beta, a_log, dt_bias, segment_ids, exchange)
        assert lower_bound is not None
        return tpu.fused_piece(*arrays, lower_bound, interpret)
    if implementation == "hopper":
        assert lower_bound is not None
        inputs = (q, k, v, gate, beta, a_log, dt_bias)
        return hopper.fused_piece(inputs, segment_ids, exchange, lower_bound, interpret)

    def run(values: Array, state: Array) -> tuple[Array, Array]:
        options = (lower_bound, state, segment_ids, implementation, interpret)
        return kda(q, k, values, gate, beta, a_log, dt_bias, *options)

    empty = jnp.zeros((batch, heads, size, v.shape[-1]), jnp.float32)
    identity = jnp.broadcast_to(jnp.eye(size, dtype=jnp.float32), (batch, heads, size, size))
    if implementation == "gpu":  # Its kernel has no room for values twice as wide.
        (out, final), (readers, transition) = run(v, empty), run(jnp.zeros_like(k), identity)
    else:
        values = jnp.concatenate([v, jnp.zeros_like(k)], axis=-1)
        both = run(values, jnp.concatenate([empty, identity], axis=-1))
        (out, readers), (final, transition) = (jnp.split(x, [v.shape[-1]], axis=-1) for x in both)
    recalled = matmul(readers.swapaxes(1, 2), exchange(transition, final), q.dtype)
    return (out + recalled.swapaxes(1, 2)).astype(v.dtype)
