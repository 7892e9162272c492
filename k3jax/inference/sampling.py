"""Picks the next token from logits."""

import jax
import jax.numpy as jnp
from jax import Array


def sample(key: Array, logits: Array, temperature: Array, top_p: Array) -> Array:
    """Draws an id from logits [V]. A temperature of 0 takes the most likely.

    Only the smallest set of likeliest ids whose probability reaches `top_p` can be drawn.
    """

    def nucleus(logits: Array) -> Array:
        ranked = jnp.sort(logits, descending=True)
        probabilities = jax.nn.softmax(ranked)
        inside = jnp.cumsum(probabilities) - probabilities < top_p
        return jnp.where(
            logits >= jnp.min(ranked, where=inside, initial=ranked[0]), logits, -jnp.inf
        )

    def draw() -> Array:
        scaled = (logits - logits.max()) / temperature
        return jax.random.categorical(key, jax.lax.cond(top_p < 1, nucleus, lambda x: x, scaled))

    return jax.lax.cond(temperature > 0, draw, lambda: jnp.argmax(logits)).astype(jnp.int32)
