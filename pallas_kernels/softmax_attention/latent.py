"""Causal attention to a long row of latents, whose keys and values exist one block at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import matmul
from pallas_kernels.devices import resolve
from pallas_kernels.recomputation import kept_from
from pallas_kernels.scopes import repeated
from pallas_kernels.softmax_attention import reference
from pallas_kernels.softmax_attention.api import Flash, attention_kernels, mean_gradient
from pallas_kernels.softmax_attention.ranges import Ranges, between_blocks, within_documents


def latent_attention(
    q: Array,
    places: Array,
    latents: Array,
    key_up: Array,
    value_up: Array,
    segment_ids: Array,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Array, Array]:
    """Each query attends to its own document, up to itself. Rows are cut into M blocks of T tokens.

    Args:
        q: [N, B, H, T, K + E], already scaled: N of the blocks.
        places: [N]: which blocks those are.
        latents: [M, B, T, L + E]: each token's latent, then the key that all heads share.
        key_up: [L, H * K].
        value_up: [L, H * V].
        segment_ids: [M, B, T]. Each id must mark one unbroken run of tokens.
        implementation: "reference", "xla", "tpu", "hopper" or "gpu". None picks by the device.
        interpret: Whether to run a kernel in the interpreter.

    Returns:
        The output [N, B, H, T, V], and each query's largest logit [N, B, H, T], with no gradient.
    """
    rows = segment_ids.swapaxes(0, 1).reshape(segment_ids.shape[1], -1)
    kernels = attention_kernels(q.shape[-1], value_up.shape[1] // q.shape[2], q.dtype)
    implementation = resolve("latent_attention", kernels, implementation, interpret)
    if implementation == "reference":
        return _attend_densely(q, places, latents, (key_up, value_up), rows)
    kernel, documents = Flash(implementation, interpret), rising_ids(segment_ids)
    out, peak, _ = _attend(kernel, q, latents, (key_up, value_up), places, documents, None)
    return out, jax.lax.stop_gradient(peak)


def rising_ids(segment_ids: Array) -> Array:
    """Numbers the documents of rows in blocks [M, B, T] so that they never fall along a row."""
    rows = segment_ids.swapaxes(0, 1).reshape(segment_ids.shape[1], -1)
    rising = 1 + jnp.cumsum(rows != jnp.roll(rows, 1, axis=1), axis=1, dtype=jnp.int32)
    return rising.reshape(len(rows), len(segment_ids), -1).swapaxes(0, 1)


def attend_under_mask(
    kernel: Flash,
    q: Array,
    place: Array,
    latents: Array,
    weights: tuple[Array, Array],
    documents: Array,
    mask: Array,
) -> tuple[Array, Array, Array]:
    """For one block of queries [B, H, T, K], each of which has a key in `mask` [M, B, T, T].

    Returns the output, and with no gradient, each query's largest logit and log-sum-exp.
    """
    out, *rest = _attend(kernel, q[None], latents, weights, place[None], documents, mask[None])
    peak, log_total = jax.lax.stop_gradient(rest)
    return out[0], peak[0], log_total[0]


def prefill_attention(
    q: Array,
    positions: Array,
    read: Callable[[Array], tuple[Array, Array | None]],
    blocks: Array,
    weights: tuple[Array, Array],
    implementation: str | None = None,
    interpret: bool = False,
) -> Array:
    """The same for a chunk of a prompt and a cache of any length. It has no gradient.

    Args:
        q: [B, T, H, K + E], already scaled.
        positions: [B, T]: each query sees the tokens up to here. -1 is padding.
        read: Gives a block's latents [B, S, L + E], and a mask [B, T, S] or None. The latents past
            every query's position may be any bits.
        blocks: How many blocks to read.
        weights: `key_up` and `value_up`.
        implementation: As for `latent_attention`. With no derivative, "reference" is XLA's form.
        interpret: Whether to run a kernel in the interpreter.

    Returns:
        The output [B, T, H, V].
    """
    q, value_size = q.swapaxes(1, 2), weights[1].shape[1] // q.shape[2]
    has_mask = jax.eval_shape(read, blocks)[1] is not None
    kernels = attention_kernels(q.shape[-1], value_size, q.dtype, has_mask)
    implementation = resolve("prefill_attention", kernels, implementation, interpret)
    kernel = Flash(implementation.replace("reference", "xla"), interpret)

    def add(block: Array, before: tuple[Array, Array]) -> tuple[Array, Array]:
        latents, mask = read(block)
        size = latents.shape[1]
        last = jnp.minimum(positions - block * size, size - 1)
        is_seen = jnp.arange(size) <= last.max(1, keepdims=True)
        k, v = expand(q.shape[1], jnp.where(is_seen[..., None], latents, 0), weights)
        ranges = Ranges(jnp.int32(last < 0), jnp.maximum(last, 0), is_causal=False, mask=mask)
        out, _, own_total = kernel.forward(q, k, v, ranges)
        log_total = jnp.logaddexp(before[1], own_total)
        old, new = (jnp.exp(x - log_total)[..., None] for x in (before[1], own_total))
        return before[0] * old + out * new, log_total

    start = jnp.zeros((*q.shape[:3], value_size)), jnp.full(q.shape[:3], -jnp.inf)
    return jax.lax.fori_loop(0, blocks, add, start)[0].astype(q.dtype).swapaxes(1, 2)


def expand(heads: int, latents: Array, weights: tuple[Array, Array]) -> tuple[Array, Array]:
    """One block's keys and values, each [B, H, T, ...]."""
    latent, shared_key = jnp.split(latents, [len(weights[0])], axis=-1)
    k, v = (
        matmul(latent, weight, latent.dtype)
        .astype(latent.dtype)
        .reshape(*latent.shape[:2], heads, -1)
        for weight in weights
    )
    k = jnp.concatenate([k, jnp.repeat(shared_key[:, :, None], heads, axis=2)], axis=-1)
    return k.swapaxes(1, 2), v.swapaxes(1, 2)


def _attend_densely(
    q: Array, places: Array, latents: Array, weights: tuple[Array, Array], segment_ids: Array
) -> tuple[Array, Array]:
    """The reference: it expands the keys and values of the whole row. The ids are [B, M * T]."""
    _, _, heads, length, _ = q.shape
    k, v = expand(heads, jnp.concatenate(jnp.unstack(latents), axis=1), weights)
    ranges = within_documents(segment_ids)

    def query_block(q: Array, place: Array) -> tuple[Array, Array]:
        position = place * length + jnp.arange(length)
        return reference.dense_attention(
            q, k, v, ranges.first[:, position], ranges.last[:, position]
        )

    return jax.vmap(query_block)(q, places)


def _ranges(documents: Array, place: Array, block: Array, causal: bool, mask: Any) -> Ranges:
    own = documents[place]
    ranges = within_documents(own) if causal else between_blocks(own, documents[block])
    return ranges if mask is None else dataclasses.replace(ranges, mask=mask[block])


def _over_earlier_blocks[T](
    documents: Array, place: Array, update: Callable[[Array, T], T], carry: T
) -> T:
    """Folds `update` over those that share a document with block `place`."""
    first = jnp.sum(documents[:, :, -1] < documents[place, :, 0], axis=0).min()
    with repeated("earlier", len(documents) - 1, of=2):
        return jax.lax.fori_loop(first, place, update, carry)


def _forward(
    kernel: Flash,
    q: Array,
    latents: Array,
    weights: Any,
    places: Array,
    documents: Array,
    masks: Any,
) -> tuple[tuple[Array, Array, Array], Any]:
    def query_block(arguments: tuple[Array, Array, Any]) -> tuple[Array, Array, Array]:
        q, place, mask = arguments

        def attend(block: Array, causal: bool) -> tuple[Array, Array, Array]:
            k, v = expand(q.shape[1], latents[block], weights)
            out, *rest = kernel.forward(q, k, v, _ranges(documents, place, block, causal, mask))
            return out.astype(jnp.float32), *rest  # type: ignore[return-value]

        def merge(block: Array, before: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            outs, peaks, log_totals = zip(before, attend(block, causal=False), strict=True)
            log_total = jnp.logaddexp(*log_totals)
            shares = (jnp.exp(part - log_total)[..., None] for part in log_totals)
            return jnp.add(*map(jnp.multiply, outs, shares)), jnp.maximum(*peaks), log_total

        # Where a query sees no key, the total is so small that the next block's replaces it.
        own = attend(place, causal=True)
        out, peak, log_total = _over_earlier_blocks(documents, place, merge, own)
        return out.astype(q.dtype), peak, log_total

    out, peak, log_total = jax.lax.map(query_block, (q, places, masks))
    out, log_total = kept_from("attention", (out, log_total))
    return (out, peak, log_total), (q, latents, weights, places, documents, masks, out, log_total)


def _backward(kernel: Flash, residuals: Any, cotangents: tuple[Array, ...]) -> tuple[Any, ...]:
    q, latents, weights, places, documents, masks, out, log_total = residuals

    def zeros(tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), tree)

    def query_block(grads: tuple[Array, Any], arguments: tuple[Array, ...]) -> tuple[Any, Array]:
        q, place, mask, *results = arguments

        def add(block: Array, grads: tuple[Array, Array, Any], causal: bool = False) -> Any:
            expand_block = functools.partial(expand, q.shape[1])
            (k, v), pullback = jax.vjp(expand_block, latents[block], weights)
            ranges = _ranges(documents, place, block, causal, mask)
            d_q, d_k, d_v = kernel.backward(q, k, v, ranges, *results)
            d_block, d_weights = pullback((d_k, d_v))
            d_latents = grads[1].at[block].add(d_block.astype(jnp.float32))
            return grads[0] + d_q, d_latents, jax.tree.map(jnp.add, grads[2], d_weights)

        own = add(place, (zeros(q), *grads), causal=True)
        d_q, d_latents, d_weights = _over_earlier_blocks(documents, place, add, own)
        return (d_latents, d_weights), d_q.astype(q.dtype)

    blocks = (q, places, masks, log_total, mean_gradient(out, cotangents[0]), cotangents[0])
    grads, d_q = jax.lax.scan(query_block, zeros((latents, weights)), blocks)
    grads = jax.tree.map(lambda grad, x: grad.astype(x.dtype), grads, (latents, weights))
    return d_q, *grads, None, None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    kernel: Flash,
    q: Array,
    latents: Array,
    weights: Any,
    places: Array,
    documents: Array,
    masks: Any,
) -> tuple[Array, Array, Array]:
    return _forward(kernel, q, latents, weights, places, documents, masks)[0]


_attend.defvjp(_forward, _backward)
