"""Grain pipelines over rows of tokens. A step's batch depends only on the seed and the step."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import grain
import numpy as np
import tensorstore as ts

from k3jax.data.store import read_spans

BATCH_DTYPES = {"tokens": "int32", "targets": "int32", "segment_ids": "int32", "weights": "float32"}
Batch = dict[str, np.ndarray]  # Those arrays, each [B, T], and perhaps those of images.


class Rows(Protocol):
    length: int
    tokens: int  # In all of them, without padding.

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Batch: ...


def empty_row(length: int) -> Batch:
    return {name: np.zeros(length, dtype) for name, dtype in BATCH_DTYPES.items()}


class Windows:
    """The stream cut into rows of `length` tokens. Every token but the first is a target once.

    Given `spans`, [S, 2] starts and stops, only those are read, end to end. Each then begins as the
    stream does: its first token is no target, and no token attends to the span before.
    """

    def __init__(
        self, stream: ts.TensorStore, length: int, eos_id: int, spans: np.ndarray | None = None
    ):
        self._stream = stream.translate_to[0]
        self.length = length
        self._eos_id = eos_id
        self._spans = np.array([[0, stream.shape[0]]]) if spans is None else spans
        # Where each span begins once they are joined, and where the last one ends.
        self._offsets = np.append(0, np.cumsum(self._spans[:, 1] - self._spans[:, 0]))
        self.tokens = int(self._offsets[-1]) - 1

    def __len__(self) -> int:
        return math.ceil(self.tokens / self.length)

    def __getitem__(self, index: int) -> Batch:
        parts = self._parts(index * self.length, (index + 1) * self.length + 1)
        ids = np.concatenate(parts).astype(np.int32)
        after_gap = np.zeros(len(ids), bool)
        after_gap[np.cumsum([len(part) for part in parts])[:-1]] = True
        # An [EOS] is the last target of one document and the first input of the next, so the
        # model also learns how documents begin.
        begins_segment = (ids == self._eos_id) | after_gap
        row = {
            "tokens": ids[:-1],
            "targets": ids[1:],
            "segment_ids": 1 + np.cumsum(begins_segment[:-1], dtype=np.int32),
            "weights": (~after_gap[1:]).astype(np.float32),
        }
        return {name: np.pad(x, (0, self.length - len(x))) for name, x in row.items()}

    def _parts(self, start: int, stop: int) -> list[np.ndarray]:
        """What each span has of the joined tokens from `start` to `stop`."""
        inside = np.clip(self._offsets, start, stop)
        touched = np.flatnonzero(np.diff(inside))
        shifts = self._spans[touched, :1] - self._offsets[touched, None]
        return read_spans(
            self._stream, np.stack([inside[touched], inside[touched + 1]], 1) + shifts
        )


def _read(row: Callable[[int, int], Batch], steps: range, rows: Sequence[int]) -> Iterator[Batch]:
    """Yields `row(step, place in the batch)` for each of `rows`, stacked, a step at a time."""

    def numbered(index: int) -> Batch:
        step, place = divmod(index, len(rows))
        return row(steps[step], int(rows[place]))

    batches = grain.MapDataset.range(len(steps) * len(rows)).map(numbered).batch(len(rows))
    options = grain.ReadOptions(num_threads=4, prefetch_buffer_size=8)
    with contextlib.closing(iter(batches.to_iter_dataset(options))) as iterator:
        yield from iterator


def training_batches(
    order: grain.MapDataset[Batch],
    batch_size: int,
    first_step: int,
    rows: Sequence[int] | None = None,
) -> Iterator[Batch]:
    """From an endless order of rows. `first_step` batches are skipped at no cost.

    Only `rows` of each batch are read, if they are given.
    """
    steps = range(first_step, 2**31)
    return _read(lambda step, i: order[step * batch_size + i], steps, rows or range(batch_size))


def evaluation_batches(
    source: Rows, batch_size: int, most_rows: int, rows: Sequence[int] | None = None
) -> Iterator[Batch]:
    """The same rows every time: all of them, or `most_rows` spread evenly over the stream."""
    count = min(len(source), most_rows)

    def row(step: int, place: int) -> Batch:
        index = step * batch_size + place
        if index >= count:
            return {name: np.zeros_like(x) for name, x in source[0].items()}
        return source[index * len(source) // count]

    return _read(row, range(math.ceil(count / batch_size)), rows or range(batch_size))
