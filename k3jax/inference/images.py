"""Runs the vision tower for an engine, when a step first needs an image's tokens."""

import collections
import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np

from k3jax.inference.forward import Work
from k3jax.inference.shapes import Shape
from k3jax.model import vision
from k3jax.model.config import ModelConfig
from k3jax.model.images import Image, image_arrays
from k3jax.model.model import Model
from k3jax.model.splicing import ImageTokens
from k3jax.model.trees import abstract_array
from k3jax.model.types import Patches
from k3jax.parallel.sharding import BATCH, SEQUENCE, mesh_of, shards

KEPT_BYTES = 2**30  # Of the host's memory, for the tokens of the images that were used last.


def token_layouts(config: ModelConfig, shape: Shape) -> ImageTokens | None:
    """What a step of this shape takes for its images, if it can have any."""
    if not (config.vision_layers and shape.prompts):
        return None
    rows = (shards(BATCH), shape.tokens)
    arrays = [((*rows, config.width), jnp.dtype(config.dtype)), (rows, np.dtype(bool))]
    return ImageTokens._make(abstract_array(*each, BATCH) for each in arrays)


def trace_tower(model: Model, length: int) -> jax.stages.Traced:
    config = model.config
    sizes = image_arrays(config).values()
    patches = Patches._make(abstract_array((1, length, n), dtype) for n, dtype in sizes)
    return vision.encode_image.trace(model.vision, config, patches)


def tower_bytes(config: ModelConfig, context: int) -> int:
    """A generous estimate of what a device needs while the tower runs on the largest image.

    The cache leaves that much free, and a script need not compile the tower to learn it.
    """
    if not config.vision_layers:
        return 0
    tokens = vision.padded_lengths(config, context)[-1]
    inner = config.vision_heads * config.vision_head_size
    own = 4 * inner + config.vision_hidden + 2 * config.vision_width + 6 * config.patch_size**2
    per_patch = own / shards(BATCH + SEQUENCE) + 2 * inner  # Each device has all keys and values.
    return int(4 * tokens * (config.merge_size**2 * per_patch + config.width))


class ImageEncoder:
    """The tower's programs are compiled when they are first needed, or by `compile_all`.

    Attributes:
        encoded: How many images the tower has run on.
    """

    def __init__(self, model: Model, context: int):
        self.encoded, self._context = 0, context
        self._programs: dict[int, jax.stages.Compiled] = {}
        self.set_weights(model)

    def set_weights(self, model: Model) -> None:
        self._model = model
        # By salt too, or a client could tell from the time that it waits what another has sent.
        self._kept = collections.OrderedDict[tuple[str, bytes], np.ndarray]()

    def compile_all(self) -> None:
        if self._model.config.vision_layers:
            with mesh_of(self._model):
                lowered = {n: trace_tower(self._model, n).lower() for n in self._lengths()}
            with concurrent.futures.ThreadPoolExecutor(4) as threads:
                compiled = threads.map(jax.stages.Lowered.compile, lowered.values())
                self._programs = dict(zip(lowered, compiled, strict=True))

    def of_step(self, shape: Shape, by_replica: list[Work]) -> ImageTokens | None:
        """On the host, or None if the step reads no image."""
        config, tokens = self._model.config, None
        for replica, work in enumerate(by_replica):
            for number, row in enumerate(work.prompts):
                if images := [x for x in row.sequence.images if x.within(row.start, row.end)]:
                    rows = (len(by_replica), shape.tokens)
                    tokens = tokens or ImageTokens.none(rows, config.width, config.dtype)
                    place = (replica, shape.rows * shape.width + number * shape.chunk)
                    tokens_of = functools.partial(self._tokens_of, row.sequence.salt)
                    tokens.fill(place, images, (row.start, row.end), tokens_of)
        return tokens

    def _lengths(self) -> list[int]:
        return vision.padded_lengths(self._model.config, self._context)

    def _tokens_of(self, salt: str, image: Image) -> np.ndarray:
        key = (salt, image.digest)
        if key not in self._kept:
            with mesh_of(self._model):
                patches = vision.padded_patches(image, self._lengths())
                if (length := patches.pixels.shape[1]) not in self._programs:
                    self._programs[length] = trace_tower(self._model, length).lower().compile()
            padded = self._programs[length](self._model.vision, patches)
            self._kept[key] = np.asarray(padded)[: len(image)].copy()
            self.encoded += 1
        self._kept.move_to_end(key)
        while len(self._kept) > 1 and sum(x.nbytes for x in self._kept.values()) > KEPT_BYTES:
            self._kept.popitem(last=False)
        return self._kept[key]
