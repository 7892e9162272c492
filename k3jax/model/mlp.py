"""The gated feed-forward layer, which is also the shape of every expert."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.model.config import ModelConfig
from k3jax.model.sublayer import Sublayer, register
from k3jax.model.types import Arrays, BatchInfo, SublayerOutput
from k3jax.model.weights import input_matrix, key_stream, output_matrix, project


def activate(config: ModelConfig, gate: Array, up: Array) -> Array:
    """SwiGLU, or SiTU, which caps both of its factors softly."""
    dtype = gate.dtype
    gate, up = gate.astype(jnp.float32), up.astype(jnp.float32)
    if config.activation == "silu":
        return (jax.nn.silu(gate) * up).astype(dtype)

    def cap(x: Array, limit: float | None) -> Array:
        return x if limit is None else limit * jnp.tanh(x / limit)

    gated = cap(gate, config.situ_gate_cap) * jax.nn.sigmoid(gate)
    return (gated * cap(up, config.situ_up_cap)).astype(dtype)


@register("dense", letter="D", role="feed_forward")
class MLP(Sublayer):
    splits: ClassVar[Mapping[str, str | None]] = {"tensor": "dense_hidden", "context": None}
    takes_flat_batches = True

    def __init__(self, config: ModelConfig, key: Array, hidden: int | None = None):
        keys = key_stream(key)
        hidden = hidden or config.dense_hidden
        self.config = config
        self.gate = input_matrix(next(keys), config.width, hidden)
        self.up = input_matrix(next(keys), config.width, hidden)
        self.down = output_matrix(next(keys), hidden, config.width)

    def __call__(self, x: Array, info: BatchInfo, cache: Arrays) -> SublayerOutput:
        x = info.join_tokens(x)
        hidden = activate(self.config, project(x, self.gate), project(x, self.up))
        return SublayerOutput(info.sum_parts(project(hidden, self.down)))
