"""Prints results."""

from collections.abc import Iterable, Sequence
from typing import Any


def markdown_table(rows: Sequence[dict[str, Any]]) -> str:
    """A column for each key of any row."""
    columns = list(dict.fromkeys(key for row in rows for key in row))

    def line(cells: Iterable[Any]) -> str:
        return "| " + " | ".join(f"{x:,}" if type(x) is int else str(x) for x in cells) + " |"

    body = (line(row.get(key, "") for key in columns) for row in rows)
    return "\n".join([line(columns), "|---" * len(columns) + "|", *body])
