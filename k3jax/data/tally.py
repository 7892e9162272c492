"""Counts what was left out of the data or changed in it, so that the user can be told."""

import collections
from pathlib import Path

_NAMED_FILES, _NAMED_RECORDS = 20, 3


class Tally:
    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._places: dict[str, list[str]] = collections.defaultdict(list)

    def add(self, sentence: str, place: Path | str) -> None:
        """`sentence` has a `#` where the count belongs. `place` is a file, or a record in one."""
        self._counts[sentence] += 1
        most = _NAMED_FILES if isinstance(place, Path) else _NAMED_RECORDS
        if len(self._places[sentence]) < most:
            self._places[sentence].append(str(place))

    def lines(self) -> list[str]:
        lines = []
        for sentence, count in self._counts.items():
            places = self._places[sentence]
            rest = [f"and {count - len(places):,} more"] if count > len(places) else []
            lines.append(f"{sentence.replace('#', f'{count:,}', 1)}: {'; '.join(places + rest)}")
        return lines
