"""Block Attention Residuals: a sublayer's input is a softmax mix of the blocks before it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.model.config import ModelConfig
from k3jax.model.types import Residual
from k3jax.model.weights import inverse_rms, norm_scale, rms_norm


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
            return rms_norm(sources[0], self.norm, self.epsilon)
        values = jnp.stack(sources).astype(jnp.float32)
        keys = rms_norm(values, self.key_norm, self.epsilon)
        weights = jax.nn.softmax(jnp.sum(keys * self.query[...], -1, keepdims=True), axis=0)
        mix = jnp.sum(weights * values, axis=0)
        return rms_norm(mix.astype(sources[0].dtype), self.norm, self.epsilon)

    def __call__(self, residual: Residual, visible: Array | None) -> Array:
        """`mix` for a bank of fixed size, so that one program serves every layer.

        `visible` [N + 1] says which of the bank's entries, and then the running sum, exist yet.
        """
        running, bank = residual.running, residual.bank
        if bank is None or visible is None:
            return rms_norm(running, self.norm, self.epsilon)
        values = [x.astype(jnp.float32) for x in (bank, running[None])]
        weights = self.weights(values, visible)
        mix = jnp.sum(weights[:-1] * values[0], axis=0) + weights[-1] * values[1][0]
        return rms_norm(mix.astype(running.dtype), self.norm, self.epsilon)

    def weights(self, values: list[Array], visible: Array) -> Array:
        """Takes float32 stacks of sources, each [n, B, T, D]: -> [all of them, B, T, 1]."""
        query, epsilon = self.query[...] * self.key_norm[...], self.epsilon
        scores = [jnp.sum(x * query, -1, keepdims=True) * inverse_rms(x, epsilon) for x in values]
        masked = jnp.where(visible[:, None, None, None], jnp.concatenate(scores), -jnp.inf)
        return jax.nn.softmax(masked, axis=0)
