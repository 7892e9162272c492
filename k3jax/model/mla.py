"""Gated multi-head latent attention, with no positions, and QK-Clip for it."""

from collections.abc import Callable, Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.model.cache import POOL, append
from k3jax.model.config import ModelConfig
from k3jax.model.sublayer import KINDS, Statistic, Sublayer, UpdateOptions, register
from k3jax.model.types import Arrays, BatchInfo, SublayerOutput
from k3jax.model.weights import (
    input_matrix,
    key_stream,
    matrix,
    norm_scale,
    output_matrix,
    project,
    rms_norm,
)
from k3jax.parallel.context import attend_to_row, rows_are_split, zigzag
from k3jax.parallel.sharding import all_gather, shards
from k3jax.parallel.stripes import attend_to_expanded_pages, attend_to_pages
from pallas_kernels.arrays import precision
from pallas_kernels.paged_attention.api import choose_paged_attention
from pallas_kernels.softmax_attention.api import causal_attention, choose_attention

# Moonshot's code uses this in the two latent norms, whatever the config says.
LATENT_EPSILON = 1e-6


def _by_head(x: Array, size: int) -> Array:
    """[B, T, H * size] -> [B, H, T, size]."""
    return x.reshape(*x.shape[:2], -1, size).swapaxes(1, 2)


def expands_keys(config: ModelConfig, length: int) -> bool:
    """Whether `length` new tokens take fewer FLOPs if every cached key and value is made again.

    The devices along `context` each hold a part of the latents, but would all expand the whole.
    """
    head_size = config.key_size + config.value_size
    expanded = config.kv_rank * head_size + length * (head_size + config.shared_key_size)
    return shards("context") * expanded < length * (2 * config.kv_rank + config.shared_key_size)


@register("mla", letter="M", role="attention")
class MLA(Sublayer):
    """Its cache is each token's latent and shared key."""

    splits: ClassVar[Mapping[str, str | None]] = {"tensor": "mla_heads", "context": None}
    takes_flat_batches = True

    def __init__(self, config: ModelConfig, key: Array):
        keys = key_stream(key)
        width, heads = config.width, config.mla_heads
        self.config = config
        if config.query_rank:
            self.query_down = matrix(next(keys), width, config.query_rank)
            self.query_norm = norm_scale(config.query_rank)
        query_size = config.key_size + config.shared_key_size
        self.query = input_matrix(next(keys), config.query_rank or width, heads * query_size, heads)
        self.kv_down = matrix(next(keys), width, config.kv_rank + config.shared_key_size)
        self.kv_norm = norm_scale(config.kv_rank)
        self.key = input_matrix(next(keys), config.kv_rank, heads * config.key_size, heads)
        self.value = input_matrix(next(keys), config.kv_rank, heads * config.value_size, heads)
        if config.mla_gate:
            self.gate = input_matrix(next(keys), width, heads * config.value_size)
        self.output = output_matrix(next(keys), heads * config.value_size, width)

    def __call__(self, x: Array, info: BatchInfo, cache: Arrays) -> SublayerOutput:
        source, entries = map(info.join_tokens, self.latents(x))
        if info.is_cached:
            out, cache = info.by_part(self._attend_to_cache, cache, self._queries(source), entries)
            return SublayerOutput(self._output(x, out, info), cache)
        out, peaks = self._attend(source, entries, info.join_tokens(info.segment_ids), info)
        y = self._output(x, out.swapaxes(1, 2), info)
        return SublayerOutput(y, statistics=self._largest_logits(peaks, info))

    def latents(self, x: Array) -> tuple[Array, Array]:
        """What the queries are made from, and each token's entry: its latent and its shared key."""
        config, source = self.config, x
        if config.query_rank:
            source = rms_norm(project(x, self.query_down), self.query_norm, LATENT_EPSILON)
        latent, shared_key = jnp.split(project(x, self.kv_down), [config.kv_rank], axis=-1)
        latent = rms_norm(latent, self.kv_norm, LATENT_EPSILON)
        return source, jnp.concatenate([latent, shared_key], axis=-1)

    def _output(self, x: Array, out: Array, info: BatchInfo) -> Array:
        """Takes the heads' results [B, T, H, V]."""
        out = out.reshape(*out.shape[:2], -1)
        if self.config.mla_gate:
            out *= jax.nn.sigmoid(project(info.join_tokens(x), self.gate))
        return info.sum_parts(project(out, self.output))

    def _largest_logits(self, peaks: Array, info: BatchInfo) -> Arrays:
        """The statistics, from each query's largest logit [B, H, T]."""
        if not info.statistics:
            return {}
        ids = info.join_tokens(info.segment_ids)
        real = True if ids is None else ids[:, None] != 0
        peak = jnp.max(peaks, (0, 2), initial=-jnp.inf, where=real)
        return {"max_logit": all_gather(peak, "tensor", axis=0)}

    def _queries(self, source: Array) -> Array:
        """[B, T, H, K], scaled."""
        size = self.config.key_size + self.config.shared_key_size
        q = project(source, self.query).reshape(*source.shape[:2], -1, size)
        return (q.astype(jnp.float32) * size**-0.5).astype(q.dtype)

    def _attend(
        self, source: Array, entries: Array, ids: Array | None, info: BatchInfo
    ) -> tuple[Array, Array]:
        config, options = self.config, info.kernel_options
        if rows_are_split():
            q = self._queries(zigzag(source)).swapaxes(1, 2)
            return attend_to_row(q, entries, self.key[...], self.value[...], ids, **options)
        latent, shared_key = jnp.split(entries, [config.kv_rank], axis=-1)
        k = _by_head(project(latent, self.key), config.key_size)
        v = _by_head(project(latent, self.value), config.value_size)
        k = jnp.concatenate([k, jnp.repeat(shared_key[:, None], k.shape[1], axis=1)], axis=-1)
        return causal_attention(self._queries(source).swapaxes(1, 2), k, v, ids, **options)

    def _attend_to_cache(
        self, info: BatchInfo, cache: Arrays, q: Array, entries: Array
    ) -> tuple[Array, Arrays]:
        """Maps q [B, T, H, K] to [B, T, H, V]."""
        pages, options = append(entries, info, cache), info.kernel_options
        if expands_keys(self.config, q.shape[1]):
            out = attend_to_expanded_pages(q, pages, (self.key[...], self.value[...]), **options)
        else:
            out = self._folded(
                q, lambda q: attend_to_pages(q, pages, self.config.kv_rank, **options)
            )
        return out, cache | {POOL: pages.pool}

    def _folded(self, q: Array, attend: Callable[[Array], Array]) -> Array:
        """A few tokens `attend` to the cached latents as they are: the up-projections are folded
        into the query and the output, so all heads share one key."""
        config = self.config

        def fold(subscripts: str, x: Array, weight: nnx.Variable) -> Array:
            by_head = weight[...].astype(x.dtype).reshape(config.kv_rank, q.shape[2], -1)
            return jnp.einsum(subscripts, x, by_head, precision=precision(x.dtype))

        own, shared = jnp.split(q, [config.key_size], axis=-1)
        folded = jnp.concatenate([fold("bthk,lhk->bthl", own, self.key), shared], -1)
        return fold("bthl,lhv->bthv", attend(folded), self.value)

    def after_update(self, statistics: Arrays, options: UpdateOptions) -> Arrays:
        """QK-Clip: shrinks the query and key weights of each head whose logits passed the limit."""
        if not options.qk_clip:
            return {}
        factor = (options.qk_clip / jnp.maximum(statistics["max_logit"], options.qk_clip))[:, None]
        own = jnp.repeat(jnp.sqrt(factor), self.config.key_size, axis=-1)
        # The shared key serves the other heads too, so its part of the query takes all the factor.
        shared = jnp.repeat(factor, self.config.shared_key_size, axis=-1)
        return {
            "query": self.query[...] * jnp.concatenate([own, shared], axis=-1).ravel(),
            "key": self.key[...] * own.ravel(),
        }

    @classmethod
    def entry_width(cls, config: ModelConfig) -> int:
        return config.kv_rank + config.shared_key_size

    @classmethod
    def statistics(cls, config: ModelConfig) -> dict[str, Statistic]:
        return {"max_logit": Statistic((config.mla_heads,), "float32", "max")}

    @classmethod
    def metrics(cls, statistics: Arrays) -> Arrays:
        return {"max_logit": statistics["max_logit"].max()}

    @classmethod
    def mixing_multiplies(cls, config: ModelConfig, length: int) -> float:
        head_size = config.key_size + config.shared_key_size + config.value_size
        return config.mla_heads * head_size * length / 2

    @classmethod
    def chosen_kernels(
        cls, config: ModelConfig, is_cached: bool
    ) -> dict[str, tuple[str, str | None]]:
        if is_cached:
            width = max(KINDS[kind].entry_width(config) for kind in config.layers_of)
            return {"MLA": choose_paged_attention(width, config.kv_rank, config.dtype)}
        job = (config.key_size + config.shared_key_size, config.value_size, config.dtype)
        return {"MLA": choose_attention(*job)}
