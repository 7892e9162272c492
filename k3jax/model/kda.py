"""The Kimi Delta Attention layer: projections and a short convolution around the KDA kernel."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.model.cache import read_state, write_states
from k3jax.model.config import ModelConfig
from k3jax.model.sublayer import State, Sublayer, register
from k3jax.model.types import Arrays, BatchInfo, SublayerOutput
from k3jax.model.weights import (
    input_matrix,
    key_stream,
    matrix,
    norm_scale,
    normal,
    output_matrix,
    project,
)
from k3jax.parallel.context import halo, rows_are_split, state_exchange
from k3jax.parallel.sharding import shard
from pallas_kernels import choose_kda, kda, kda_step
from pallas_kernels.convolution.api import short_convolution
from pallas_kernels.delta_attention.pieces import kda_piece
from pallas_kernels.gated_norm.api import gated_norm


def _initial_decay_bias(key: Array, size: int, lower_bound: float | None) -> Array:
    """Gives the channels memories of 3 to 1,000 tokens, spread evenly on a log scale."""
    rate = jnp.exp(jax.random.uniform(key, (size,), jnp.float32, math.log(1e-3), math.log(0.3)))
    if lower_bound is None:
        return jnp.log(jnp.expm1(rate))
    return jax.scipy.special.logit(jnp.minimum(rate / -lower_bound, 0.5))


@register("kda", letter="K", role="attention")
class KDA(Sublayer):
    """Its cache is the delta rule's state, and the last inputs of the convolution."""

    splits: ClassVar[Mapping[str, str | None]] = {"tensor": "kda_heads", "context": None}

    def __init__(self, config: ModelConfig, key: Array):
        keys = key_stream(key)
        width, heads, size = config.width, config.kda_heads, config.kda_head_size
        channels = heads * size
        self.config = config
        self.query = input_matrix(next(keys), width, channels, heads)
        self.key = input_matrix(next(keys), width, channels, heads)
        self.value = input_matrix(next(keys), width, channels, heads)
        taps = ((config.conv_size, channels), (3 * config.conv_size) ** -0.5)
        self.query_taps, self.key_taps, self.value_taps = (
            nnx.Param(normal(next(keys), *taps, None, "tensor")) for _ in range(3)
        )
        self.decay_down = matrix(next(keys), width, size)
        self.decay_up = input_matrix(next(keys), size, channels)
        self.a_log = nnx.Param(shard(jnp.zeros(heads, jnp.float32), "tensor"))
        self.dt_bias = nnx.Param(
            shard(_initial_decay_bias(next(keys), channels, config.decay_lower_bound), "tensor")
        )
        self.beta = input_matrix(next(keys), width, heads)
        if config.kda_full_rank_gate:
            self.gate = input_matrix(next(keys), width, channels)
        else:
            self.gate_down = matrix(next(keys), width, size)
            self.gate_up = input_matrix(next(keys), size, channels)
        self.output_norm = norm_scale(size)
        self.output = output_matrix(next(keys), channels, width)

    def __call__(self, x: Array, info: BatchInfo, cache: Arrays) -> SublayerOutput:
        config = self.config
        x, ids = info.join_tokens(x), info.join_tokens(info.segment_ids)
        inputs = [project(x, weight) for weight in (self.query, self.key, self.value)]
        histories: list[Any] = [None] * 3
        state = None
        if info.is_cached:
            state = read_state(cache, "state", info)
            histories = jnp.split(read_state(cache, "history", info), 3, axis=1)
        elif rows_are_split():
            histories = [halo(z, ids, config.conv_size - 1) for z in inputs]
        taps = [taps[...] for taps in (self.query_taps, self.key_taps, self.value_taps)]
        convolved = [
            short_convolution(*arrays, ids, **info.kernel_options)
            for arrays in zip(inputs, taps, histories, strict=True)
        ]
        out, state = self._attend(x, convolved, ids, state, info)
        if info.is_cached:
            latest = info.real(x).sum(1)[:, None, None] + jnp.arange(config.conv_size - 1)[:, None]
            windows = (jnp.concatenate(pair, 1) for pair in zip(histories, inputs, strict=True))
            kept = [jnp.take_along_axis(window, latest, axis=1) for window in windows]
            cache = write_states(cache, {"state": state, "history": jnp.concatenate(kept, 1)}, info)

        if config.kda_full_rank_gate:
            gate = project(x, self.gate)
        else:
            gate = project(project(x, self.gate_down), self.gate_up)
        weight, epsilon = self.output_norm[...], config.norm_epsilon
        out = gated_norm(out.reshape(gate.shape), gate, weight, epsilon, **info.kernel_options)
        return SublayerOutput(info.sum_parts(project(out, self.output)), cache)

    def _attend(
        self,
        x: Array,
        convolved: list[Array],
        ids: Array | None,
        state: Array | None,
        info: BatchInfo,
    ) -> tuple[Array, Any]:
        """Returns the output, and the new state if there was one."""
        config = self.config
        by_head = (*x.shape[:2], -1, config.kda_head_size)
        q, k, v = (z.reshape(by_head) for z in convolved)
        decay = project(project(x, self.decay_down), self.decay_up).reshape(by_head)
        beta = jax.nn.sigmoid(project(x, self.beta).astype(jnp.float32))
        options: dict[str, Any] = {
            **info.kernel_options,
            "a_log": self.a_log[...],
            "dt_bias": self.dt_bias[...].reshape(by_head[2:]),
            "lower_bound": config.decay_lower_bound,
        }
        if not info.is_cached and rows_are_split():
            options |= {"segment_ids": ids, "exchange": state_exchange(ids)}
            return kda_piece(q, k, v, decay, beta, **options), None
        if info.is_cached and x.shape[1] == 1:
            options |= {"state": state, "active": info.real(x)[:, 0]}
            if options["implementation"] == "gpu":  # One token has no GPU kernel.
                options["implementation"] = "xla"
            return kda_step(q[:, 0], k[:, 0], v[:, 0], decay[:, 0], beta[:, 0], **options)
        return kda(q, k, v, decay, beta, initial_state=state, segment_ids=ids, **options)

    @classmethod
    def states(cls, config: ModelConfig) -> dict[str, State]:
        heads, size = config.kda_heads, config.kda_head_size
        history = (3 * (config.conv_size - 1), heads * size)  # Of the queries, keys and values.
        return {
            "state": State((heads, size, size), "float32", ("tensor",)),
            "history": State(history, config.dtype, (None, "tensor")),
        }

    @classmethod
    def mixing_multiplies(cls, config: ModelConfig, length: int) -> float:
        return config.kda_heads * 3 * config.kda_head_size**2

    @classmethod
    def chosen_kernels(
        cls, config: ModelConfig, is_cached: bool
    ) -> dict[str, tuple[str, str | None]]:
        size = config.kda_head_size
        return {"KDA": choose_kda(size, size, config.dtype, config.decay_lower_bound)}
