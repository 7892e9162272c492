"""KDA as two fused Pallas TPU kernels, one a direction. `tpu_chunk.py` has their maths.

The grid is (row, group of heads, chunk). Chunks run in order, the last first for the backward pass,
and the state stays in VMEM. Arrays are read as [B, T, H * D], which is how projections write them.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.arrays import pad_tokens
from pallas_kernels.delta_attention import tpu_chunk
from pallas_kernels.delta_attention.inputs import TILE_DECAY, documents_by_chunk
from pallas_kernels.delta_attention.tpu_chunk import (
    CHUNK,
    HEAD_SIZE,
    LOG2_E,
    TILE,
    Masks,
    Saved,
    indices,
    keep,
    matmul,
)

LOWEST_BOUND = -TILE_DECAY / TILE
# The backward pass divides by beta, so a real token's beta is held above this.
SMALLEST_BETA = 1e-9
VMEM_BYTES = 56 * 2**20

# A token's tag holds one bit for each of these masks, below its document's number.
_FLAGS = ("real", "continues", "reads", "writes")


class Inputs(NamedTuple):
    """The kernels' operands, or references to one block of each."""

    q: Any  # [B, T, H * D], like k, v and gate
    k: Any
    v: Any
    gate: Any
    beta: Any  # [B, H, 1, T]
    rate: Any  # [1, H * D]: exp(a_log)
    bias: Any  # [1, H * D]
    state: Any  # [B, H, K, V]


def unsupported(
    key_size: int, value_size: int, dtype: jnp.dtype, lower_bound: float | None
) -> str | None:
    """Says why the kernels cannot take this job, if they cannot."""
    if lower_bound is None or lower_bound < LOWEST_BOUND:
        return f"the TPU kernel needs a lower_bound of {LOWEST_BOUND} or more, not {lower_bound}"
    if key_size != HEAD_SIZE or value_size != HEAD_SIZE:
        sizes = f"keys of {key_size} and values of {value_size}"
        return f"the TPU kernel needs heads of {HEAD_SIZE}, not {sizes}"
    if dtype not in (jnp.bfloat16, jnp.float32):
        return f"the TPU kernel needs bfloat16 or float32, not {dtype}"
    return None


def _tags(segment_ids: Array) -> Array:
    """[B, T] -> [B, 1, T]."""
    document = documents_by_chunk(segment_ids, CHUNK)
    before_tile = jnp.pad(document[..., TILE - 1 : -1 : TILE], [(0, 0), (0, 0), (1, 0)])
    flags = {
        "real": segment_ids.reshape(document.shape) != 0,
        "continues": document == jnp.repeat(before_tile, TILE, axis=-1),
        "reads": document == 0,
        "writes": document == document[..., -1:],
    }
    tags = document << len(_FLAGS)
    for bit, name in enumerate(_FLAGS):
        tags |= flags[name].astype(jnp.int32) << bit
    return tags.reshape(len(tags), 1, -1)


def _masks(tags_ref: Any) -> tuple[Masks, Array]:
    """Returns the chunk's masks, and the pairs of tokens that are in one document."""
    t, s = indices()
    if tags_ref is None:
        return Masks(s <= t), t >= 0
    by_column = jnp.broadcast_to(tags_ref[...], (CHUNK, CHUNK))
    by_row = by_column.T
    same = by_row >> len(_FLAGS) == by_column >> len(_FLAGS)
    flags = {name: by_row & (1 << bit) != 0 for bit, name in enumerate(_FLAGS)}
    return Masks(same & (s <= t), **flags), same


def _by_head(x: Array) -> Array:
    """[rows, H * D] -> [H, rows, D]. The pieces are whole registers, so nothing moves."""
    return jnp.stack(jnp.split(x, x.shape[1] // HEAD_SIZE, axis=1))


def _flat(x: Array) -> Array:
    return jnp.concatenate(list(x), axis=1)


def _sum_rows(terms: Array, x: Array, dtype: jnp.dtype, split: bool = True) -> Array:
    """Row t sums the rows of x [H, C, D] that terms[t] marks, to 16 bits or more if `split`."""
    terms = terms.astype(jnp.float32).astype(dtype)
    if dtype == jnp.float32 or not split:
        x = x.astype(dtype)
        return _by_head(matmul(terms, _flat(x)))
    high = x.astype(dtype)
    parts = jnp.concatenate([high, (x - high).astype(dtype)], axis=1)
    return _by_head(matmul(jnp.concatenate([terms, terms], axis=1), _flat(parts)))


def _decay(refs: Inputs, masks: Masks, lower_bound: float) -> tuple[Array, Array, Array]:
    """Returns the biased gate, its sigmoid, and the running log2-decay in each tile: [H, C, D]."""
    biased = keep(masks.real, _by_head(refs.gate[...].astype(jnp.float32) + refs.bias[...]))
    sigmoid = keep(masks.real, jax.nn.sigmoid(_by_head(refs.rate[...]) * biased))
    t, s = indices()
    terms = masks.causal & (t // TILE == s // TILE)
    return biased, sigmoid, _sum_rows(terms, sigmoid * (lower_bound * LOG2_E), refs.q.dtype)


def _forward_kernel(
    refs: Inputs,
    tags_ref: Any,
    out_ref: Any,
    final_ref: Any,
    saved_refs: Saved | None,
    state_ref: Any,
    *,
    lower_bound: float,
) -> None:
    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        state_ref[...] = refs.state[...].mT

    masks = _masks(tags_ref)[0]
    q, k, v = (keep(masks.real, _by_head(ref[...])) for ref in (refs.q, refs.k, refs.v))
    tile_decay = _decay(refs, masks, lower_bound)[-1]
    forward = jax.vmap(functools.partial(tpu_chunk.forward, masks=masks))
    out, state_ref[...], saved = forward(q, k, v, tile_decay, refs.beta[...], state_ref[...])
    out_ref[...] = _flat(out).astype(out_ref.dtype)
    for ref, value in zip(saved_refs or (), saved, strict=False):
        ref[...] = value

    @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
    def _() -> None:
        final_ref[...] = state_ref[...].mT


def _backward_kernel(
    refs: Inputs,
    tags_ref: Any,
    saved_refs: Saved,
    d_out_ref: Any,
    d_final_ref: Any,
    grads: Inputs,
    d_state_ref: Any,
    *,
    lower_bound: float,
) -> None:
    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        d_state_ref[...] = d_final_ref[...].mT
        grads.rate[...] = jnp.zeros_like(grads.rate)
        grads.bias[...] = jnp.zeros_like(grads.bias)

    masks, same = _masks(tags_ref)
    q, k, d_out = (keep(masks.real, _by_head(ref[...])) for ref in (refs.q, refs.k, d_out_ref))
    biased, sigmoid, tile_decay = _decay(refs, masks, lower_bound)
    saved = Saved(*(ref[...] for ref in saved_refs))
    backward = jax.vmap(functools.partial(tpu_chunk.backward, masks=masks))
    d_q, d_k, d_v, terms, grads.beta[...], d_state_ref[...] = backward(
        q, k, tile_decay, saved, d_out, d_state_ref[...]
    )
    t, s = indices()
    d_decay = _sum_rows(same & (s >= t), terms.from_here, q.dtype) + terms.always
    d_decay += _sum_rows(s < t, terms.before, q.dtype, split=False)
    d_logit = _flat(d_decay * (sigmoid * (1 - sigmoid)))
    grads.rate[...] += lower_bound * jnp.sum(d_logit * _flat(biased), axis=0, keepdims=True)
    d_gate = d_logit * (lower_bound * refs.rate[...])
    grads.bias[...] += jnp.sum(d_gate, axis=0, keepdims=True)
    for ref, value in zip(grads, (_flat(d_q), _flat(d_k), _flat(d_v), d_gate), strict=False):
        ref[...] = value.astype(ref.dtype)

    @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
    def _() -> None:
        grads.state[...] = d_state_ref[...].mT


class _Grid:
    """How the arrays of a job are cut into blocks."""

    def __init__(self, inputs: Inputs, reverse: bool):
        batch, heads, _, length = inputs.beta.shape
        chunks = length // CHUNK
        # Heads are independent chains of matmuls; several in one step hide each other's latency.
        most = 16 // inputs.q.dtype.itemsize
        group = max(n for n in range(1, most + 1) if heads % n == 0)

        def at(chunk: Array) -> Array:
            return chunks - 1 - chunk if reverse else chunk

        square, width = (HEAD_SIZE, HEAD_SIZE), group * HEAD_SIZE
        self.shape = (batch, heads // group, chunks)
        self.tokens = pl.BlockSpec((None, CHUNK, width), lambda b, h, c: (b, at(c), h))
        self.tags = pl.BlockSpec((None, 1, CHUNK), lambda b, h, c: (b, 0, at(c)))
        self.state = pl.BlockSpec((None, group, *square), lambda b, h, c: (b, h, 0, 0))
        self.row_sum = pl.BlockSpec((None, 1, width), lambda b, h, c: (b, 0, h))
        beta = pl.BlockSpec((None, group, 1, CHUNK), lambda b, h, c: (b, h, 0, at(c)))
        channel = pl.BlockSpec((1, width), lambda b, h, c: (0, h))
        self.inputs = Inputs._make([*[self.tokens] * 4, beta, channel, channel, self.state])
        saved = pl.BlockSpec((None, None, group, *square), lambda b, h, c: (b, at(c), h, 0, 0))
        self.saved = Saved(*[saved] * 4)
        self.saved_shape = (batch, chunks, heads, *square)
        self.scratch = [pltpu.VMEM((group, *square), jnp.float32)]

    def call(self, kernel: Any, **options: Any) -> Any:
        parameters = pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary"), vmem_limit_bytes=VMEM_BYTES
        )
        return pl.pallas_call(
            kernel,
            grid=self.shape,
            scratch_shapes=self.scratch,
            compiler_params=parameters,
            **options,
        )


def _like(x: Array, shape: tuple[int, ...] | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape or x.shape, x.dtype)


def _forward(
    inputs: Inputs, tags: Array | None, lower_bound: float, interpret: Any, save: bool
) -> tuple[Array, Array, Saved | None]:
    grid = _Grid(inputs, reverse=False)
    saved = Saved(*[_like(inputs.q, grid.saved_shape)] * 4) if save else None
    return grid.call(
        functools.partial(_forward_kernel, lower_bound=lower_bound),
        name="kda_forward",
        in_specs=(grid.inputs, None if tags is None else grid.tags),
        out_specs=(grid.tokens, grid.state, grid.saved if save else None),
        out_shape=(_like(inputs.v), _like(inputs.state), saved),
        interpret=interpret,
    )(inputs, tags)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _kda(
    inputs: Inputs, tags: Array | None, lower_bound: float, interpret: Any
) -> tuple[Array, Array]:
    return _forward(inputs, tags, lower_bound, interpret, save=False)[:2]


def _kda_forward(
    inputs: Inputs, tags: Array | None, lower_bound: float, interpret: Any
) -> tuple[tuple[Array, Array], Any]:
    out, state, saved = _forward(inputs, tags, lower_bound, interpret, save=True)
    return (out, state), (inputs._replace(v=None, state=None), tags, saved)


def _kda_backward(
    lower_bound: float, interpret: Any, residuals: Any, cotangents: tuple[Array, Array]
) -> tuple[Inputs, None]:
    inputs, tags, saved = residuals
    d_out, d_state = cotangents
    grid = _Grid(inputs, reverse=True)
    by_row = _like(inputs.rate, (len(d_out), *inputs.rate.shape))
    shapes = jax.tree.map(_like, inputs._replace(v=d_out, state=d_state))
    in_specs = grid.inputs._replace(v=None, beta=None, state=None)
    grads = grid.call(
        functools.partial(_backward_kernel, lower_bound=lower_bound),
        name="kda_backward",
        in_specs=(
            in_specs,
            None if tags is None else grid.tags,
            grid.saved,
            grid.tokens,
            grid.state,
        ),
        out_specs=[grid.inputs._replace(rate=grid.row_sum, bias=grid.row_sum)],
        out_shape=[shapes._replace(rate=by_row, bias=by_row)],
        interpret=interpret,
    )(inputs._replace(beta=None), tags, saved, d_out, d_state)[0]
    d_beta = -grads.beta / jnp.maximum(inputs.beta, SMALLEST_BETA) ** 2
    return grads._replace(beta=d_beta, rate=grads.rate.sum(0), bias=grads.bias.sum(0)), None


_kda.defvjp(_kda_forward, _kda_backward)


def fused_kda(
    q: Array,
    k: Array,
    v: Array,
    gate: Array,
    beta: Array,
    a_log: Array,
    dt_bias: Array,
    state: Array,
    segment_ids: Array | None,
    lower_bound: float,
    interpret: Any,
) -> tuple[Array, Array]:
    """See `pallas_kernels.kda`."""
    batch, length, heads, _ = q.shape
    if segment_ids is None and length % CHUNK:
        segment_ids = jnp.ones((batch, length), jnp.int32)
    beta = beta.astype(jnp.float32)
    beta += jax.lax.stop_gradient(jnp.maximum(beta, SMALLEST_BETA) - beta)
    tags = None
    if segment_ids is not None:
        beta = jnp.where(segment_ids[..., None] != 0, beta, 0)
        tags = _tags(pad_tokens(segment_ids, CHUNK))
    q, k, v, gate = (pad_tokens(x.reshape(batch, length, -1), CHUNK) for x in (q, k, v, gate))
    inputs = Inputs(
        q,
        k,
        v,
        gate,
        beta=pad_tokens(beta, CHUNK).mT[:, :, None],
        rate=jnp.repeat(jnp.exp(a_log.astype(jnp.float32)), HEAD_SIZE)[None],
        bias=dt_bias.astype(jnp.float32).reshape(1, -1),
        state=state.astype(jnp.float32),
    )
    out, state = _kda(inputs, tags, lower_bound, interpret)
    return out[:, :length].reshape(batch, length, heads, -1), state
