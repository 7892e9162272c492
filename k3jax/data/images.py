"""The images of a token store, which are kept as the files that they came as."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorstore as ts

from k3jax.image_files import decode_image, image_bytes

_BLOCK_BYTES = 2**23
# The columns of a store's table of images: where its placeholder is among the store's tokens, where
# its file ends among the images' bytes, and its upright size.
POSITION, END, WIDTH, HEIGHT = range(4)


class ImageFile(NamedTuple):
    data: bytes
    size: tuple[int, int]


def read_image_file(source: str, folder: Path) -> ImageFile:
    """It is decoded once here, so that a damaged one stops no run halfway."""
    data = image_bytes(source, folder)
    return ImageFile(data, decode_image(data, source).size)


class ImageSpool:
    """Holds the images on disk while the tokens that they belong to are written."""

    def __init__(self) -> None:
        self.table: list[tuple[int, ...]] = []
        self._file = tempfile.SpooledTemporaryFile(_BLOCK_BYTES)  # noqa: SIM115  `blocks` closes it.

    def add(self, position: int, image: ImageFile) -> None:
        self._file.write(image.data)
        self.table.append((position, self._file.tell(), *image.size))

    def blocks(self) -> Iterator[np.ndarray]:
        with self._file as file:
            file.seek(0)
            while block := file.read(_BLOCK_BYTES):
                yield np.frombuffer(block, np.uint8)


class StoredImages(NamedTuple):
    table: np.ndarray  # [N, 4]
    data: ts.TensorStore

    def span(self, number: int) -> tuple[int, int]:
        """Of an image's bytes in `data`."""
        return int(self.table[number - 1, END]) if number else 0, int(self.table[number, END])
