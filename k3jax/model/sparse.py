"""Kimi K3.1's attention: MLA over the k earlier tokens that a small indexer scores highest."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.model.cache import POOL, append
from k3jax.model.config import ModelConfig
from k3jax.model.mla import MLA, expands_keys
from k3jax.model.sublayer import register
from k3jax.model.types import Arrays, BatchInfo, SublayerOutput
from k3jax.model.weights import inverse_rms, key_stream, matrix, norm_scale, project
from k3jax.parallel import context
from k3jax.parallel.sharding import own_shard, split_over
from k3jax.parallel.sparse_stripes import attend_to_selected_entries, attend_to_selected_pages
from pallas_kernels.arrays import pad_to_multiple
from pallas_kernels.softmax_attention.api import choose_attention
from pallas_kernels.sparse_attention.api import SHORTEST_BLOCK, Selection, sparse_attention
from pallas_kernels.sparse_attention.scores import IndexQueries

INDEX_LOSS = "index_loss"
EVERY_KEY = 2**31 - 1


class Indexer(nnx.Module):
    """Each device along `tensor` has all its heads, so that all select the same keys."""

    def __init__(self, config: ModelConfig, key: Array):
        keys, heads, size = key_stream(key), config.index_heads, config.index_head_size
        self.epsilon = config.norm_epsilon
        self.query = matrix(next(keys), config.query_rank or config.width, heads * size, heads)
        self.head_weights = matrix(next(keys), config.width, heads)
        self.key = matrix(next(keys), config.width, size)
        self.key_norm, self.key_bias = norm_scale(size), nnx.Param(jnp.zeros(size, jnp.float32))
        for weight in (self.query, self.head_weights, self.key, self.key_norm, self.key_bias):
            weight.set_metadata(is_indexer=True)

    def __call__(self, x: Array, source: Array) -> tuple[IndexQueries, Array]:
        """Gives the queries, and the keys [B, T, E]. No gradient goes back into its inputs."""
        x, source = jax.lax.stop_gradient((x, source))
        keys = project(x, self.key).astype(jnp.float32)
        keys -= keys.mean(-1, keepdims=True)
        keys = keys * inverse_rms(keys, self.epsilon) * self.key_norm[...] + self.key_bias[...]
        heads = project(source, self.query)
        weights = project(x, self.head_weights).astype(jnp.float32) * heads.shape[-1] ** -0.5
        return IndexQueries(heads.reshape(*weights.shape, -1), weights), keys.astype(x.dtype)


@register("sparse", letter="S", role="attention")
class SparseMLA(MLA):
    """Its cache is each token's index key, and then what MLA's is."""

    takes_flat_batches = True

    def __init__(self, config: ModelConfig, key: Array):
        super().__init__(config, key)
        self.indexer = Indexer(config, jax.random.fold_in(key, 2**21))  # Apart from MLA's keys.

    def __call__(self, x: Array, info: BatchInfo, cache: Arrays) -> SublayerOutput:
        source, entries = self.latents(x)
        index, index_keys = self.indexer(x, source)
        if info.is_cached:
            entries = jnp.concatenate([index_keys, entries], axis=-1)
            inputs = (self._queries(source), entries, *index)
            out, cache = info.by_part(self._attend_to_selected, cache, *inputs)
            return SublayerOutput(self._output(x, out, info), cache)
        ids = info.real(x).astype(jnp.int32) if info.segment_ids is None else info.segment_ids
        arrays = jax.tree.map(info.join_tokens, (source, index, entries, ids, index_keys))
        out, peaks, loss = self._attend_sparsely(info, *arrays)
        losses = {}
        if loss is not None:  # Of this device's tokens, and a mean over the layers once summed.
            start = own_shard("tensor")[0] * x.shape[1]
            own = jax.lax.dynamic_slice_in_dim(loss, start, x.shape[1], axis=1)
            losses[INDEX_LOSS] = own / self.config.layers.count(self.letter)
        y = self._output(x, out.swapaxes(1, 2), info)
        return SublayerOutput(y, statistics=self._largest_logits(peaks, info), losses=losses)

    def _attend_sparsely(
        self, info: BatchInfo, source: Array, index: IndexQueries, *keys: Array
    ) -> Any:
        """`keys` are the entries, their segment ids and their index keys."""
        k = EVERY_KEY if info.indexer == "warm_up" else self.config.index_topk
        selection = Selection(k, info.indexer in ("trained", "warm_up"), split_over("tensor"))
        length, weights = source.shape[1], (self.key[...], self.value[...])

        def attend(q: Array, places: Array, index: IndexQueries, *keys: Array) -> Any:
            entries, ids, index_keys = keys
            inputs = (q, places, entries, *weights, ids, index, index_keys, selection)
            return sparse_attention(*inputs, **info.kernel_options)

        if context.rows_are_split():
            q = context.halves(self._queries(context.zigzag(source)).swapaxes(1, 2), axis=2)
            index = jax.tree.map(lambda x: context.halves(context.zigzag(x), axis=1), index)
            *results, loss = attend(q, context.own_places(), index, *map(context.whole_row, keys))
            out, peaks = (context.back_home(x, axis=2) for x in results)
            return out, peaks, None if loss is None else context.back_home(loss, axis=1)

        def as_one_block(x: Array) -> Array:
            """A long row is padded, so that it can be cut evenly."""
            return pad_to_multiple(x, SHORTEST_BLOCK if length > 4 * SHORTEST_BLOCK else 1)[None]

        q, index, keys = jax.tree.map(as_one_block, (self._queries(source), index, keys))
        out, peaks, loss = attend(q.swapaxes(2, 3), jnp.zeros(1, jnp.int32), index, *keys)
        loss = None if loss is None else loss[0, :, :length]
        return out[0, :, :, :length], peaks[0, :, :, :length], loss

    def _attend_to_selected(
        self, info: BatchInfo, cache: Arrays, q: Array, entries: Array, *index_queries: Array
    ) -> tuple[Array, Arrays]:
        config, pages = self.config, append(entries, info, cache)
        selection = (IndexQueries(*index_queries), config.index_topk, pages)
        if expands_keys(config, q.shape[1]):
            weights = (self.key[...], self.value[...])
            out = attend_to_selected_pages(q, *selection, weights, **info.kernel_options)
        else:
            out = self._folded(
                q, lambda q: attend_to_selected_entries(q, *selection, config.kv_rank)
            )
        return out, cache | {POOL: pages.pool}

    @classmethod
    def loss_names(cls, config: ModelConfig) -> tuple[str, ...]:
        return (INDEX_LOSS,) if config.trains_indexer else ()

    @classmethod
    def entry_width(cls, config: ModelConfig) -> int:
        return config.index_head_size + super().entry_width(config)

    @classmethod
    def metrics(cls, statistics: Arrays) -> Arrays:
        return {"max_sparse_logit": statistics["max_logit"].max()}

    @classmethod
    def mixing_multiplies(cls, config: ModelConfig, length: int) -> float:
        """Only the selected keys count, though training also visits the others, under a mask."""
        k = min(config.index_topk, length)
        scoring = config.index_heads * config.index_head_size * length / 2
        scoring /= 1 if config.trains_indexer else 3  # Frozen, it has no backward pass.
        return scoring + super().mixing_multiplies(config, k) * (2 - k / length)

    @classmethod
    def chosen_kernels(
        cls, config: ModelConfig, is_cached: bool
    ) -> dict[str, tuple[str, str | None]]:
        job = (config.key_size + config.shared_key_size, config.value_size, config.dtype)
        return {"sparse MLA": choose_attention(*job, has_mask=True)}
