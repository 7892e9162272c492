"""The Kimi Delta Attention layer: projections and a short convolution around the KDA kernel."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.model.config import ModelConfig
from k3jax.model.state import Arrays, Context
from k3jax.model.weights import (
    gain,
    key_stream,
    matrix,
    normal,
    output_matrix,
    project,
)
from k3jax.parallel.sharding import per_shard
from pallas_kernels import kda, kda_step
from pallas_kernels.convolution.api import short_convolution
from pallas_kernels.gated_norm.api import gated_norm


def _initial_decay_bias(key: Array, size: int, lower_bound: float | None) -> Array:
    """Gives the channels memories of 3 to 1,000 tokens, spread evenly on a log scale."""
    rate = jnp.exp(jax.random.uniform(key, (size,), jnp.float32, math.log(1e-3), math.log(0.3)))
    if lower_bound is None:
        return jnp.log(jnp.expm1(rate))
    return jax.scipy.special.logit(jnp.minimum(rate / -lower_bound, 0.5))


class KDA(nnx.Module):
    """Maps x [B, T, D] to y [B, T, D]. Its cache is the state and the convolution's history."""

    def __init__(self, config: ModelConfig, key: Array):
        keys = key_stream(key)
        width, heads, size = config.width, config.kda_heads, config.kda_head_size
        channels = heads * size
        self.config = config
        self.query = matrix(next(keys), width, channels, heads)
        self.key = matrix(next(keys), width, channels, heads)
        self.value = matrix(next(keys), width, channels, heads)
        self.query_taps, self.key_taps, self.value_taps = (
            nnx.Param(
                normal(next(keys), (config.conv_size, channels), (3 * config.conv_size) ** -0.5)
            )
            for _ in range(3)
        )
        self.decay_down = matrix(next(keys), width, size)
        self.decay_up = matrix(next(keys), size, channels)
        self.a_log = nnx.Param(jnp.zeros(heads, jnp.float32))
        self.dt_bias = nnx.Param(
            _initial_decay_bias(next(keys), channels, config.decay_lower_bound)
        )
        self.beta = matrix(next(keys), width, heads)
        if config.kda_full_rank_gate:
            self.gate = matrix(next(keys), width, channels)
        else:
            self.gate_down = matrix(next(keys), width, size)
            self.gate_up = matrix(next(keys), size, channels)
        self.output_norm = gain(size)
        self.output = output_matrix(next(keys), channels, width)

    def __call__(self, x: Array, context: Context, cache: Arrays) -> tuple[Array, Arrays, Arrays]:
        config = self.config
        inputs = [project(x, weight) for weight in (self.query, self.key, self.value)]
        histories: Any = jnp.unstack(cache["history"], axis=1) if cache else [None] * 3

        def convolve(taps: list[Array], inputs: Any, histories: Any, ids: Any) -> tuple[Any, None]:
            each = zip(inputs, taps, histories, strict=True)
            return [
                short_convolution(*arrays, ids, **config.kernel_options) for arrays in each
            ], None

        taps = [taps[...] for taps in (self.query_taps, self.key_taps, self.value_taps)]
        convolved, _ = per_shard(convolve, taps, inputs, histories, context.segment_ids)
        out, state = self._attend(x, convolved, context, cache.get("state"))
        if cache:
            latest = (
                context.real(x).sum(1)[:, None, None] + jnp.arange(config.conv_size - 1)[:, None]
            )
            windows = (
                jnp.concatenate(pair, axis=1) for pair in zip(histories, inputs, strict=True)
            )
            kept = [jnp.take_along_axis(window, latest, axis=1) for window in windows]
            cache = {"state": state, "history": jnp.stack(kept, axis=1)}

        if config.kda_full_rank_gate:
            gate = project(x, self.gate)
        else:
            gate = project(project(x, self.gate_down), self.gate_up)

        def normalize(weight: Array, out: Array, gate: Array) -> tuple[Array, None]:
            return gated_norm(out, gate, weight, config.norm_epsilon, **config.kernel_options), None

        out, _ = per_shard(normalize, self.output_norm[...], out.reshape(gate.shape), gate)
        return project(out, self.output), cache, {}

    def _attend(
        self, x: Array, convolved: list[Array], context: Context, state: Array | None
    ) -> tuple[Array, Array]:
        config = self.config
        by_head = (*x.shape[:2], config.kda_heads, config.kda_head_size)
        decay = project(project(x, self.decay_down), self.decay_up)
        beta = jax.nn.sigmoid(project(x, self.beta).astype(jnp.float32))
        tokens: Any = [*(z.reshape(by_head) for z in (*convolved, decay)), beta]
        options: Any = config.kernel_options | {
            "a_log": self.a_log[...],
            "dt_bias": self.dt_bias[...].reshape(by_head[2:]),
            "lower_bound": config.decay_lower_bound,
        }
        if state is not None and x.shape[1] == 1:
            options |= {"state": state, "active": context.real(x)[:, 0]}
            return kda_step(*(z[:, 0] for z in tokens), **options)
        return kda(
            *tokens, **options | {"initial_state": state, "segment_ids": context.segment_ids}
        )
