"""The values that travel through the layers beside the activations."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.model.cache import Places
from k3jax.model.config import ModelConfig
from k3jax.parallel.sharding import join_shards, sum_over_shards, sum_to_own_part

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
    places: Places | None = None  # Where each row's past is, when there is a cache.
    layer: Any = None  # With a cache: the sublayer's number among those of its kind.
    statistics: bool = dataclasses.field(default=False, metadata={"static": True})

    def real(self, x: Array) -> Array:
        """[B, T]: which tokens of x [B, T, ...] are not padding."""
        return jnp.ones(x.shape[:2], bool) if self.segment_ids is None else self.segment_ids != 0

    def gather(self, x: Any) -> Any:
        """Along `tensor`, the devices split the tokens between sublayers and the heads or hidden
        channels within one. This joins the tokens of x [B, T, ...], which a cache never splits."""
        return x if x is None or self.places else join_shards(x, "tensor", axis=1)

    def reduce(self, y: Array) -> Array:
        """The way back: adds up the devices' parts of y [B, T, ...], for this device's tokens."""
        return sum_over_shards(y, "tensor") if self.places else sum_to_own_part(y, "tensor", axis=1)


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
