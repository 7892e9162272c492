"""Per-Head Muon's update: momentum made orthogonal, one head, expert and layer at a time."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.parallel.sharding import innermost_first, shards, spec, spec_of
from pallas_kernels.arrays import matmul, pad_to_multiple

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
UPDATE_RMS = 0.2  # About that of AdamW's updates, so the two share a learning rate and decay.


def orthogonalize(x: Array, dtype: Any) -> Array:
    """Brings the singular values of each matrix in x [N, n, m] near 1, with matmuls in `dtype`."""
    if x.shape[-2] > x.shape[-1]:
        return orthogonalize(x.mT, dtype).mT
    a, b, c = NEWTON_SCHULZ

    def step(_: int, x: Array) -> Array:
        gram = matmul(x, x.mT, dtype)
        return a * x + matmul(b * gram + c * matmul(gram, gram, dtype), x, dtype)

    x = x / (jnp.linalg.norm(x, axis=(-2, -1), keepdims=True) + 1e-12)
    return jax.lax.fori_loop(0, NEWTON_SCHULZ_STEPS, step, x)


def orthogonalize_flops(rows: int, columns: int) -> int:
    short, long = sorted((rows, columns))
    return NEWTON_SCHULZ_STEPS * 2 * short**2 * (2 * long + short)


@jax.jit(static_argnames=("heads", "dtype"))
def muon_update(momentum: Array, heads: int, dtype: Any) -> Array:
    """Takes [..., in, heads * out], and treats every [in, out] block as a matrix of its own."""
    if spec() is None:
        return _update_shard(momentum, heads, dtype, (None, None))
    rows, columns = spec_of(momentum)[-2:]
    if heads > 1:  # The columns are split between heads, never inside one.
        heads, columns = heads // shards(columns), None
    local = functools.partial(_update_shard, heads=heads, dtype=dtype, splits=(rows, columns))
    return jax.shard_map(local, out_specs=spec_of(momentum), check_vma=False)(momentum)


def _update_shard(momentum: Array, heads: int, dtype: Any, splits: tuple[Any, Any]) -> Array:
    """The devices trade their slices of all the matrices for a few whole ones each, and back."""
    by_head = momentum.reshape(*momentum.shape[:-1], heads, -1).swapaxes(-2, -3)
    blocks = by_head.reshape(-1, *by_head.shape[-2:])
    trades = innermost_first((None, *splits))
    count = len(blocks)
    blocks = pad_to_multiple(
        blocks, math.prod(jax.lax.axis_size(name) for _, name in trades), axis=0
    )
    for axis, name in trades:
        blocks = jax.lax.all_to_all(blocks, name, 0, axis, tiled=True)
    blocks = orthogonalize(blocks, dtype) * (UPDATE_RMS * max(blocks.shape[1:]) ** 0.5)
    for axis, name in reversed(trades):
        blocks = jax.lax.all_to_all(blocks, name, axis, 0, tiled=True)
    return blocks[:count].reshape(by_head.shape).swapaxes(-2, -3).reshape(momentum.shape)
