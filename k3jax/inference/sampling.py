"""Picks each row's next token from its logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

NOT_FINITE = "The model's logits are not finite; check its weights."


class Settings(NamedTuple):
    """Each is [B]."""

    seed: Any
    temperature: Any  # 0 takes the likeliest id.
    top_p: Any  # Only the fewest likeliest ids whose probability reaches this can be drawn.
    top_k: Any  # And only this many of them, unless it is 0.

    @classmethod
    def of(cls, rows: Sequence[tuple[int, float, float, int]]) -> "Settings":
        dtypes = (np.uint32, np.float32, np.float32, np.int32)
        return cls(*map(np.array, zip(*rows, strict=True), dtypes))


def _least_kept(probabilities: Array, top_p: Array, top_k: Array) -> Array:
    """[B, V] -> [B, 1]: the highest threshold that leaves enough ids.

    Positive floats are ordered as their bits are, so it is found bit by bit. That is far cheaper
    than sorting a large vocabulary.
    """

    def try_bit(turn: Array, bits: Array) -> Array:
        trial = bits | 1 << 29 - turn
        kept = probabilities >= jax.lax.bitcast_convert_type(trial, jnp.float32)[:, None]
        has_mass = (top_p < 1) & (jnp.sum(probabilities, -1, where=kept) >= top_p)
        has_count = (top_k > 0) & (kept.sum(-1) >= top_k)
        return jnp.where(has_mass | has_count, trial, bits)

    bits = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros_like(top_k))
    least = jax.lax.bitcast_convert_type(bits, jnp.float32)[:, None]
    return jnp.minimum(least, probabilities.max(-1, keepdims=True))


def sample(logits: Array, settings: Settings, draws: Array) -> Array:
    """Maps logits [B, V] to ids [B]. A row's luck depends on its seed and its `draws` [B] alone."""
    seed, temperature, top_p, top_k = settings
    likeliest = jnp.argmax(logits, -1).astype(jnp.int32)

    def narrowed(scaled: Array) -> Array:
        probabilities = jax.nn.softmax(scaled)
        least = _least_kept(probabilities, top_p, top_k)
        return jnp.where(probabilities >= least, scaled, -jnp.inf)

    def draw_one(seed: Array, draw: Array, scaled: Array) -> Array:
        key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), draw)
        return jax.random.categorical(key, scaled).astype(jnp.int32)

    def drawn() -> Array:
        scaled = (logits - logits.max(-1, keepdims=True)) / jnp.maximum(temperature, 1e-30)[:, None]
        scaled = jax.lax.cond(jnp.any((top_p < 1) | (top_k > 0)), narrowed, lambda x: x, scaled)
        return jnp.where(temperature > 0, jax.vmap(draw_one)(seed, draws, scaled), likeliest)

    return jax.lax.cond(jnp.any(temperature > 0), drawn, lambda: likeliest)
