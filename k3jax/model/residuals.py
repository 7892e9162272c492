"""Block Attention Residuals: a sublayer's input is a softmax mix of the blocks before it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.model.config import ModelConfig
from k3jax.model.weights import inverse_rms, norm_scale, rms_norm


class Sources(NamedTuple):
    """What a sublayer can read. With plain residuals there is only `running`."""

    running: Array  # [B, T, D]: the sum of the outputs of the block so far.
    bank: Array | None = None  # [N, B, T, D]: the embedding, then the finished blocks.
    visible: Array | None = None  # [N + 1]: which of the bank, and then `running`, exist yet.


class AttnResidual(nnx.Module):
    """Mixes the sources, then normalises the mix: -> [B, T, D]."""

    def __init__(self, config: ModelConfig):
        self.config = config
        self.norm = norm_scale(config.width)
        if config.residual_block:
            self.key_norm = norm_scale(config.width)
            self.query = nnx.Param(jnp.zeros(config.width, jnp.float32))

    def __call__(self, sources: Sources) -> Array:
        epsilon = self.config.norm_epsilon
        running, bank, visible = sources
        if bank is None or visible is None:
            return rms_norm(running, self.norm, epsilon)
        values = [x.astype(jnp.float32) for x in (bank, running[None])]
        weights = self.weights(values, visible)
        mix = jnp.sum(weights[:-1] * values[0], axis=0) + weights[-1] * values[1][0]
        return rms_norm(mix.astype(running.dtype), self.norm, epsilon)

    def weights(self, values: list[Array], visible: Array) -> Array:
        """Takes float32 stacks of sources, each [n, B, T, D]: -> [all of them, B, T, 1]."""
        query, epsilon = self.query[...] * self.key_norm[...], self.config.norm_epsilon
        scores = [jnp.sum(x * query, -1, keepdims=True) * inverse_rms(x, epsilon) for x in values]
        masked = jnp.where(visible[:, None, None, None], jnp.concatenate(scores), -jnp.inf)
        return jax.nn.softmax(masked, axis=0)
