"""Counts what was left out of the data or changed in it, so that the user can be told."""

import collections
from pathlib import Path
from typing import Any

_NAMED_FILES, _NAMED_RECORDS = 20, 3


class Tally:
    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._places: dict[str, list[str]] = collections.defaultdict(list)
        self._most: dict[str, int] = {}  # Of the places that are named.

    def add(self, sentence: str, place: Path | str) -> None:
        """`sentence` has a `#` where the count belongs. `place` is a file, or a record in one."""
        most = _NAMED_FILES if isinstance(place, Path) else _NAMED_RECORDS
        self._add(sentence, 1, [str(place)], most)

    def _add(self, sentence: str, count: int, places: list[str], most: int) -> None:
        self._counts[sentence] += count
        self._places[sentence] += places[: max(most - len(self._places[sentence]), 0)]
        self._most[sentence] = most

    def update(self, other: "Tally") -> None:
        for row in other.to_json():
            self._add(*row)

    def to_json(self) -> list[tuple[str, int, list[str], int]]:
        return [(x, count, self._places[x], self._most[x]) for x, count in self._counts.items()]

    @classmethod
    def from_json(cls, rows: list[Any]) -> "Tally":
        tally = cls()
        for row in rows:
            tally._add(*row)
        return tally

    def lines(self) -> list[str]:
        lines = []
        for sentence, count in self._counts.items():
            places = self._places[sentence]
            rest = [f"and {count - len(places):,} more"] if count > len(places) else []
            lines.append(f"{sentence.replace('#', f'{count:,}', 1)}: {'; '.join(places + rest)}")
        return lines
