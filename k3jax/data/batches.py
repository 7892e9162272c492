"""Grain pipelines over a stream of tokens. A step's batch depends only on the seed and the step."""

import contextlib
from collections.abc import Iterator

import grain
import numpy as np
import tensorstore as ts

from k3jax.data.store import storage_errors

# `tokens`, `targets` and `segment_ids` (int32) and `weights` (float32), each [B, T].
Batch = dict[str, np.ndarray]


class Windows:
    """The stream cut into rows of `length` tokens. Every token but the first is a target once."""

    def __init__(self, stream: ts.TensorStore, length: int, eos_id: int):
        self._stream = stream.translate_to[0]
        self._length = length
        self._eos_id = eos_id

    def __len__(self) -> int:
        return -(-(self._stream.shape[0] - 1) // self._length)

    def __getitem__(self, index: int) -> Batch:
        start = index * self._length
        stop = min(start + self._length + 1, self._stream.shape[0])
        with storage_errors(self._stream.kvstore.url if self._stream.kvstore else "in memory"):
            ids = self._stream[start:stop].read().result().astype(np.int32)
        row = {
            "tokens": ids[:-1],
            "targets": ids[1:],
            # An [EOS] is the last target of one document and the first input of the next, so the
            # model also learns how documents begin.
            "segment_ids": 1 + np.cumsum(ids[:-1] == self._eos_id, dtype=np.int32),
            "weights": np.ones(len(ids) - 1, np.float32),
        }
        return {name: np.pad(x, (0, self._length - len(x))) for name, x in row.items()}


def _read(batches: grain.MapDataset) -> Iterator[Batch]:
    options = grain.ReadOptions(num_threads=4, prefetch_buffer_size=8)
    with contextlib.closing(iter(batches.to_iter_dataset(options))) as iterator:
        yield from iterator


def training_batches(
    windows: Windows, batch_size: int, seed: int, first_step: int
) -> Iterator[Batch]:
    """Endless, and reshuffled on every pass. `first_step` batches are skipped at no cost."""
    rows = grain.MapDataset.source(windows).shuffle(seed).repeat()
    return _read(rows[first_step * batch_size :].batch(batch_size))


def evaluation_batches(windows: Windows, batch_size: int, most_rows: int) -> Iterator[Batch]:
    """The same rows every time: all of them, or `most_rows` spread evenly over the stream."""
    count = min(len(windows), most_rows)
    rows = grain.MapDataset.range(count).map(lambda i: windows[i * len(windows) // count])
    for batch in _read(rows.batch(batch_size)):
        yield {name: np.pad(x, [(0, batch_size - len(x)), (0, 0)]) for name, x in batch.items()}
