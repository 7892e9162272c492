"""Sums over heads of every query's logit for every key, on a TPU.

XLA would write each head's logits to HBM and read them back, which takes several times as long as
multiplying does. Here they stay in VMEM.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, Ref, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.arrays import LANES, largest_divisor, matmul, matmul_transposed
from pallas_kernels.devices import Interpret

VMEM_BYTES = 48 * 2**20


def suits(queries: int, keys: int) -> bool:
    return queries % LANES == 0 and keys % LANES == 0


def _block(length: int, most: int) -> int:
    return LANES * largest_divisor(length // LANES, most // LANES)


def _call(kernel: Callable[..., None], name: str, summed: int, **options: Any) -> Any:
    """The kernel adds up along the last `summed` axes of its grid."""
    semantics: Any = ("parallel",) * (len(options["grid"]) - summed) + ("arbitrary",) * summed
    settings = pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=VMEM_BYTES)
    return pl.pallas_call(kernel, name=name, compiler_params=settings, **options)


def _is_column(x: Ref, column: Any) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, x.shape, 1) == column


def _column(x: Ref, column: Any) -> Array:
    return jnp.where(_is_column(x, column), x[...], 0.0).sum(1, keepdims=True)


def _scores_kernel(heads: Ref, weights: Ref, keys: Ref, scores: Ref) -> None:
    scores[...] = jnp.zeros(scores.shape, jnp.float32)

    @pl.loop(0, heads.shape[0])
    def _add(head: Any) -> None:
        logits = matmul_transposed(heads[head], keys[...])
        scores[...] += _column(weights, head) * jnp.maximum(logits, 0.0)


def _gradients_kernel(*refs: Ref) -> None:
    heads, weights, keys, d_scores, d_heads, d_weights, d_keys = refs

    @pl.when(pl.program_id(2) == 0)
    def _start() -> None:
        d_heads[...] = jnp.zeros(d_heads.shape, jnp.float32)
        d_weights[...] = jnp.zeros(d_weights.shape, jnp.float32)

    d_keys[...] = jnp.zeros(d_keys.shape, jnp.float32)

    @pl.loop(0, heads.shape[0])
    def _add(head: Any) -> None:
        logits = matmul_transposed(heads[head], keys[...])
        passed = jnp.where(logits > 0, d_scores[...], 0.0)
        d_weight = (passed * logits).sum(1, keepdims=True)
        d_weights[...] += jnp.where(_is_column(weights, head), d_weight, 0.0)
        d_logits = passed * _column(weights, head)
        d_heads[head] += matmul(d_logits, keys[...], keys.dtype)
        d_keys[...] += matmul(d_logits.T, heads[head], keys.dtype)


def _layout(heads: Array, keys: Array) -> tuple[tuple[int, ...], list[pl.BlockSpec]]:
    """The grid, and the blocks of the heads, their weights, the keys and the scores."""
    batch, count, length, size = heads.shape
    rows, columns = _block(length, 256), _block(keys.shape[1], 1024)
    return (batch, length // rows, keys.shape[1] // columns), [
        pl.BlockSpec((None, count, rows, size), lambda b, i, j: (b, 0, i, 0)),
        pl.BlockSpec((None, rows, count), lambda b, i, j: (b, i, 0)),
        pl.BlockSpec((None, columns, size), lambda b, i, j: (b, j, 0)),
        pl.BlockSpec((None, rows, columns), lambda b, i, j: (b, i, j)),
    ]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def index_scores(heads: Array, weights: Array, keys: Array, interpret: Interpret) -> Array:
    """Takes heads [B, J, T, E], weights [B, T, J] and keys [B, S, E], and gives [B, T, S]."""
    grid, (*inputs, output) = _layout(heads, keys)
    shape = ShapeDtypeStruct((*weights.shape[:2], keys.shape[1]), jnp.float32)
    specs = {"grid": grid, "in_specs": inputs, "out_specs": output, "out_shape": shape}
    return _call(_scores_kernel, "index_scores", 0, interpret=interpret, **specs)(
        heads, weights, keys
    )


def _backward(
    interpret: Interpret, inputs: tuple[Array, ...], d_scores: Array
) -> tuple[Array, ...]:
    """Each block of queries gives its own part of the keys' gradient, so that none need wait."""
    (heads, weights, keys), (grid, specs) = inputs, _layout(inputs[0], inputs[2])
    parts = pl.BlockSpec(
        (None, None, keys.shape[1] // grid[2], keys.shape[2]), lambda *at: (*at, 0)
    )
    shapes = (heads.shape, weights.shape, (*grid[:2], *keys.shape[1:]))
    d_heads, d_weights, d_keys = _call(
        _gradients_kernel,
        "index_gradients",
        1,
        interpret=interpret,
        grid=grid,
        in_specs=specs,
        out_specs=[*specs[:2], parts],
        out_shape=[ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
    )(*inputs, d_scores)
    return d_heads.astype(heads.dtype), d_weights, d_keys.sum(1).astype(keys.dtype)


index_scores.defvjp(lambda *arguments: (index_scores(*arguments), arguments[:3]), _backward)


def _mean_weights_kernel(q: Ref, k: Ref, log_total: Ref, mean: Ref) -> None:
    head = pl.program_id(3)

    @pl.when(head == 0)
    def _start() -> None:
        mean[...] = jnp.zeros(mean.shape, jnp.float32)

    logits = matmul_transposed(q[...], k[...])
    mean[...] += jnp.exp(logits - _column(log_total, head)) / log_total.shape[1]


def mean_weights(q: Array, k: Array, log_total: Array, interpret: Interpret) -> Array:
    """Takes q [B, H, T, K], k [B, H, S, K] and `log_total` [B, T, H], and gives [B, T, S]."""
    (batch, heads, length, size), keys = q.shape, k.shape[2]
    rows, columns = _block(length, 1024), _block(keys, 1024)
    return _call(
        _mean_weights_kernel,
        "mean_attention",
        1,
        interpret=interpret,
        grid=(batch, length // rows, keys // columns, heads),
        in_specs=[
            pl.BlockSpec((None, None, rows, size), lambda b, i, j, h: (b, h, i, 0)),
            pl.BlockSpec((None, None, columns, size), lambda b, i, j, h: (b, h, j, 0)),
            pl.BlockSpec((None, rows, heads), lambda b, i, j, h: (b, i, 0)),
        ],
        out_specs=pl.BlockSpec((None, rows, columns), lambda b, i, j, h: (b, i, j)),
        out_shape=ShapeDtypeStruct((batch, length, keys), jnp.float32),
    )(q, k, log_total)
