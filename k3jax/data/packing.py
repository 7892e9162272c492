"""Packs whole conversations into rows, so that a row depends only on the lengths of them all."""

import bisect

import numpy as np
import tensorstore as ts

from k3jax.data.batches import Batch, empty_row
from k3jax.data.images import HEIGHT, POSITION, WIDTH, StoredImages
from k3jax.data.store import TRAINED, read_tokens
from k3jax.model.config import ModelConfig
from k3jax.model.images import expand, grid_of, image_arrays
from k3jax.model.types import IMAGE_ARRAYS


def pack(sizes: np.ndarray, capacity: int) -> list[list[int]]:
    """Puts each item, the largest first, into the fullest row that has room for it."""
    rows: list[list[int]] = []
    rooms: list[int] = []  # The distinct amounts of room that rows have, in order.
    rows_with: dict[int, list[list[int]]] = {}
    order = np.argsort(-sizes, kind="stable")
    for item, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        place = bisect.bisect_left(rooms, size)
        if place == len(rooms):
            rows.append([])
            room, row = capacity, rows[-1]
        else:
            room = rooms[place]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[place], rows_with[room]
        row.append(item)
        if room - size not in rows_with:
            bisect.insort(rooms, room - size)
        rows_with.setdefault(room - size, []).append(row)
    return rows


def row_sizes(starts: np.ndarray, ends: np.ndarray, images: "ImagesInRows | None") -> np.ndarray:
    """How much of a row each conversation takes, or each pair of them."""
    sizes = ends - starts - 1  # The last id is only a target.
    sizes += images.added(starts, ends) if images else 0
    return sizes.reshape(len(sizes), -1).sum(axis=1)


class PackedConversations:
    """Those that span `starts` to `ends` in the stream. One that no row can hold is left out,
    since cutting it would teach a turn with no end or no beginning.

    If `starts` and `ends` are [N, 2], each pair stays together, and its weights add up to 1.
    """

    def __init__(
        self,
        stream: ts.TensorStore,
        starts: np.ndarray,
        ends: np.ndarray,
        length: int,
        images: "ImagesInRows | None" = None,
    ):
        sizes = row_sizes(starts, ends, images)
        fits = sizes <= length
        self.length, self._images = length, images
        self.count, self.too_long = len(sizes), int(np.sum(~fits))
        self.longest, self.tokens = int(sizes.max()), int(sizes[fits].sum())
        self._stream = stream
        self._spans = np.stack([starts[fits], ends[fits]], axis=-1)
        self._are_pairs = starts.ndim == 2
        self._rows = pack(sizes[fits], length)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Batch:
        row, used = empty_row(self.length), 0
        if self._images:
            shapes = image_arrays(self._images.model)
            row |= {name: np.zeros((self.length, n), dtype) for name, (n, dtype) in shapes.items()}
        spans = self._spans[self._rows[index]].reshape(-1, 2)
        for number, (start, end) in enumerate(spans.tolist(), 1):
            marked = read_tokens(self._stream, start, end)
            if self._images:
                marked = self._images.add_to(row, used, marked, start)
            ids, place = marked & ~TRAINED, slice(used, used + len(marked) - 1)
            row["tokens"][place], row["targets"][place] = ids[:-1], ids[1:]
            row["segment_ids"][place], row["weights"][place] = number, marked[1:] >= TRAINED
            used = place.stop
        if self._are_pairs:
            pairs = (row["segment_ids"] + 1) // 2
            row["weights"] /= np.maximum(np.bincount(pairs, row["weights"]), 1)[pairs]
        return row


class ImagesInRows:
    """A store's images, at the sizes that one model gives them."""

    def __init__(self, stored: StoredImages, model: ModelConfig):
        self._stored, self.model, self._positions = stored, model, stored.table[:, POSITION]
        sizes = stored.table[:, [WIDTH, HEIGHT]].tolist()
        grids = (grid_of(width, height, model) for width, height in sizes)
        self._added = np.cumsum([0, *(rows * columns - 1 for rows, columns in grids)])

    def added(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """How many tokens longer their images make these spans of the store."""
        before, through = (self._added[self._positions.searchsorted(x)] for x in (starts, ends))
        return through - before

    def add_to(self, row: Batch, column: int, marked: np.ndarray, start: int) -> np.ndarray:
        """Takes the conversation at `start` in the store. Returns it with room for its images."""
        numbers = range(*self._positions.searchsorted([start, start + len(marked)]))
        files = [read_tokens(self._stored.data, *self._stored.span(n)).tobytes() for n in numbers]
        repeats, images = expand(marked, files, self.model)
        for placed in images:
            for name, x in zip(
                IMAGE_ARRAYS, (placed.image.pixels, placed.image.places), strict=True
            ):
                row[name][column + placed.start : column + placed.end] = x
        return np.repeat(marked, repeats)
