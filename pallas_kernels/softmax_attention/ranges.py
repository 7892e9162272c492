"""The keys that each query sees, which is all that a kernel knows of causality and documents."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.scopes import repeated

MASKED = -1e30  # Finite, so that a block with no visible key gives no NaN.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ranges:
    """Query t sees keys first[t] to last[t], both included, or none if first[t] is the greater."""

    first: Array  # [B, T]
    last: Array  # [B, T]
    is_causal: bool = dataclasses.field(metadata={"static": True})  # Only a plan needs to know.
    mask: Array | None = None  # [B, T, S]. With one, it sees only the keys of its range in here.

    def padded(self, block: int, key_block: int | None = None) -> "Ranges":
        missing = [(0, 0), (0, -self.first.shape[1] % block)]
        first, last = (jnp.pad(x, missing, mode="edge") for x in (self.first, self.last))
        mask = self.mask
        if mask is not None:
            mask = jnp.pad(mask, [*missing, (0, -mask.shape[2] % (key_block or block))])
        return Ranges(first, last, self.is_causal, mask)

    def key_blocks(self, query_block: int, key_block: int) -> tuple[Array, Array]:
        """The first and the last block of keys that each block of queries sees: [B, T / block].

        There is at least one, so that a softmax's total is above zero even if it sees no key.
        """
        first, last = (x.reshape(len(x), -1, query_block) for x in (self.first, self.last))
        return jnp.minimum(first, last).min(-1) // key_block, last.max(-1) // key_block

    def query_blocks(self, query_block: int, key_block: int, count: int) -> tuple[Array, Array]:
        """The same the other way round, for `count` blocks of keys. Some may be seen by none."""
        first, last = (x[:, None] for x in self.key_blocks(query_block, key_block))
        block = jnp.arange(count)[:, None]
        return jnp.sum(last < block, -1, jnp.int32), jnp.sum(first <= block, -1, jnp.int32) - 1

    def usual_share(self, block: int, times: int = 1) -> Any:
        """Labels the share of all pairs of blocks that is visited, if a row is one document."""
        count = self.first.shape[1] // block
        return repeated("visible", times * (count + 1 if self.is_causal else 2 * count), 2 * count)


def within_documents(segment_ids: Array) -> Ranges:
    """Each token sees its own document, up to itself."""
    position = jnp.broadcast_to(
        jnp.arange(segment_ids.shape[1], dtype=jnp.int32), segment_ids.shape
    )
    starts = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    return Ranges(jax.lax.cummax(jnp.where(starts, position, 0), axis=1), position, True)


def between_blocks(query_ids: Array, key_ids: Array) -> Ranges:
    """For keys that all come before the queries. The ids [B, T] never fall along the row."""
    is_earlier = key_ids < query_ids[:, :1]
    # Only the queries' first document can have begun among the keys.
    first = jnp.where(query_ids == query_ids[:, :1], is_earlier.sum(1)[:, None], key_ids.shape[1])
    return Ranges(
        first.astype(jnp.int32), jnp.full_like(first, key_ids.shape[1] - 1, jnp.int32), False
    )
