"""Multi-token prediction: one more layer, which predicts the token after the next.

It is DeepSeek-V3's. From the model's output at token t and the embedding of token t + 1, it makes
an input for the model's own head, whose target is token t + 2. A server uses it to draft.
"""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.model.cache import first_pool_layers
from k3jax.model.config import ModelConfig
from k3jax.model.executor import run_layers
from k3jax.model.residuals import AttnResidual
from k3jax.model.schedule import Span
from k3jax.model.stack import Stack
from k3jax.model.types import BatchInfo, Cache, Output, Residual
from k3jax.model.weights import cast, key_stream, matrix, norm_scale, project, rms_norm
from k3jax.parallel.sharding import per_shard
from pallas_kernels.scopes import part

PREFIX = "mtp."  # Of its weights' names, and of the kinds in its statistics.


class Join(nnx.Module):
    """Makes the layer's input."""

    def __init__(self, config: ModelConfig, key: Array):
        self.epsilon = config.norm_epsilon
        self.embedding_norm, self.hidden_norm = norm_scale(config.width), norm_scale(config.width)
        self.projection = matrix(key, 2 * config.width, config.width)

    def __call__(self, hidden: Array, embedded: Array) -> Array:
        halves = [
            rms_norm(embedded, self.embedding_norm, self.epsilon),
            rms_norm(hidden, self.hidden_norm, self.epsilon),
        ]
        return project(jnp.concatenate(halves, axis=-1), self.projection)


class Predictor(nnx.Module):
    def __init__(self, config: ModelConfig, key: Array):
        keys, own = key_stream(key), config.mtp_layer.architecture
        self.join = Join(own, next(keys))
        self.stack = Stack(own, next(keys))
        self.read = AttnResidual(own)

    def __call__(
        self, config: ModelConfig, hidden: Array, embedded: Array, info: BatchInfo, cache: Cache
    ) -> Output:
        """`config` is the whole model's. The layer's KV cache is the last layer of the pool."""
        with part("mtp"):
            join = cast(self.join, config.dtype)
            x, _ = per_shard(lambda join, *x: (join(*x), None), join, hidden, embedded)
            info = dataclasses.replace(info, pool_layer=first_pool_layers(config)[1])
            end = run_layers(Span(config.mtp_layer, 0, 1), self.stack, Residual(x), info, cache)
            hidden, _ = per_shard(lambda read, x: (read(x), None), self.read, end.running)
        return Output(hidden=hidden, statistics=end.statistics, cache=end.cache)
