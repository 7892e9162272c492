"""The router: picks each token's experts, and Quantile Balancing, which evens out their loads."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.model.config import ModelConfig
from k3jax.model.types import Arrays
from k3jax.model.weights import RouterBias, RouterMatrix, sharded_param, whole_outputs, wide_product
from pallas_kernels.arrays import matmul, precision, round_to
from pallas_kernels.devices import target_platform
from pallas_kernels.recomputation import kept_from

HISTOGRAM_BINS = 1000
FEW_TOKENS = 128  # So many take less time in six passes than their weight takes to be split.


def histogram_range(bias: Array) -> tuple[Array, Array]:
    """The lower edge and the width of the bins, each [..., 1], for a bias [..., E]."""
    low, high = bias.min(-1, keepdims=True) - 1, bias.max(-1, keepdims=True) + 1
    return low, (high - low) / HISTOGRAM_BINS


def balanced_bias(bias: Array, histogram: Array, experts_per_token: int) -> Array:
    """Quantile Balancing: the bias [..., E] at which each expert would have won its share.

    `histogram` [..., E, bins] counts the tokens by the bias that the expert needed to win them,
    as the router measured it under `bias`. The new bias is that histogram's k / E quantile.
    """
    low, width = histogram_range(bias)
    through = jnp.cumsum(histogram, axis=-1)
    tokens = through[..., -1:]
    share = tokens * (experts_per_token / bias.shape[-1])
    # Each bin adds the fraction of itself that lies below the quantile: 1, 1, ..., a part, 0, 0.
    part = jnp.clip((share - (through - histogram)) / jnp.maximum(histogram, 1), 0, 1)
    quantile = low + width * jnp.where(through < share, 1, part).sum(-1)
    return jnp.where(tokens[..., 0] > 0, quantile - quantile.mean(-1, keepdims=True), bias)


def count_by_scatter(bins: Array, real: Array) -> Array:
    """Counts the real tokens [N] of bins [N, E] into [E, HISTOGRAM_BINS]."""
    experts = bins.shape[1]
    counts = jnp.zeros((experts, HISTOGRAM_BINS), jnp.int32)
    return counts.at[jnp.arange(experts), bins].add(real[:, None].astype(jnp.int32))


def count_by_matmul(bins: Array, real: Array) -> Array:
    """The same, as an outer product of a bin's two digits: a TPU scatters one element at a time."""
    base = math.isqrt(HISTOGRAM_BINS) + 1
    digits = jnp.divmod(jnp.where(real, bins.T, -1), base)
    high, low = (jax.nn.one_hot(digit, base, dtype=jnp.bfloat16, axis=1) for digit in digits)
    counts = jnp.einsum(
        "ehn,eln->ehl",
        high,
        low,
        precision=precision(high.dtype),
        preferred_element_type=jnp.float32,
    )
    return counts.reshape(len(counts), -1)[:, :HISTOGRAM_BINS].astype(jnp.int32)


def _exact_product(x: Array, weight: Array) -> Array:
    """With the float32 weight unrounded. For x in bfloat16, that takes three passes and not six.

    The gradients take one each, as any other matrix's do.
    """
    if x.dtype != jnp.bfloat16 or len(x) <= FEW_TOKENS:
        return wide_product(x.astype(jnp.float32), weight.astype(jnp.float32))
    high = round_to(weight, x.dtype)
    middle = round_to(weight - high, x.dtype)
    rest = matmul(x, jnp.concatenate([middle, weight - high - middle], axis=1), x.dtype)
    return wide_product(x, high) + jax.lax.stop_gradient(jnp.add(*jnp.split(rest, 2, axis=1)))


class Router(nnx.Module):
    """All in float32: bfloat16 would lose the bits that decide a close choice."""

    def __init__(self, config: ModelConfig, key: Array):
        self.config = config
        shape = (config.width, config.experts)
        self.weight = sharded_param(RouterMatrix, key, shape, config.width**-0.5, heads=1)
        self.bias = RouterBias(jnp.zeros(config.experts, jnp.float32))

    def scores(self, x: Array) -> Array:
        """[..., D] -> [..., E], each from 0 to 1, before the bias."""
        logits = _exact_product(x.reshape(-1, x.shape[-1]), self.weight[...])
        logits = whole_outputs(logits, self.weight)
        return jax.nn.sigmoid(kept_from("projections", logits)).reshape(*x.shape[:-1], -1)

    def __call__(self, x: Array, counted: Array | None = None) -> tuple[Array, Array, Arrays]:
        """Maps x [N, D] to experts [N, k], weights [N, k], and statistics of `counted` [N]."""
        config, k = self.config, self.config.experts_per_token
        scores = self.scores(x)
        plain, bias = jax.lax.stop_gradient((scores, self.bias[...]))
        best, experts = jax.lax.top_k(plain + bias, min(k + 1, config.experts))
        experts = kept_from("attention", experts[:, :k])
        chosen = experts[..., None] == jnp.arange(config.experts)
        weights = jnp.sum(jnp.where(chosen, scores[:, None], 0), axis=-1)
        if config.renormalize and k > 1:
            weights /= weights.sum(-1, keepdims=True) + 1e-20

        statistics = {}
        if counted is not None:
            # The bias at which each expert would tie with the best one that the token left out.
            needed = best[:, -1:] - plain
            low, width = histogram_range(bias)
            bins = jnp.clip(((needed - low) / width).astype(jnp.int32), 0, HISTOGRAM_BINS - 1)
            count = count_by_matmul if target_platform() == "tpu" else count_by_scatter
            load = jnp.sum(chosen & counted[:, None, None], axis=(0, 1), dtype=jnp.int32)
            statistics = {"load": load, "histogram": count(bins, counted)}
        return experts, weights * config.routed_scale, statistics
