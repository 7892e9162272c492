"""The Kimi Delta Attention layer: projections and a short convolution around the KDA kernel."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.model.config import ModelConfig
from k3jax.model.state import Arrays, Context
from k3jax.model.weights import (
    gain,
    inverse_rms,
    key_stream,
    matrix,
    normal,
    output_matrix,
    project,
)
from pallas_kernels import kda, kda_step


def short_convolution(window: Array, taps: Array, segment_ids: Array | None) -> Array:
    """A causal depthwise filter, then SiLU. It does not look back past a document's start.

    Args:
        window: [B, W - 1 + T, C]: the inputs, behind the W - 1 that came before them.
        taps: [W, C]. The last multiplies the current token.
        segment_ids: [B, T]. The earlier inputs belong to the first document.
    """
    history = len(taps) - 1
    length = window.shape[1] - history
    terms = [window[:, i : i + length].astype(jnp.float32) * tap for i, tap in enumerate(taps)]
    if segment_ids is not None:
        owner = jnp.pad(segment_ids, [(0, 0), (history, 0)], mode="edge")
        for i in range(history):
            terms[i] = jnp.where((owner[:, i : i + length] == segment_ids)[..., None], terms[i], 0)
    return jax.nn.silu(sum(terms[1:], terms[0])).astype(window.dtype)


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
        batch, length, _ = x.shape
        by_head = (batch, length, config.kda_heads, config.kda_head_size)
        history = config.conv_size - 1

        inputs = [project(x, weight) for weight in (self.query, self.key, self.value)]
        if cache:
            windows = [
                jnp.concatenate([cache["history"][:, i], z], 1) for i, z in enumerate(inputs)
            ]
        else:
            windows = [jnp.pad(z, [(0, 0), (history, 0), (0, 0)]) for z in inputs]
        filters = (self.query_taps, self.key_taps, self.value_taps)
        q, k, v = (
            short_convolution(window, taps[...], context.segment_ids).reshape(by_head)
            for window, taps in zip(windows, filters, strict=True)
        )
        decay = project(project(x, self.decay_down), self.decay_up).reshape(by_head)
        beta = jax.nn.sigmoid(project(x, self.beta).astype(jnp.float32))
        tokens = (q, k, v, decay, beta)
        options = config.kernel_options | {
            "a_log": self.a_log[...],
            "dt_bias": self.dt_bias[...].reshape(by_head[2:]),
            "lower_bound": config.decay_lower_bound,
        }
        if cache and length == 1:
            active = context.real(x)[:, 0]
            out, state = kda_step(
                *(z[:, 0] for z in tokens), state=cache["state"], active=active, **options
            )
            out = out[:, None]
        else:
            out, state = kda(
                *tokens,
                initial_state=cache.get("state"),
                segment_ids=context.segment_ids,
                **options,
            )
        if cache:
            latest = context.real(x).sum(1)[:, None, None] + jnp.arange(history)[:, None]
            kept = [jnp.take_along_axis(window, latest, axis=1) for window in windows]
            cache = {"state": state, "history": jnp.stack(kept, axis=1)}

        if config.kda_full_rank_gate:
            gate = project(x, self.gate)
        else:
            gate = project(project(x, self.gate_down), self.gate_up)
        out = out * inverse_rms(out, config.norm_epsilon) * self.output_norm[...]
        out = out.reshape(gate.shape) * jax.nn.sigmoid(gate.astype(jnp.float32))
        return project(out.astype(x.dtype), self.output), cache, {}
