"""Results as Markdown, fit to paste into a bug report."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

type Row = dict[str, Any]

TIMING = "time "  # Begins the name of each case that measures a speed.
TIMED_OUT = "it hung, or was too slow to compile"
NO_ACCELERATOR = "NO TPU OR GPU, so only the CPU"


class Results(NamedTuple):
    machine: dict[str, str]
    rows: list[Row]  # Each has a "Case" and a "Result", which is "ok" if all is well.
    mends: dict[str, str | None]  # What a user can do about each case, if it fails.

    @property
    def is_all_right(self) -> bool:
        return all(row["Result"] == "ok" for row in self.rows)


def markdown_table(rows: Sequence[Row]) -> str:
    """A column for each key of any row."""
    columns = list(dict.fromkeys(key for row in rows for key in row))

    def cell(value: Any) -> str:
        return f"{value:,}" if type(value) is int else str(value).replace("|", r"\|")

    def line(values: Iterable[Any]) -> str:
        return "| " + " | ".join(map(cell, values)) + " |"

    body = (line(row.get(key, "") for key in columns) for row in rows)
    return "\n".join([line(columns), "|---" * len(columns) + "|", *body])


def verdict(results: Results) -> list[str]:
    """Sentences that say whether all is right, and what to do about whatever is not."""
    lines = [f"All {len(results.rows)} case(s) are right."] if results.is_all_right else []
    if results.machine["Device"] == NO_ACCELERATOR:
        lines.append("JAX found no TPU or GPU. If there is one, it was NOT checked: see check.log.")
    skipped = [row for row in results.rows if row["Result"].startswith("skipped")]
    failed: dict[tuple[str, str], list[str]] = {}
    for row in results.rows:
        if row["Result"] != "ok" and row not in skipped:
            kind, mend = "FAILED", results.mends[row["Case"]] or "Please report it."
            if row["Result"].endswith(TIMED_OUT):
                kind, mend = "TIMED OUT", f"Try it alone, with --only. If it does hang: {mend}"
            failed.setdefault((kind, mend), []).append(row["Case"])
    lines += [f"{kind}: {'; '.join(names)}. {mend}" for (kind, mend), names in failed.items()]
    if skipped:
        lines.append(
            f"NOT RUN: {len(skipped)} of {len(results.rows)} cases. Give more --minutes, or pick "
            "some with --only."
        )
    return lines


def as_markdown(results: Results) -> str:
    machine = "\n".join(f"- {name}: {value}" for name, value in results.machine.items())
    timings = [row for row in results.rows if row["Case"].startswith(TIMING)]
    checks = [row for row in results.rows if row not in timings]
    tables = [markdown_table(rows) for rows in (checks, timings) if rows]
    return "\n\n".join([machine, *tables, *verdict(results)]) + "\n"
