"""Stable LatentMoE: routed experts in a narrow latent, beside shared ones. No token is dropped."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.model.batch_info import BatchInfo
from k3jax.model.config import ModelConfig
from k3jax.model.experts import Experts
from k3jax.model.mlp import MLP
from k3jax.model.routing import Router
from k3jax.model.trees import Arrays
from k3jax.model.weights import key_stream, matrix, norm_scale, project, rms_norm


class MoE(nnx.Module):
    """Maps x [B, T, D] to y [B, T, D]."""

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

    def __call__(self, x: Array, info: BatchInfo, cache: Arrays) -> tuple[Array, Arrays, Arrays]:
        config = self.config
        tokens = x.reshape(-1, config.width)
        counted = info.real(x).ravel() if info.statistics else None
        experts, weights, statistics = self.router(tokens, counted)
        latent = project(tokens, self.to_latent) if config.expert_width else tokens
        if info.places:
            experts = jnp.where(info.real(x).reshape(-1, 1), experts, -1)
            y = self.experts.decode(latent, experts, weights, info.layer)
            y = info.sum_parts(y.reshape(*x.shape[:2], -1))
        else:
            routed = (latent, experts, weights)
            joined = [info.join_tokens(z.reshape(*x.shape[:2], -1)) for z in routed]
            y = self.experts(*(z.reshape(-1, z.shape[-1]) for z in joined))
            y = info.sum_parts(y.reshape(joined[0].shape))
        if config.expert_width:
            if config.expert_norm:
                y = rms_norm(y, self.latent_norm, config.norm_epsilon)
            y = project(y, self.from_latent)
        if config.shared_experts:
            y += self.shared(x, info, cache)[0]
        return y, cache, statistics
