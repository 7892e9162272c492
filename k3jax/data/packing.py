"""Packs whole conversations into rows, so that a row depends only on the lengths of them all."""

import bisect

import numpy as np
import tensorstore as ts

from k3jax.data.batches import Batch, empty_row
from k3jax.data.store import TRAINED, read_tokens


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


class PackedConversations:
    """Those that span `starts` to `ends` in the stream. One that no row can hold is left out,
    since cutting it would teach a turn with no end or no beginning."""

    def __init__(self, stream: ts.TensorStore, starts: np.ndarray, ends: np.ndarray, length: int):
        sizes = ends - starts - 1  # The last id is only a target.
        fits = sizes <= length
        self.length = length
        self.count, self.too_long = len(sizes), int(np.sum(~fits))
        self.longest, self.tokens = int(sizes.max()), int(sizes[fits].sum())
        self._stream = stream
        self._spans = np.stack([starts[fits], ends[fits]], axis=1)
        self._rows = pack(sizes[fits], length)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Batch:
        row, used = empty_row(self.length), 0
        for number, (start, end) in enumerate(self._spans[self._rows[index]].tolist(), 1):
            marked = read_tokens(self._stream, start, end)
            ids, place = marked & ~TRAINED, slice(used, used + end - start - 1)
            row["tokens"][place], row["targets"][place] = ids[:-1], ids[1:]
            row["segment_ids"][place], row["weights"][place] = number, marked[1:] >= TRAINED
            used = place.stop
        return row
