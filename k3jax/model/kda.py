"""The Kimi Delta Attention layer: projections and a short convolution around the KDA kernel."""

import math
from collections.abc import Mapping, Sequence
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
from pallas_kernels import choose_kda, kda
from pallas_kernels.convolution.api import short_convolution
from pallas_kernels.delta_attention.pieces import kda_piece
from pallas_kernels.delta_attention.slots import (
    Corrections,
    Slots,
    commit_in_slots,
    step_in_slots,
    verify_in_slots,
)
from pallas_kernels.delta_attention.step import step_kernels
from pallas_kernels.devices import choose
from pallas_kernels.gated_norm.api import gated_norm
from pallas_kernels.scopes import part


def _initial_decay_bias(key: Array, size: int, lower_bound: float | None) -> Array:
    """Gives the channels memories of 3 to 1,000 tokens, spread evenly on a log scale."""
    rate = jnp.exp(jax.random.uniform(key, (size,), jnp.float32, math.log(1e-3), math.log(0.3)))
    if lower_bound is None:
        return jnp.log(jnp.expm1(rate))
    return jax.scipy.special.logit(jnp.minimum(rate / -lower_bound, 0.5))


def _slots(info: BatchInfo) -> Slots:
    assert info.cache_index
    index = info.cache_index
    return Slots(info.layer, index.slots, reset=index.cached == 0, active=info.lengths > 0)


def _new_history(history: Array, inputs: Sequence[Array], info: BatchInfo) -> Array:
    """The convolution's last inputs, once each row's real tokens have followed its `history`."""
    rows, _, channels = history.shape
    old = history.reshape(rows, 3, -1, channels)
    window = jnp.concatenate([old, jnp.stack(inputs, axis=1)], axis=2)
    if inputs[0].shape[1] == 1:  # A row with no token is not written.
        return window[:, :, 1:].reshape(history.shape)
    latest = info.lengths[:, None, None, None] + jnp.arange(old.shape[2])[:, None]
    return jnp.take_along_axis(window, latest, axis=2).reshape(history.shape)


@register("kda", letter="K", role="attention")
class KDA(Sublayer):
    """Its cache is the delta rule's state, and the last inputs of the convolution."""

    splits: ClassVar[Mapping[str, str | None]] = {"tensor": "kda_heads", "context": None}
    takes_flat_batches = True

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
        config, x = self.config, info.join_tokens(x)
        inputs = [project(x, weight) for weight in (self.query, self.key, self.value)]
        decay = project(project(x, self.decay_down), self.decay_up)
        beta = jax.nn.sigmoid(project(x, self.beta).astype(jnp.float32))
        mix = self._mix_with_cache if info.is_cached else self._mix
        out, cache = info.by_part(mix, cache, decay, beta, *inputs)

        if config.kda_full_rank_gate:
            gate = project(x, self.gate)
        else:
            gate = project(project(x, self.gate_down), self.gate_up)
        weight, epsilon = self.output_norm[...], config.norm_epsilon
        out = gated_norm(out.reshape(gate.shape), gate, weight, epsilon, **info.kernel_options)
        return SublayerOutput(info.sum_parts(project(out, self.output)), cache)

    def _mix(
        self, info: BatchInfo, cache: Arrays, decay: Array, beta: Array, *inputs: Array
    ) -> tuple[Array, Arrays]:
        """In training."""
        config, ids = self.config, info.join_tokens(info.segment_ids)
        histories = [
            halo(z, ids, config.conv_size - 1) if rows_are_split() else None for z in inputs
        ]
        operands = self._operands(inputs, histories, decay, beta, ids, info)
        options: dict[str, Any] = {
            **info.kernel_options,
            "lower_bound": config.decay_lower_bound,
            "segment_ids": ids,
        }
        if rows_are_split():
            return kda_piece(*operands, exchange=state_exchange(ids), **options), cache
        return kda(*operands, **options)[0], cache

    def _mix_with_cache(
        self, info: BatchInfo, cache: Arrays, decay: Array, beta: Array, *inputs: Array
    ) -> tuple[Array, Arrays]:
        bound, options = self.config.decay_lower_bound, dict[str, Any](info.kernel_options)
        history = read_state(cache, "history", info)
        # A row is one document here, and what its padding gives is never used.
        operands = self._operands(inputs, jnp.split(history, 3, axis=1), decay, beta, None, info)
        if info.has_drafts:
            out, corrections = verify_in_slots(operands, cache["state"], _slots(info), bound)
            drafts = corrections._asdict() | {"inputs": jnp.concatenate(inputs, axis=1)}
            return out, cache | {k: cache[k].at[info.layer].set(x) for k, x in drafts.items()}

        # Without the barrier, XLA reads the old history after this write, from a copy of it all.
        operands, history, histories = jax.lax.optimization_barrier(
            (operands, _new_history(history, inputs, info), cache["history"])
        )
        cache = write_states(cache | {"history": histories}, {"history": history}, info)
        if decay.shape[1] > 1:
            options |= {"lower_bound": bound, "segment_ids": info.segment_ids}
            options["initial_state"] = read_state(cache, "state", info)
            out, state = kda(*operands, **options)
            return out, write_states(cache, {"state": state}, info)
        token = (*(x[:, 0] for x in operands[:5]), *operands[5:])
        with part("states"):
            out, states = step_in_slots(token, cache["state"], _slots(info), bound, **options)
        return out[:, None], cache | {"state": states}

    def _operands(
        self,
        inputs: Sequence[Array],
        histories: Sequence[Array | None],
        decay: Array,
        beta: Array,
        ids: Array | None,
        info: BatchInfo,
    ) -> tuple[Array, Array, Array, Array, Array, Array, Array]:
        """The first arguments of `kda`, from the projections."""
        by_head = (*decay.shape[:2], -1, self.config.kda_head_size)
        taps = [taps[...] for taps in (self.query_taps, self.key_taps, self.value_taps)]
        q, k, v = (
            short_convolution(*arrays, ids, **info.kernel_options).reshape(by_head)
            for arrays in zip(inputs, taps, histories, strict=True)
        )
        bias = self.dt_bias[...].reshape(by_head[2:])
        return q, k, v, decay.reshape(by_head), beta, self.a_log[...], bias

    @classmethod
    def states(cls, config: ModelConfig) -> dict[str, State]:
        heads, size = config.kda_heads, config.kda_head_size
        history = (3 * (config.conv_size - 1), heads * size)  # Of the queries, keys and values.
        return {
            "state": State((heads, size, size), "float32", ("tensor",)),
            "history": State(history, config.dtype, (None, "tensor")),
        }

    @classmethod
    def draft_states(cls, config: ModelConfig, length: int) -> dict[str, State]:
        heads, size = config.kda_heads, config.kda_head_size
        correction = State((heads, length, size), "float32", ("tensor",))
        inputs = State((3 * length, heads * size), config.dtype, (None, "tensor"))
        return dict.fromkeys(Corrections._fields, correction) | {"inputs": inputs}

    @classmethod
    def commit(cls, cache: Arrays, info: BatchInfo) -> Arrays:
        corrections = Corrections(*(cache[name][info.layer] for name in Corrections._fields))
        states = commit_in_slots(cache["state"], _slots(info), corrections, info.lengths)
        inputs = jnp.split(cache["inputs"][info.layer], 3, axis=1)
        history = _new_history(read_state(cache, "history", info), inputs, info)
        return write_states(cache | {"state": states}, {"history": history}, info)

    @classmethod
    def mixing_multiplies(cls, config: ModelConfig, length: int) -> float:
        return config.kda_heads * 3 * config.kda_head_size**2

    @classmethod
    def chosen_kernels(
        cls, config: ModelConfig, is_cached: bool
    ) -> dict[str, tuple[str, str | None]]:
        size = config.kda_head_size
        chosen = {"KDA": choose_kda(size, size, config.dtype, config.decay_lower_bound)}
        step = choose(step_kernels(size, size, config.dtype))
        is_apart = is_cached and step[0] not in ("xla", chosen["KDA"][0])
        return chosen | ({"KDA in decode": step} if is_apart else {})
