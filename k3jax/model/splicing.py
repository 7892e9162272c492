"""Puts images' tokens in the place of their placeholders' embeddings."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3jax.errors import require
from k3jax.model import vision
from k3jax.model.images import Image, Placed, expand_rows
from k3jax.model.types import Batch
from k3jax.parallel.sharding import shard, spec_of

if TYPE_CHECKING:
    from k3jax.model.model import Model


class ImageTokens(NamedTuple):
    """For rows of ids [B, T]."""

    vectors: Array  # [B, T, D]
    is_image: Array  # [B, T]

    @classmethod
    def none(cls, shape: tuple[int, ...], width: int, dtype: str) -> "ImageTokens":
        """On the host, to be filled in."""
        return cls._make([np.zeros((*shape, width), jnp.dtype(dtype)), np.zeros(shape, bool)])

    def fill(
        self,
        place: tuple[int, int],
        images: Iterable[Placed],
        positions: tuple[int, int],
        tokens_of: Callable[[Image], np.ndarray],
    ) -> None:
        """Copies in what lies between two `positions` of a prompt, at this row and column."""
        (row, column), (vectors, is_image) = place, map(np.asarray, self)
        for placed in images:
            if overlap := placed.within(*positions):
                vectors[row, column:][overlap[0]] = tokens_of(placed.image)[overlap[1]]
                is_image[row, column:][overlap[0]] = True

    def over(self, embeddings: Array) -> Array:
        axes = spec_of(embeddings)[:2]
        vectors, is_image = (shard(x, *axes) for x in self)
        return jnp.where(is_image[..., None], vectors.astype(embeddings.dtype), embeddings)


def tokens_of(model: "Model", image: Image) -> Array:
    """[N, D], with padding after the image's own."""
    patches = vision.padded_patches(image, vision.padded_lengths(model.config))
    return vision.encode_image(model.vision, model.config, patches)


def spliced(model: "Model", batch: Batch, images: Any) -> Batch:
    """Rows that grow by less than the longest are padded at their end."""
    require(
        batch.tokens is not None
        and not any(isinstance(x, jax.core.Tracer) for x in (batch.tokens, batch.segment_ids)),
        "images need tokens, and not traced ones, since they decide the rows' length; under "
        "jax.jit, close over the tokens and the images.",
    )
    tokens = np.asarray(batch.tokens)
    ids = np.ones_like(tokens) if batch.segment_ids is None else np.asarray(batch.segment_ids)
    expansions = expand_rows(list(np.where(ids != 0, tokens, -1)), images, model.config)
    if not any(each.images for each in expansions):
        return batch
    length = max(each.repeats.sum() for each in expansions)

    def expanded(rows: np.ndarray) -> np.ndarray:
        longer = (np.repeat(x, each.repeats) for x, each in zip(rows, expansions, strict=True))
        return np.stack([np.pad(x, (0, length - len(x))) for x in longer])

    x = shard(model.embed(expanded(tokens)))
    for row, each in enumerate(expansions):
        for placed in each.images:
            own = tokens_of(model, placed.image)[None, : len(placed.image)]
            x = jax.lax.dynamic_update_slice(x, own, (row, placed.start, 0))
    return Batch(embeddings=x, segment_ids=jnp.asarray(expanded(ids), jnp.int32))
