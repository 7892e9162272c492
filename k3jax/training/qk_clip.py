"""QK-Clip: shrinks the query and key weights of any MLA head whose logits have grown too large."""

import jax.numpy as jnp
from jax import Array

from k3jax.model.model import Model
from k3jax.model.trees import with_leaves


def clip_heads(model: Model, max_logit: Array, limit: float) -> Model:
    """Scales each head's logits so that its `max_logit` [layers, H] becomes at most `limit`."""
    config, mla = model.config, model.stack.mla.body
    factor = (limit / jnp.maximum(max_logit, limit))[..., None]
    own = jnp.repeat(jnp.sqrt(factor), config.key_size, axis=-1)
    # The shared key serves the other heads too, so the query that meets it takes the whole factor.
    query = jnp.concatenate([own, jnp.repeat(factor, config.shared_key_size, axis=-1)], axis=-1)
    clipped = {
        "stack.mla.body.query": mla.query[...] * query.reshape(len(query), 1, -1),
        "stack.mla.body.key": mla.key[...] * own.reshape(len(own), 1, -1),
    }
    return with_leaves(model, clipped)
