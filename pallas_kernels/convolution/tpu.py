"""The convolution in one pass over memory a direction, where XLA takes several in float32."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.arrays import (
    LANES,
    divisor_for_cores,
    lane_groups,
    pad_to_multiple,
)
from pallas_kernels.devices import Interpret, cores_per_row

HALO = 16  # The rows read from before a block: the fewest that bfloat16 allows.
MOST_REACH = 8


class Inputs(NamedTuple):
    """The kernels' operands, or references to one block of each."""

    x: Any  # [B, T, C]
    before: Any  # x again, for the rows before a block.
    history: Any  # [B, HALO, C]
    taps: Any  # [W, C], the current token's first.
    links: Any  # [B, 1, T] or None. Bit j - 1: the token j places back is in the same document.


def suits(length: int, channels: int, reach: int) -> bool:
    return length >= LANES and channels % LANES == 0 and 0 < reach <= MOST_REACH


def _masks(refs: Inputs) -> list[Array | None]:
    """For each tap, [rows, LANES] with every bit set where its input is in the row's document."""
    backs = range(refs.taps.shape[0])
    if refs.links is None:
        return [None for _ in backs]
    links = jnp.broadcast_to(refs.links[...], (LANES, refs.x.shape[0])).T
    return [-(links >> back - 1 & 1) if back else None for back in backs]


def _keep(mask: Array | None, x: Array) -> Array:
    """A select would first have to load its mask into one of the few mask registers."""
    bits = jax.lax.bitcast_convert_type
    return x if mask is None else bits(bits(x, jnp.int32) & mask, jnp.float32)


def _filter(
    refs: Inputs, lanes: slice, masks: list[Array | None], is_first: Array
) -> tuple[Array, list[Array]]:
    """Returns the sum before SiLU, and the input that each tap meets."""
    history, before, x = (
        ref[:, lanes].astype(jnp.float32) for ref in (refs.history, refs.before, refs.x)
    )
    window = jnp.concatenate([jnp.where(is_first, history, before), x])
    inputs = [
        _keep(mask, (pltpu.roll(window, back, 0) if back else window)[HALO:])
        for back, mask in enumerate(masks)
    ]
    terms = (x * refs.taps[back : back + 1, lanes] for back, x in enumerate(inputs))
    return functools.reduce(jnp.add, terms), inputs


def _forward_kernel(refs: Inputs, out_ref: Any) -> None:
    masks = _masks(refs)
    for lanes in lane_groups(out_ref):
        total, _ = _filter(refs, lanes, masks, pl.program_id(2) == 0)
        out_ref[:, lanes] = jax.nn.silu(total).astype(out_ref.dtype)


def _backward_kernel(
    refs: Inputs, d_out_ref: Any, d_x_ref: Any, d_before_ref: Any, d_taps_ref: Any
) -> None:
    """Runs the last block first. `d_before_ref` carries its share of the rows before it."""

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        d_before_ref[...] = jnp.zeros_like(d_before_ref)
        d_taps_ref[...] = jnp.zeros_like(d_taps_ref)

    masks, zeros = _masks(refs), jnp.zeros((HALO, LANES), jnp.float32)
    for lanes in lane_groups(d_x_ref):
        total, inputs = _filter(refs, lanes, masks, pl.program_id(2) == pl.num_programs(2) - 1)
        sigmoid = jax.nn.sigmoid(total)
        d_total = d_out_ref[:, lanes] * sigmoid * (1 + total * (1 - sigmoid))
        terms = []
        for back, (mask, x) in enumerate(zip(masks, inputs, strict=True)):
            tap = slice(back, back + 1)
            d_taps_ref[tap, lanes] += jnp.sum(d_total * x, axis=0, keepdims=True)
            term = jnp.concatenate([zeros, _keep(mask, d_total) * refs.taps[tap, lanes]])
            terms.append(pltpu.roll(term, len(term) - back, 0) if back else term)
        d_window = functools.reduce(jnp.add, terms)
        d_x = [d_window[HALO:-HALO], d_window[-HALO:] + d_before_ref[:, lanes]]
        d_x_ref[:, lanes] = jnp.concatenate(d_x).astype(d_x_ref.dtype)
        d_before_ref[:, lanes] = d_window[:HALO]


def _call(inputs: Inputs, d_out: Array | None, interpret: Interpret) -> Any:
    batch, length, channels = inputs.x.shape
    width = LANES * divisor_for_cores(channels // LANES, 32, cores_per_row(batch))
    rows = LANES  # More would spill registers.
    steps = length // rows

    def at(step: Array) -> Array:
        return step if d_out is None else steps - 1 - step

    tokens = pl.BlockSpec((None, rows, width), lambda b, c, t: (b, at(t), c))
    before = pl.BlockSpec(
        (None, HALO, width), lambda b, c, t: (b, jnp.maximum(at(t) * (rows // HALO) - 1, 0), c)
    )
    history = pl.BlockSpec((None, HALO, width), lambda b, c, t: (b, 0, c))
    taps = pl.BlockSpec((len(inputs.taps), width), lambda b, c, t: (0, c))
    links = pl.BlockSpec((None, 1, rows), lambda b, c, t: (b, 0, at(t)))
    specs = Inputs(tokens, before, history, taps, None if inputs.links is None else links)
    call = functools.partial(
        pl.pallas_call,
        grid=(batch, channels // width, steps),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary"), vmem_limit_bytes=48 * 2**20
        ),
        interpret=interpret,
    )
    like_x = jax.ShapeDtypeStruct(inputs.x.shape, inputs.x.dtype)
    if d_out is None:
        return call(
            _forward_kernel, like_x, in_specs=[specs], out_specs=tokens, name="conv_forward"
        )(inputs)
    sums = [(batch, HALO, channels), (batch, *inputs.taps.shape)]
    d_taps = pl.BlockSpec((None, len(inputs.taps), width), lambda b, c, t: (b, 0, c))
    return call(
        _backward_kernel,
        [like_x, *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in sums)],
        in_specs=[specs, tokens],
        out_specs=[tokens, history, d_taps],
        name="conv_backward",
    )(inputs, d_out)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _convolve(
    x: Array, history: Array, taps: Array, links: Array | None, interpret: Interpret
) -> Array:
    return _call(Inputs(x, x, history, taps, links), None, interpret)


def _backward(interpret: Interpret, residuals: tuple[Any, ...], d_out: Array) -> tuple[Any, ...]:
    x, history, taps, links = residuals
    d_x, d_history, d_taps = _call(Inputs(x, x, history, taps, links), d_out, interpret)
    return d_x, d_history.astype(history.dtype), d_taps.sum(0), None


_convolve.defvjp(lambda *arguments: (_convolve(*arguments), arguments[:-1]), _backward)


def fused_convolution(
    x: Array, taps: Array, history: Array, same: list[Array] | None, interpret: Interpret
) -> Array:
    """See `short_convolution`. same[j - 1] is its `_same_document` for j places back."""
    links = None
    if same is not None:
        bits = (mask.astype(jnp.int32) << bit for bit, mask in enumerate(same))
        links = pad_to_multiple(functools.reduce(jnp.bitwise_or, bits), LANES)[:, None]
    history = jnp.pad(history, [(0, 0), (HALO - history.shape[1], 0), (0, 0)])
    out = _convolve(
        pad_to_multiple(x, LANES), history, taps[::-1].astype(jnp.float32), links, interpret
    )
    return out[:, : x.shape[1]]
