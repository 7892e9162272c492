"""Calls the GPU kernels. Arrays are read as [B, T, H * D], which is how projections write them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from pallas_kernels.arrays import pad_to_multiple
from pallas_kernels.delta_attention.gpu.chunk import CHUNK, Tokens, keep
from pallas_kernels.delta_attention.gpu.gradients import gradients_kernel
from pallas_kernels.delta_attention.gpu.prepare import prepare_kernel
from pallas_kernels.delta_attention.gpu.scan import Trace, reverse_scan_kernel, scan_kernel
from pallas_kernels.delta_attention.inputs import (
    Prepared,
    beta_gradient,
    kernel_beta,
    l2_normalize,
    make_tags,
    unsupported_bound,
)
from pallas_kernels.devices import (
    Interpret,
    import_triton,
    is_large_gpu,
    lacks_triton,
)
from pallas_kernels.recomputation import kept_from

HEAD_SIZES = (32, 64, 128)


class Launch(NamedTuple):
    block: int  # Key channels at a time, or for a scan the values that one program carries.
    warps: int
    stages: int  # Of a loop's loads that are in flight.


class Blocks(NamedTuple):
    prepare: Launch
    scan: Launch
    gradients: Launch


def choose_blocks(dtype: Any) -> Blocks:
    """Chosen by the compiler's report of shared memory and spills, not by timing."""
    if dtype == jnp.float32:
        return Blocks(Launch(16, 8, 1), Launch(32, 8, 1), Launch(16, 8, 1))
    # Hopper's matmuls take 64 rows. Before it, 32 spill less, and an L4 has no room for more.
    values = 64 if is_large_gpu() else 32
    return Blocks(Launch(16, 4, 1), Launch(values, 4, 2), Launch(16, 4, 1))


class _Options(NamedTuple):
    lower_bound: float
    interpret: Interpret
    blocks: Blocks


def unsupported(
    key_size: int, value_size: int, dtype: jnp.dtype, lower_bound: float | None
) -> str | None:
    """Says why the kernels cannot take this job, if they cannot."""
    if reason := unsupported_bound("GPU", lower_bound):
        return reason
    if key_size not in HEAD_SIZES or value_size not in HEAD_SIZES:
        sizes = f"keys of {key_size} and values of {value_size}"
        return f"the GPU kernel needs heads of 32, 64 or 128, not {sizes}"
    if dtype not in (jnp.bfloat16, jnp.float32):
        return f"the GPU kernel needs bfloat16 or float32, not {dtype}"
    if dtype == jnp.float32 and not is_large_gpu():
        return "the GPU kernel needs bfloat16, or for float32 the shared memory of an H100"
    return lacks_triton()


def _call(
    kernel: Callable[..., None], name: str, launch: Launch, options: _Options, **layout: Any
) -> Any:
    parameters = import_triton().CompilerParams(num_warps=launch.warps, num_stages=launch.stages)
    return pl.pallas_call(
        kernel, name=name, compiler_params=parameters, interpret=options.interpret, **layout
    )


class _ByChunk:
    """The blocks of a program that has one chunk of one head."""

    def __init__(self, tokens: Tokens):
        batch, heads, length = tokens.beta.shape
        self.grid, self.size = (length // CHUNK, heads, batch), tokens.q.shape[-1] // heads
        self.tags = pl.BlockSpec((None, CHUNK), lambda c, h, b: (b, c))
        beta = pl.BlockSpec((None, None, CHUNK), lambda c, h, b: (b, h, c))
        channel = pl.BlockSpec((self.size,), lambda c, h, b: (h,))
        self.tokens = Tokens._make([*[self.flat(self.size)] * 3, beta, channel, channel])

    def flat(self, size: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, CHUNK, size), lambda c, h, b: (b, c, h))

    def rows(self, size: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, CHUNK, size), lambda c, h, b: (b, h, c, 0))

    def each(self, *shape: int) -> pl.BlockSpec:
        whole = [0] * len(shape)
        return pl.BlockSpec((None, None, None, *shape), lambda c, h, b: (b, h, c, *whole))


def _prepare(tokens: Tokens, tags: Array, options: _Options) -> Prepared:
    blocks, launch = _ByChunk(tokens), options.blocks.prepare
    (chunks, heads, batch), size = blocks.grid, blocks.size
    widths = (size, size, size, CHUNK, CHUNK)
    shapes = [ShapeDtypeStruct((*tokens.beta.shape, n), tokens.q.dtype) for n in widths]
    kept = ShapeDtypeStruct((batch, heads, chunks, size), jnp.float32)
    kernel = functools.partial(
        prepare_kernel, lower_bound=options.lower_bound, channels=min(launch.block, size)
    )
    return _call(
        kernel,
        "kda_prepare",
        launch,
        options,
        grid=blocks.grid,
        in_specs=(blocks.tokens, blocks.tags),
        out_specs=[Prepared._make([*map(blocks.rows, widths), blocks.each(size)])],
        out_shape=[Prepared._make([*shapes, kept])],
    )(tokens, tags)[0]


def _scan(
    prepared: Prepared, tags: Array, x: Array, state: Array, options: _Options, mode: str
) -> tuple[Array, Array, Any]:
    """`mode` is "forward", "traced" (for a later backward pass) or "reverse"."""
    batch, heads, size, value_size = state.shape
    length, launch = tags.shape[1], options.blocks.scan
    block = min(launch.block, value_size)
    parts, chunks = value_size // block, length // CHUNK

    def whole_head(array: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, *array.shape[2:]), lambda v, h, b: (b, h, 0, 0))

    def by_chunk(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, chunks, block, width), lambda v, h, b: (b, h, 0, v, 0))

    values = pl.BlockSpec((None, length, block), lambda v, h, b: (b, 0, h * parts + v))
    states = pl.BlockSpec((None, None, size, block), lambda v, h, b: (b, h, 0, v))
    row = pl.BlockSpec((None, length), lambda v, h, b: (b, 0))
    widths = {"forward": None, "traced": Trace(size, CHUNK), "reverse": size}[mode]
    traced = jax.tree.map(
        lambda n: ShapeDtypeStruct((batch, heads, chunks, value_size, n), x.dtype), widths
    )
    return _call(
        reverse_scan_kernel if mode == "reverse" else scan_kernel,
        "kda_reverse_scan" if mode == "reverse" else "kda_scan",
        launch,
        options,
        grid=(parts, heads, batch),
        in_specs=(jax.tree.map(whole_head, prepared), row, values, states),
        out_specs=(values, states, jax.tree.map(by_chunk, widths)),
        out_shape=(*(ShapeDtypeStruct(y.shape, y.dtype) for y in (x, state)), traced),
    )(prepared, tags, x, state)


def _gradients(
    tokens: Tokens,
    tags: Array,
    trace: Trace,
    cotangents: tuple[Array, Array, Array],
    options: _Options,
) -> Tokens:
    batch, heads, chunks, value_size, size = trace.states.shape
    launch = options.blocks.gradients
    blocks = _ByChunk(tokens)
    states, values = blocks.each(value_size, size), blocks.flat(value_size)
    sums = ShapeDtypeStruct((batch, heads, chunks, size), jnp.float32)
    shapes = [ShapeDtypeStruct(x.shape, x.dtype) for x in tokens[:4]]
    kernel = functools.partial(
        gradients_kernel, lower_bound=options.lower_bound, channels=min(launch.block, size)
    )
    traced = Trace(states, blocks.each(value_size, CHUNK))
    [grads] = _call(
        kernel,
        "kda_gradients",
        launch,
        options,
        grid=blocks.grid,
        in_specs=(blocks.tokens, blocks.tags, traced, states, values, values),
        out_specs=[blocks.tokens._replace(rate=blocks.each(size), bias=blocks.each(size))],
        out_shape=[Tokens._make([*shapes, sums, sums])],
    )(tokens, tags, trace, *cotangents)

    def unnormalize(d_unit: Array, x: Array, scale: float) -> Array:
        """Left to XLA: it needs all of a head's channels at once."""
        by_head = keep(tags[..., None] & 1 == 1, x).reshape(*tags.shape, heads, size)
        _, pullback = jax.vjp(lambda y: l2_normalize(y.astype(jnp.float32)) * scale, by_head)
        return pullback(d_unit.reshape(by_head.shape).astype(jnp.float32))[0].reshape(x.shape)

    return Tokens(
        unnormalize(grads.q, tokens.q, size**-0.5),
        unnormalize(grads.k, tokens.k, 1.0),
        grads.gate,
        beta_gradient(grads.beta, tokens.beta),
        *(x.sum((0, 2)).ravel() for x in (grads.rate, grads.bias)),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _kda(
    tokens: Tokens, v: Array, state: Array, tags: Array, options: _Options
) -> tuple[Array, Array]:
    return _scan(_prepare(tokens, tags, options), tags, v, state, options, "forward")[:2]


def _kda_forward(
    tokens: Tokens, v: Array, state: Array, tags: Array, options: _Options
) -> tuple[tuple[Array, Array], Any]:
    prepared = _prepare(tokens, tags, options)
    out, state, trace = _scan(prepared, tags, v, state, options, "traced")
    out, prepared, trace = kept_from("matmuls", (out, prepared, trace))
    return (out, state), (tokens, tags, prepared, trace)


def _kda_backward(
    options: _Options, residuals: Any, cotangents: tuple[Array, Array]
) -> tuple[Tokens, Array, Array, None]:
    tokens, tags, prepared, trace = residuals
    d_v, d_state, d_states = _scan(prepared, tags, *cotangents, options, "reverse")
    grads = _gradients(tokens, tags, trace, (d_states, cotangents[0], d_v), options)
    return grads, d_v, d_state, None


_kda.defvjp(_kda_forward, _kda_backward)


def fused_kda(
    q: Array,
    k: Array,
    v: Array,
    gate: Array,
    beta: Array,
    a_log: Array,
    dt_bias: Array,
    state: Array | None,
    segment_ids: Array | None,
    lower_bound: float,
    interpret: Interpret,
    blocks: Blocks | None = None,
) -> tuple[Array, Array]:
    """See `pallas_kernels.kda`."""
    batch, length, heads, size = q.shape
    if segment_ids is None:
        segment_ids = jnp.ones((batch, length), jnp.int32)
    if state is None:
        state = jnp.zeros((batch, heads, size, v.shape[-1]), jnp.float32)
    q, k, v, gate = (pad_to_multiple(x.reshape(batch, length, -1), CHUNK) for x in (q, k, v, gate))
    tokens = Tokens(
        q,
        k,
        gate,
        beta=pad_to_multiple(kernel_beta(beta, segment_ids), CHUNK).mT,
        rate=jnp.repeat(jnp.exp(a_log.astype(jnp.float32)), size),
        bias=dt_bias.astype(jnp.float32).ravel(),
    )
    options = _Options(lower_bound, interpret, blocks or choose_blocks(q.dtype))
    out, state = _kda(tokens, v, state.astype(jnp.float32), make_tags(segment_ids, CHUNK), options)
    return out[:, :length].reshape(batch, length, heads, -1), state
