"""The gated norm in one pass a direction. To sum over each head, XLA would lay x out anew."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.arrays import LANES, lane_groups, largest_divisor, pad_to_multiple
from pallas_kernels.devices import Interpret


def suits(length: int, head_size: int) -> bool:
    return length >= LANES and head_size == LANES


def _factors(x_ref: Any, gate_ref: Any, head: slice, epsilon: float) -> tuple[Array, Array, Array]:
    """One head's inverse RMS, its normalised values, and its gate."""
    x, gate = (ref[:, head].astype(jnp.float32) for ref in (x_ref, gate_ref))
    scale = jax.lax.rsqrt(jnp.sum(x * x, axis=1, keepdims=True) * (1 / LANES) + epsilon)
    return scale, x * scale, jax.nn.sigmoid(gate)


def _forward_kernel(
    x_ref: Any, gate_ref: Any, weight_ref: Any, out_ref: Any, *, epsilon: float
) -> None:
    for head in lane_groups(x_ref):
        _, unit, gate = _factors(x_ref, gate_ref, head, epsilon)
        out_ref[:, head] = (unit * weight_ref[...] * gate).astype(out_ref.dtype)


def _backward_kernel(*refs: Any, epsilon: float) -> None:
    x_ref, gate_ref, weight_ref, d_out_ref, d_x_ref, d_gate_ref, d_weight_ref = refs
    d_weight = jnp.zeros_like(weight_ref)
    for head in lane_groups(x_ref):
        scale, unit, gate = _factors(x_ref, gate_ref, head, epsilon)
        d_normed = d_out_ref[:, head] * gate
        d_weight += jnp.sum(d_normed * unit, axis=0, keepdims=True)
        d_unit = d_normed * weight_ref[...]
        along = d_unit * unit
        d_gate_ref[:, head] = (along * (1 - gate)).astype(d_gate_ref.dtype)
        mean = jnp.sum(along, axis=1, keepdims=True) * (1 / LANES)
        d_x_ref[:, head] = ((d_unit - unit * mean) * scale).astype(d_x_ref.dtype)
    d_weight_ref[...] = d_weight


def _call(arrays: tuple[Array, ...], epsilon: float, interpret: Interpret) -> Any:
    """Takes x, the gate, the weight and, for the backward pass, the output's gradient."""
    batch, length, channels = arrays[0].shape
    width = LANES * largest_divisor(channels // LANES, 8)
    rows = LANES * largest_divisor(length // LANES, 4)
    grid = (batch, length // rows, channels // width)
    tokens = pl.BlockSpec((None, rows, width), lambda *at: at)
    call = functools.partial(
        pl.pallas_call,
        grid=grid,
        in_specs=[tokens, tokens, pl.BlockSpec((1, LANES), lambda *_: (0, 0)), tokens][
            : len(arrays)
        ],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel",) * 3, vmem_limit_bytes=48 * 2**20
        ),
        interpret=interpret,
    )
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays[:2]]
    if len(arrays) == 3:
        kernel = functools.partial(_forward_kernel, epsilon=epsilon)
        return call(kernel, shapes[0], out_specs=tokens, name="norm_forward")(*arrays)
    by_block = pl.BlockSpec((None, None, None, 1, LANES), lambda *at: (*at, 0, 0))
    return call(
        functools.partial(_backward_kernel, epsilon=epsilon),
        [*shapes, jax.ShapeDtypeStruct((*grid, 1, LANES), jnp.float32)],
        out_specs=[tokens, tokens, by_block],
        name="norm_backward",
    )(*arrays)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _norm(arrays: tuple[Array, ...], epsilon: float, interpret: Interpret) -> Array:
    return _call(arrays, epsilon, interpret)


def _backward(epsilon: float, interpret: Interpret, arrays: Any, d_out: Array) -> tuple[Any]:
    d_x, d_gate, d_weight = _call((*arrays, d_out), epsilon, interpret)
    return ((d_x, d_gate, d_weight.sum((0, 1, 2))),)


_norm.defvjp(lambda arrays, *options: (_norm(arrays, *options), arrays), _backward)


def fused_norm(x: Array, gate: Array, weight: Array, epsilon: float, interpret: Interpret) -> Array:
    """See `gated_norm`."""
    arrays = (
        pad_to_multiple(x, LANES),
        pad_to_multiple(gate, LANES),
        weight.astype(jnp.float32)[None],
    )
    return _norm(arrays, epsilon, interpret)[:, : x.shape[1]]
