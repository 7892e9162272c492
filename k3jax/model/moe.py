"""Stable LatentMoE: routed experts in a narrow latent, beside shared ones. No token is dropped."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.model.config import ModelConfig
from k3jax.model.experts import Experts
from k3jax.model.mlp import MLP
from k3jax.model.routing import HISTOGRAM_BINS, Router, balanced_bias
from k3jax.model.sublayer import Statistic, Sublayer, UpdateOptions, register
from k3jax.model.types import Arrays, BatchInfo, SublayerOutput
from k3jax.model.weights import key_stream, matrix, norm_scale, project, rms_norm
from k3jax.parallel.sharding import axis_names, shards, spec_of
from pallas_kernels.experts.api import choose_grouped_matmul
from pallas_kernels.recomputation import kept_from
from pallas_kernels.scopes import part


@register("moe", letter="E", role="feed_forward")
class MoE(Sublayer):
    splits: ClassVar[Mapping[str, str | None]] = {
        "tensor": "expert_hidden",
        "expert": "experts",
        "context": None,
    }
    takes_flat_batches = True

    def __init__(self, config: ModelConfig, key: Array):
        keys = key_stream(key)
        self.config = config
        self.router = Router(config, next(keys))
        self.experts = Experts(config, next(keys))
        if config.expert_width:
            self.to_latent = matrix(next(keys), config.width, config.expert_width)
            self.from_latent = matrix(next(keys), config.expert_width, config.width)
            if config.expert_norm:
                self.latent_norm = norm_scale(config.expert_width)
        if config.shared_experts:
            self.shared = MLP(config, next(keys), config.shared_experts * config.expert_hidden)

    def __call__(self, x: Array, info: BatchInfo, cache: Arrays) -> SublayerOutput:
        config = self.config
        tokens = x.reshape(-1, config.width)
        counted = info.real(x).ravel() if info.statistics else None
        with part("router"):
            experts, weights, statistics = self.router(tokens, counted)
        latent = project(tokens, self.to_latent) if config.expert_width else tokens
        if info.is_cached:
            experts = jnp.where(info.real(x).reshape(-1, 1), experts, -1)
            y = self.experts.decode(latent, experts, weights, info)
            y = info.sum_parts(y.reshape(*x.shape[:2], -1))
        else:
            routed = (latent, experts, weights)
            joined = [info.join_tokens(z.reshape(*x.shape[:2], -1)) for z in routed]
            latent, experts, weights = (z.reshape(-1, z.shape[-1]) for z in joined)
            with part("experts"):
                y = self.experts(latent, experts, weights, info=info)
            y = kept_from("latent", info.sum_parts(y.reshape(joined[0].shape)))
        if config.expert_width:
            if config.expert_norm:
                y = rms_norm(y, self.latent_norm, config.norm_epsilon)
            y = project(y, self.from_latent)
        if config.shared_experts:
            y += self.shared(x, info=info, cache=cache).y
        return SublayerOutput(y, statistics=statistics)

    def after_update(self, statistics: Arrays, options: UpdateOptions) -> Arrays:
        """Quantile Balancing."""
        if not options.balance_experts:
            return {}
        bias, k = self.router.bias[...], self.config.experts_per_token
        return {"router.bias": balanced_bias(bias, statistics["histogram"], k)}

    def read_from_stack(self, config: ModelConfig) -> tuple[str, ...]:
        """The experts, if they are used as they are stored: neither gathered, cast nor rounded."""
        leaves = jax.tree.leaves(self.experts)
        axes = {name for x in leaves for entry in spec_of(x) for name in axis_names(entry)}
        is_whole = shards(tuple(axes - {"expert", "tensor"})) == 1
        is_final = leaves[0].dtype == config.dtype and not config.quantize_experts
        return ("experts",) if is_whole and (config.packed_experts or is_final) else ()

    @classmethod
    def statistics(cls, config: ModelConfig) -> dict[str, Statistic]:
        return {
            "load": Statistic((config.experts,), "int32"),
            "histogram": Statistic((config.experts, HISTOGRAM_BINS), "int32"),
        }

    @classmethod
    def metrics(cls, statistics: Arrays) -> Arrays:
        load = statistics["load"]
        relative = load / jnp.maximum(load.mean(-1, keepdims=True), 1e-9)
        return {"expert_load_max": relative.max(), "expert_load_min": relative.min()}

    @classmethod
    def idle_parameters(cls, config: ModelConfig) -> int:
        expert = 3 * (config.expert_width or config.width) * config.expert_hidden
        return expert * (config.experts - config.experts_per_token)

    @classmethod
    def chosen_kernels(
        cls, config: ModelConfig, is_cached: bool
    ) -> dict[str, tuple[str, str | None]]:
        hidden = config.expert_hidden // jax.sharding.get_abstract_mesh().shape.get("tensor", 1)
        width = config.expert_width or config.width
        return {"experts": choose_grouped_matmul(width, hidden, config.dtype)}
