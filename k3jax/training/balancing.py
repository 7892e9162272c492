"""Quantile Balancing: sets each expert's bias so that it would have won its share of tokens."""

import jax.numpy as jnp
from jax import Array

from k3jax.model.routing import histogram_range


def balanced_bias(bias: Array, histogram: Array, experts_per_token: int) -> Array:
    """Returns the next bias [..., E].

    `histogram` [..., E, bins] counts the tokens by the bias that the expert needed to win them,
    as the router measured it under `bias`. The new bias is that histogram's k / E quantile.
    """
    low, width = histogram_range(bias)
    through = jnp.cumsum(histogram, axis=-1)
    tokens = through[..., -1:]
    share = tokens * (experts_per_token / bias.shape[-1])
    # Each bin adds the fraction of itself that lies below the quantile: 1, 1, ..., a part, 0, 0.
    part = jnp.clip((share - (through - histogram)) / jnp.maximum(histogram, 1), 0, 1)
    quantile = low + width * jnp.where(through < share, 1, part).sum(-1)
    return jnp.where(tokens[..., 0] > 0, quantile - quantile.mean(-1, keepdims=True), bias)
