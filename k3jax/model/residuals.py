"""Block Attention Residuals: a sublayer's input is a softmax mix of the blocks before it.

`AttnResidual.mix` is the definition. The rest does the same on a bank of fixed size, so that one
program serves many layers, with as few passes over HBM as it can.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.model.config import ModelConfig
from k3jax.model.types import Arrays, Residual
from k3jax.model.weights import inverse_rms, norm_scale, rms_norm
from pallas_kernels.arrays import ceil_div
from pallas_kernels.devices import target_platform
from pallas_kernels.scopes import part

MOST_BRANCHES = 8  # For different numbers of blocks. A deeper bank is read a few blocks at a time.
LEAST_SPARED = 3  # Blocks that a branch must be able to leave unread, to be worth its cost.
# A GPU waits for its host at a branch, so it reads a bank of fewer elements than this whole.
GPU_LEAST_BANK = 2**24


class Sources(NamedTuple):
    """What a sublayer can read."""

    running: Array  # [B, T, D]
    bank: Array | None  # [N, B, T, D]. None: plain residuals.
    blocks: Array | int  # How many of the bank's entries exist yet.
    has_running: Array | bool  # A block's first sublayer has no running sum.
    possible: range  # Of `blocks`, over all the layers that share this program.

    def over_blocks[T](self, function: Callable[[Array], T]) -> T:
        """Calls it on the start of the bank in float32: the entries that exist, or a few more."""
        bank, least, most = self.bank, self.possible[0], self.possible[-1]
        assert bank is not None

        def on_first(count: int) -> Callable[[], T]:
            return lambda: function(bank[:count].astype(jnp.float32))

        is_small_on_a_gpu = target_platform() == "gpu" and bank.size < GPU_LEAST_BANK
        if most - least < LEAST_SPARED or is_small_on_a_gpu:
            return on_first(most)()
        stride = ceil_div(len(self.possible), MOST_BRANCHES)
        counts = range(most, least - 1, -stride)
        return jax.lax.switch((most - self.blocks) // stride, list(map(on_first, counts)))


def all_sources(residual: Residual) -> Sources:
    """What the head reads."""
    count = 0 if residual.bank is None else len(residual.bank)
    return Sources(residual.running, residual.bank, count, True, range(count, count + 1))


class Attention(NamedTuple):
    """Each is [N + 1, B, T]: for the bank's entries, and then the running sum."""

    weights: Array
    scores: Array
    inverse_rms: Array


class BankGradient(NamedTuple):
    """One sublayer's part of it: weights * d_mix + along_query * query + along_bank * bank.

    In this form it is small, so that those of several sublayers can be added in one pass.
    """

    d_mix: Array  # [B, T, D]
    query: Array  # [D]
    factors: Array  # [3, N, B, T]


class AttnResidual(nnx.Module):
    """Mixes the sources by a learnt query, and then normalises the mix."""

    def __init__(self, config: ModelConfig):
        self.epsilon = config.norm_epsilon
        self.norm = norm_scale(config.width)
        if config.residual_block:
            self.key_norm = norm_scale(config.width)
            self.query = nnx.Param(jnp.zeros(config.width, jnp.float32))

    def mix(self, sources: Sequence[Array]) -> Array:
        """The definition. Each source, and the result, is [B, T, D]."""
        if len(sources) == 1:
            return self(sources[0])
        values = jnp.stack(sources).astype(jnp.float32)
        keys = rms_norm(values, self.key_norm, self.epsilon)
        weights = jax.nn.softmax(jnp.sum(keys * self.query[...], -1, keepdims=True), axis=0)
        return self(jnp.sum(weights * values, axis=0).astype(sources[0].dtype))

    def __call__(self, mix: Array) -> Array:
        with part("residuals"):
            return rms_norm(mix, self.norm, self.epsilon)


def attend(read: AttnResidual, sources: Sources) -> tuple[Array, Attention | None]:
    """The mix before it is normalised, and how it came about."""
    if sources.bank is None:
        return sources.running, None
    query, count = read.query[...] * read.key_norm[...], len(sources.bank)
    is_visible = jnp.append(jnp.arange(count) < sources.blocks, sources.has_running)

    def on_blocks(blocks: Array) -> tuple[Array, Attention]:
        inverse = _each_source(lambda x: inverse_rms(x, read.epsilon)[..., 0], blocks, sources)
        scores = inverse * _each_source(lambda x: jnp.sum(x * query, -1), blocks, sources)
        weights = jax.nn.softmax(jnp.where(is_visible[:, None, None], scores, -jnp.inf), axis=0)
        return _mixed(weights, blocks, sources), Attention(weights, scores, inverse)

    with part("residuals"):
        return sources.over_blocks(on_blocks)


def attend_gradients(
    read: AttnResidual, sources: Sources, attention: Attention, d_mix: Array
) -> tuple[Arrays, Array, BankGradient]:
    """Of `attend`: for its own weights, for the running sum, and for the bank."""
    (weights, scores, inverse), wide = attention, d_mix.astype(jnp.float32)
    query, running = read.query[...] * read.key_norm[...], sources.running.astype(jnp.float32)

    def on_blocks(blocks: Array) -> tuple[Array, Array]:
        d_weights = _each_source(lambda x: jnp.sum(x * wide, -1), blocks, sources)
        along_query = inverse * weights * (d_weights - jnp.sum(weights * d_weights, axis=0))
        d_query = jnp.sum(along_query[: len(blocks), ..., None] * blocks, (0, 1, 2))
        return along_query, d_query + jnp.sum(along_query[-1, ..., None] * running, (0, 1))

    with part("residuals"):
        along_query, d_query = sources.over_blocks(on_blocks)
        along_self = -along_query * scores * inverse / len(query)
        factors = jnp.stack([weights, along_query, along_self])
        a, b, c = factors[:, -1, ..., None]
        d_running = (a * wide + b * query + c * running).astype(d_mix.dtype)
        d_own = {"query": d_query * read.key_norm[...], "key_norm": d_query * read.query[...]}
    return d_own, d_running, BankGradient(d_mix, query, factors[:, :-1])


def mixed_again(sources: Sources, attention: Attention | None) -> Array:
    """What `attend` returned, in one pass over the bank."""
    if attention is None:
        return sources.running
    with part("residuals"):
        return sources.over_blocks(lambda blocks: _mixed(attention.weights, blocks, sources))


def add_to_bank_gradient(
    d_bank: Array, bank: Array, terms: Sequence[BankGradient], entries: Any = slice(None)
) -> Array:
    """Of the bank's `entries`, in float32: a block's gradient has too many terms for bfloat16."""
    with part("residuals"):
        total = d_bank[entries]
        for d_mix, query, factors in terms:
            total += factors[0, entries, ..., None] * d_mix + factors[1, entries, ..., None] * query
        if terms:
            total += sum(term.factors[2, entries, ..., None] for term in terms) * bank[entries]
    return total


def _each_source(function: Callable[[Array], Array], blocks: Array, sources: Sources) -> Array:
    """Maps [n, B, T, D] to [n, B, T]. The entries that are not in `blocks` get zeros."""
    assert sources.bank is not None
    last = function(sources.running[None].astype(jnp.float32))
    unread = jnp.zeros((len(sources.bank) - len(blocks), *last.shape[1:]), last.dtype)
    return jnp.concatenate([function(blocks), unread, last])


def _mixed(weights: Array, blocks: Array, sources: Sources) -> Array:
    total = weights[-1, ..., None] * sources.running
    if len(blocks) > MOST_BRANCHES:  # Or the program would grow with the bank.
        total += jnp.sum(weights[: len(blocks), ..., None] * blocks, axis=0)
    else:  # Term by term, it is one pass that needs no sum in float32 in HBM.
        total = sum((weights[i, ..., None] * blocks[i] for i in range(len(blocks))), total)
    return total.astype(sources.running.dtype)
