"""The values that travel through the layers beside the activations."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.model.config import ModelConfig
from k3jax.parallel.sharding import BATCH, join_shards, spec, split_over, sum_over_shards

HISTOGRAM_BINS = 1000

Arrays = dict[str, Array]
# For each kind of sublayer, arrays whose first axis runs over the sublayers of that kind.
ByKind = dict[str, Arrays]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What the layers are told about a batch."""

    # [B, T], or None for one document a row. An id marks one unbroken run, and padding (0) comes
    # only at the end of a row.
    segment_ids: Array | None = None
    cached: Array | None = None  # [B]: the tokens in the cache already, when there is one.
    statistics: bool = dataclasses.field(default=False, metadata={"static": True})

    def real(self, x: Array) -> Array:
        """[B, T]: which tokens of x [B, T, ...] are not padding."""
        return jnp.ones(x.shape[:2], bool) if self.segment_ids is None else self.segment_ids != 0

    def gather(self, x: Any) -> Any:
        """Along `tensor`, the devices split the tokens between sublayers and the heads or hidden
        channels within one. This joins the tokens of x [B, T, ...], which a cache never splits."""
        return x if x is None or self.cached is not None else join_shards(x, "tensor", axis=1)

    def reduce(self, y: Array) -> Array:
        """The way back: adds up the devices' parts of y [B, T, ...], for this device's tokens."""
        if self.cached is None and split_over("tensor"):
            return jax.lax.psum_scatter(y, "tensor", scatter_dimension=1, tiled=True)
        return sum_over_shards(y, "tensor")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """All that decoding keeps of the tokens so far. Only MLA's latents grow with their number."""

    layers: ByKind
    lengths: Array  # [B]


def empty_cache(config: ModelConfig, batch: int, capacity: int) -> Cache:
    """A cache for `batch` rows of up to `capacity` tokens."""
    heads, size = config.kda_heads, config.kda_head_size
    history = (3, config.conv_size - 1, heads * size)
    arrays: dict[str, dict[str, Any]] = {
        "kda": {
            "state": ((heads, size, size), "float32", ["tensor"]),
            "history": (history, config.dtype, [None, None, "tensor"]),
        },
        "mla": {"latents": ((capacity, config.kv_rank + config.shared_key_size), config.dtype, [])},
    }
    layers = {
        kind: {
            name: jnp.zeros(
                (len(layers), batch, *shape), dtype, out_sharding=spec(None, BATCH, *axes)
            )
            for name, (shape, dtype, axes) in arrays.get(kind, {}).items()
        }
        for kind, layers in config.layers_of.items()
    }
    return Cache(layers, jnp.zeros(batch, jnp.int32, out_sharding=spec(BATCH)))


def empty_statistics(config: ModelConfig) -> ByKind:
    """What QK-Clip and Quantile Balancing read, before any token is counted."""
    shapes: dict[str, dict[str, Any]] = {
        "mla": {"max_logit": ((config.mla_heads,), -jnp.inf, "float32")},
        "moe": {
            "load": ((config.experts,), 0, "int32"),
            "histogram": ((config.experts, HISTOGRAM_BINS), 0, "int32"),
        },
    }
    return {
        kind: {
            name: jnp.full((len(layers), *shape), value, dtype)
            for name, (shape, value, dtype) in shapes.get(kind, {}).items()
        }
        for kind, layers in config.layers_of.items()
    }


def merge_statistics(a: ByKind, b: ByKind) -> ByKind:
    """The statistics of two batches together."""
    return {
        kind: {
            name: jnp.maximum(x, b[kind][name]) if name == "max_logit" else x + b[kind][name]
            for name, x in arrays.items()
        }
        for kind, arrays in a.items()
    }
