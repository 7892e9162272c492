"""What the layers are told about a batch, beside its activations."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.model.cache import CacheIndex
from k3jax.parallel.sharding import all_gather, reduce_scatter, sum_over_shards


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BatchInfo:
    # [B, T], or None for one document a row. An id marks one unbroken run, and padding (0) comes
    # only at the end of a row.
    segment_ids: Array | None = None
    places: CacheIndex | None = None  # Where each row's past is, when there is a cache.
    layer: Any = None  # With a cache: the sublayer's number among those of its kind.
    statistics: bool = dataclasses.field(default=False, metadata={"static": True})

    def real(self, x: Array) -> Array:
        """[B, T]: which tokens of x [B, T, ...] are not padding."""
        return jnp.ones(x.shape[:2], bool) if self.segment_ids is None else self.segment_ids != 0

    def join_tokens(self, x: Any) -> Any:
        """Along `tensor`, the devices split the tokens between sublayers and the heads or hidden
        channels within one. This joins the tokens of x [B, T, ...], which a cache never splits."""
        return x if x is None or self.places else all_gather(x, "tensor", axis=1)

    def sum_parts(self, y: Array) -> Array:
        """The way back: adds up the devices' parts of y [B, T, ...], for this device's tokens."""
        return sum_over_shards(y, "tensor") if self.places else reduce_scatter(y, "tensor", axis=1)
