"""Stable LatentMoE: routed experts in a narrow latent, beside shared ones. No token is dropped."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.model.config import ModelConfig
from k3jax.model.mlp import MLP, activate
from k3jax.model.routing import Router
from k3jax.model.state import Arrays, Context
from k3jax.model.weights import (
    Matrix,
    gain,
    key_stream,
    large,
    matrix,
    project,
    rms_norm,
)
from k3jax.parallel.experts import with_balanced_experts
from pallas_kernels.experts.api import grouped_matmul


@jax.custom_vjp
def _take_rows(x: Array, rows: Array, copies: Array) -> Array:
    """x[rows]. `copies` [N, c] says where each row went, so the gradient needs no scatter."""
    return x.at[rows].get(mode="promise_in_bounds")


def _sum_copies(copies: Array, cotangent: Array) -> tuple[Array, None, None]:
    return cotangent.at[copies].get(mode="promise_in_bounds").sum(1), None, None


_take_rows.defvjp(lambda x, rows, copies: (_take_rows(x, rows, copies), copies), _sum_copies)


class Experts(nnx.Module):
    """The routed experts' weights, each [E, in, out]."""

    def __init__(self, config: ModelConfig, key: Array):
        keys = key_stream(key)
        width, hidden = config.expert_width or config.width, config.expert_hidden

        def stack(inputs: int, outputs: int, *axes: str | None) -> Matrix:
            shape = (config.experts, inputs, outputs)
            return large(Matrix, next(keys), shape, inputs**-0.5, "expert", *axes, heads=1)

        self.config = config
        self.gate = stack(width, hidden, None, "tensor")
        self.up = stack(width, hidden, None, "tensor")
        self.down = stack(hidden, width, "tensor", None)

    def __call__(self, x: Array, experts: Array, weights: Array) -> Array:
        """Sums the outputs of each token's `experts` [N, k] on x [N, L], with `weights` [N, k]."""
        order = jnp.argsort(experts.ravel())
        place = jnp.argsort(order)
        sizes = jnp.sum(experts[..., None] == jnp.arange(self.config.experts), (0, 1), jnp.int32)
        rows = _take_rows(x, order // experts.shape[1], place.reshape(experts.shape))
        matrices = [matrix[...] for matrix in (self.gate, self.up, self.down)]
        rows = with_balanced_experts(self._compute, rows, matrices, sizes)
        rows = _take_rows(rows, place, order[:, None]).reshape(*experts.shape, -1)
        return jnp.sum(rows * weights[..., None], axis=1).astype(x.dtype)

    def _compute(self, rows: Array, matrices: list[Array], sizes: Array) -> Array:
        def multiply(rows: Array, matrix: Array) -> Array:
            return grouped_matmul(rows, matrix, sizes, **self.config.kernel_options)

        gate, up, down = matrices
        return multiply(activate(self.config, multiply(rows, gate), multiply(rows, up)), down)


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
                self.latent_norm = gain(config.expert_width)
        if config.shared_experts:
            self.shared = MLP(config, next(keys), config.shared_experts * config.expert_hidden)

    def __call__(self, x: Array, context: Context, cache: Arrays) -> tuple[Array, Arrays, Arrays]:
        config = self.config
        tokens = x.reshape(-1, config.width)
        counted = context.real(x).ravel() if context.statistics else None
        experts, weights, statistics = self.router(tokens, counted)
        latent = project(tokens, self.to_latent) if config.expert_width else tokens
        joined = [context.gather(z.reshape(*x.shape[:2], -1)) for z in (latent, experts, weights)]
        y = self.experts(*(z.reshape(-1, z.shape[-1]) for z in joined))
        y = context.reduce(y.reshape(joined[0].shape))
        if config.expert_width:
            if config.expert_norm:
                y = rms_norm(y, self.latent_norm, config.norm_epsilon)
            y = project(y, self.from_latent)
        if config.shared_experts:
            y += self.shared(x, context, cache)[0]
        return y, cache, statistics
