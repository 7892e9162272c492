"""Checks the rows that a user gives the model, and arranges them as its layers need them."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from k3jax.errors import UserError, require
from k3jax.model.config import ModelConfig
from k3jax.model.sublayer import padded_length
from k3jax.model.types import Batch
from k3jax.parallel.sharding import BATCH, SEQUENCE, per_shard, shard, shards
from pallas_kernels.delta_attention.inputs import number_documents

type Ids = ArrayLike | Sequence[Sequence[int]]


def as_ids(x: Ids, name: str) -> Array:
    try:
        ids = x if isinstance(x, Array) else np.asarray(x)
    except ValueError:
        raise UserError(f"The rows of {name} must be equally long; pad the short ones.") from None
    require(
        ids.ndim == 2
        and ids.size
        and (jnp.issubdtype(ids.dtype, jnp.integer) or ids.dtype == bool),
        f"{name} must be non-empty [batch, length] integers, not {ids.dtype}{list(ids.shape)}.",
    )
    return cast(Array, ids)  # JAX takes a NumPy array for one of its own.


def check_ids[T: (Array, np.ndarray)](ids: T, config: ModelConfig) -> T:
    """JAX would clamp an id that is out of range, and give plausible logits for the wrong token."""
    assert config.vocab_size
    if not isinstance(ids, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            low, high = int(ids.min()), int(ids.max())
        require(
            low >= 0 and high < config.vocab_size,
            f"Token id {low if low < 0 else high} is outside the model's vocabulary of "
            f"{config.vocab_size}; use the tokenizer that belongs to this model.",
        )
    return ids


def checked(
    config: ModelConfig,
    tokens: Ids | None,
    segment_ids: Ids | None,
    embeddings: Array | None = None,
    is_packed: bool = False,
) -> Batch:
    require((tokens is None) != (embeddings is None), "Give either tokens or embeddings.")
    ids = None if tokens is None else check_ids(as_ids(tokens, "tokens"), config)
    shape = () if ids is None else ids.shape
    if embeddings is not None:
        shape = np.shape(embeddings)
        require(
            len(shape) == 3 and all(shape) and shape[2] == config.width,
            f"embeddings must be non-empty [batch, length, {config.width}], not {list(shape)}.",
        )
    segments = None if segment_ids is None else as_ids(segment_ids, "segment_ids")
    if segments is not None and segments.shape != shape[:2]:
        raise UserError(f"segment_ids must be {shape[:2]} like tokens, not {segments.shape}.")
    return Batch(tokens=ids, embeddings=embeddings, segment_ids=segments, is_packed=is_packed)


class Arrangement(NamedTuple):
    """The way back from `packed`, for results [B, T, ...]."""

    shape: tuple[int, ...]  # [B, T], as given.
    places: Array | None = None  # Where each token went in its row, if any moved.

    def in_given_order(self, x: Array) -> Array:
        if self.places is None:
            return x
        return shard(_reordered(shard(x, BATCH), self.places), BATCH, SEQUENCE)

    def unpadded(self, x: Array) -> Array:
        return x if x.shape[:2] == self.shape else shard(x)[: self.shape[0], : self.shape[1]]


def packed(batch: Batch, config: ModelConfig) -> tuple[Batch, Arrangement]:
    """Makes true what `Batch.is_packed` promises, and splits the rows over the mesh."""
    inputs = batch.embeddings if batch.tokens is None else batch.tokens.astype(jnp.int32)
    assert inputs is not None
    (count, length), ids, places = inputs.shape[:2], batch.segment_ids, None
    if not batch.is_packed:
        missing = (-count % shards(BATCH), padded_length(config, length) - length)

        def padded(x: Array) -> Array:
            widths = [(0, n) for n in missing] + [(0, 0)] * (x.ndim - 2)
            return shard(jnp.pad(shard(x), widths) if any(missing) else x, BATCH)

        inputs = padded(inputs)
        if ids is not None:
            ids = padded(ids.astype(jnp.int32))
            if batch.tokens is not None:  # Under jit, padding may hold any id.
                inputs = jnp.where(ids != 0, inputs, 0)
            (ids, order, places), _ = per_shard(_padding_last, None, ids, like=(ids,) * 3)
            inputs = _reordered(inputs, order)
        elif any(missing):
            ids = padded(jnp.ones((count, length), jnp.int32))
    inputs, ids = jax.tree.map(lambda x: shard(x, BATCH, SEQUENCE), (inputs, ids))
    tokens, embeddings = (None, inputs) if batch.tokens is None else (inputs, None)
    batch = Batch(tokens=tokens, embeddings=embeddings, segment_ids=ids, is_packed=True)
    return batch, Arrangement((count, length), places)


def _padding_last(_: None, segment_ids: Array) -> tuple[tuple[Array, ...], None]:
    """The rows' new ids, the order of their tokens, and its inverse."""
    order = jnp.argsort(segment_ids == 0, axis=1, stable=True)
    renumbered = jnp.where(segment_ids != 0, number_documents(segment_ids) + 1, 0)
    return (jnp.take_along_axis(renumbered, order, 1), order, jnp.argsort(order, axis=1)), None


def _reordered(x: Array, order: Array) -> Array:
    def local(_: None, x: Array, order: Array) -> tuple[Array, None]:
        return jnp.take_along_axis(x, jnp.expand_dims(order, range(2, x.ndim)), axis=1), None

    return per_shard(local, None, x, order)[0]
