"""Moonshot's image preprocessing, and the room that images take in a row of ids."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from k3jax.errors import require
from k3jax.image_files import ImageSource, decode_image
from k3jax.model.config import ModelConfig
from k3jax.model.types import IMAGE_ARRAYS
from pallas_kernels.arrays import ceil_div

NO_TOWER = "This model has no vision tower, so it reads only text; leave the images out."


@dataclasses.dataclass(frozen=True, eq=False)
class Image:
    """An image as the tower takes it. Each of its tokens stands for a square of patches."""

    size: tuple[int, int]  # Its width and height before it was resized, which a prompt states.
    grid: tuple[int, int]  # Its rows and columns of tokens.
    pixels: np.ndarray = dataclasses.field(repr=False)  # [tokens, patches * 3 * P * P], as bytes.
    digest: bytes = dataclasses.field(repr=False)  # Of all that the tower sees.

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def places(self) -> np.ndarray:
        """[tokens, 4]: each token's row and column, and then the grid."""
        cells = np.indices(self.grid).reshape(2, -1).T
        return np.concatenate([cells, np.broadcast_to(self.grid, cells.shape)], 1, dtype=np.int32)


type ImageLike = Image | ImageSource


def image_arrays(config: ModelConfig) -> dict[str, tuple[int, str]]:
    """For each array of `Patches`, a token's number of values, and their dtype."""
    sizes = [(3 * (config.merge_size * config.patch_size) ** 2, "uint8"), (4, "int32")]
    return dict(zip(IMAGE_ARRAYS, sizes, strict=True))


def resized(width: int, height: int, config: ModelConfig) -> tuple[int, int]:
    """An image is shrunk to about `image_patch_limit` patches, and never enlarged."""
    patch, longest = config.patch_size, config.image_side_limit * config.patch_size
    patches = max(1, width // patch) * max(1, height // patch)
    scale = min(1, math.sqrt(config.image_patch_limit / patches), longest / width, longest / height)
    new_width, new_height = (min(max(1, int(x * scale)), longest) for x in (width, height))
    return new_width, new_height


def grid_of(width: int, height: int, config: ModelConfig) -> tuple[int, int]:
    side = config.patch_size * config.merge_size
    columns, rows = (ceil_div(x, side) for x in resized(width, height, config))
    return rows, columns


def most_tokens(config: ModelConfig) -> int:
    """No image has more. Padding to whole tokens takes an image a little past the limit."""
    side, merge = config.image_side_limit, config.merge_size
    heights = np.arange(1, side + 1)
    # Its sides are counted in whole patches, so each may be nearly one longer than was counted.
    widths = np.minimum(config.image_patch_limit / np.maximum(heights - 1, 1), side) + 2
    widths = np.minimum(widths * (heights + 1) / heights, side)
    return int(np.max(np.ceil(heights / merge) * np.ceil(widths / merge)))


def preprocess(source: ImageLike, config: ModelConfig) -> Image:
    require(config.vision_layers, NO_TOWER)
    if isinstance(source, Image):
        return source
    image = decode_image(source)
    size, (rows, columns) = image.size, grid_of(*image.size, config)
    if config.blend_before_resize:
        image = _without_transparency(image, config)
    bicubic = 3  # Pillow's. It resizes a palette image by its nearest pixel whatever is asked.
    rgb = _without_transparency(image.resize(resized(*size, config), bicubic), config)
    patch, merge = config.patch_size, config.merge_size
    padded = np.zeros((rows * merge * patch, columns * merge * patch, 3), np.uint8)
    padded[: rgb.height, : rgb.width] = rgb
    squares = padded.reshape(rows, merge, patch, columns, merge, patch, 3)
    pixels = squares.transpose(0, 3, 1, 4, 6, 2, 5).reshape(rows * columns, -1)
    digest = hashlib.sha256(b"%dx%d " % (rows, columns) + pixels.tobytes()).digest()
    return Image(size, (rows, columns), pixels, digest)


def _without_transparency(image: Any, config: ModelConfig) -> Any:
    """Blends it over a chessboard, in float32 and rounding down as Moonshot's code does."""
    if not (config.image_background and image.has_transparency_data):
        return image.convert("RGB")
    import PIL.Image

    square, *shades = config.image_background
    rows, columns = (np.arange(side) // square % 2 == 1 for side in image.size[::-1])
    board = np.where(rows[:, None] == columns, *np.array(shades, np.uint8))[..., None]
    rgba = np.asarray(image.convert("RGBA"))
    alpha = rgba[..., 3:].astype(np.float32) / 255
    return PIL.Image.fromarray((alpha * rgba[..., :3] + (1 - alpha) * board).astype(np.uint8))


class Placed(NamedTuple):
    """An image in a row of ids."""

    start: int
    image: Image

    @property
    def end(self) -> int:
        return self.start + len(self.image)

    def within(self, start: int, end: int) -> tuple[slice, slice] | None:
        """Where it meets those positions: counted from `start`, and from its own first token."""
        first, last = max(start, self.start), min(end, self.end)
        if first >= last:
            return None
        return slice(first - start, last - start), slice(first - self.start, last - self.start)


class Expansion(NamedTuple):
    """A row whose placeholders each stand for all of an image's tokens."""

    repeats: np.ndarray  # How many positions each id takes. `np.repeat` by this expands a row.
    images: list[Placed]


def expand(ids: np.ndarray, sources: Sequence[ImageLike] | None, config: ModelConfig) -> Expansion:
    """In a row with no images, a placeholder is an id like any other."""
    require(
        isinstance(sources, list | tuple | None),
        f"A row's images must be a list, like ['photo.jpg'], not {sources!r:.60}.",
    )
    repeats = np.ones(len(ids), np.int64)
    if not sources:
        return Expansion(repeats, [])
    require(config.vision_layers, NO_TOWER)
    places = np.flatnonzero(ids == config.image_id)
    require(
        len(places) == len(sources),
        f"A row has {len(places)} image placeholder(s), of id {config.image_id}, but "
        f"{len(sources)} image(s); give one image for each.",
    )
    images = [preprocess(source, config) for source in sources]
    repeats[places] = list(map(len, images))
    starts = (np.cumsum(repeats) - repeats)[places].tolist()
    return Expansion(repeats, list(map(Placed, starts, images)))


def expand_rows(rows: Sequence[np.ndarray], images: Any, config: ModelConfig) -> list[Expansion]:
    images = [None] * len(rows) if images is None else images
    require(
        isinstance(images, list | tuple) and len(images) == len(rows),
        f"images must have a list for each of the {len(rows)} row(s), like [['photo.jpg']].",
    )
    return [expand(*each, config) for each in zip(rows, images, strict=True)]
