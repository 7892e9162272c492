"""What `k3jax agent` leaves behind: trajectories as they come, and a table by harness."""

import contextlib
import itertools
import json
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from k3jax.agents.episodes import Trajectory
from k3jax.errors import UserError

FORMAT_VERSION = 1
SUCCESSES, FAILURES = "successes.jsonl", "failures.jsonl"


def _is_worth_learning(trajectory: Trajectory) -> bool:
    """A judged one must have won most of its games. One that was cut short teaches no ending."""
    if trajectory.error or trajectory.ending != "answer":
        return False
    return trajectory.is_success if trajectory.task.hidden else (trajectory.score or 0) > 0.5


def outcome(trajectory: Trajectory) -> dict[str, Any]:
    names = {"task": trajectory.task.name, "harness": trajectory.harness.name}
    keys = ("score", "ending", "error") + (() if trajectory.task.hidden else ("void_games",))
    return names | {key: getattr(trajectory, key) for key in keys}


def claim_folder(folder: Path) -> None:
    """Of two commands that found the folder unused, only one can create its first file."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / SUCCESSES).touch(exist_ok=False)
    except FileExistsError:
        raise UserError(f"Another command has begun to write {folder}; name another.") from None
    (folder / FAILURES).touch()


def dated_folder(parent: Path) -> Path:
    """Makes one that is named for the time, and for a number if another has that name."""
    parent.mkdir(parents=True, exist_ok=True)
    name = now = time.strftime("%Y-%m-%d-%H%M%S")
    for number in itertools.count(2):
        with contextlib.suppress(FileExistsError):
            (parent / name).mkdir()
            break
        name = f"{now}-{number}"
    return parent / name


def append_trajectories(folder: Path, trajectories: Sequence[Trajectory]) -> None:
    for each in trajectories:
        name = SUCCESSES if _is_worth_learning(each) else FAILURES
        with (folder / name).open("a", encoding="utf-8", errors="replace") as file:
            lines = (
                json.dumps(x | outcome(each), ensure_ascii=False) + "\n" for x in each.records()
            )
            file.writelines(lines)


def summarise(trajectories: Sequence[Trajectory]) -> dict[str, Any]:
    """An episode with an error counts in no mean. A mean of nothing is None."""
    sound = [each for each in trajectories if not each.error]
    values: dict[str, Sequence[float]] = {
        "success": [each.is_success for each in sound if each.task.hidden],
        "win_rate": [each.score or 0 for each in sound if not each.task.hidden],
        "turns": [each.turns for each in sound],
        "tokens": [each.tokens for each in sound],
    }
    judged = [each for each in trajectories if not each.task.hidden]
    return {
        "episodes": len(trajectories),
        **{name: statistics.fmean(x) if x else None for name, x in values.items()},
        "cut_short": sum(each.ending != "answer" for each in sound),
        "void_games": sum(each.void_games for each in judged) if judged else None,
        "errors": len(trajectories) - len(sound),
    }


def table(summaries: Mapping[str, dict[str, Any]]) -> str:
    forms = {"success": "{:.1%}", "win_rate": "{:.1%}", "turns": "{:.1f}", "tokens": "{:,.0f}"}
    names = next(iter(summaries.values()))
    columns = [x for x in names if any(row[x] is not None for row in summaries.values())]
    rows = [["harness", *(name.replace("_", " ") for name in columns)]]
    for harness, row in summaries.items():
        cells = ("-" if row[x] is None else forms.get(x, "{}").format(row[x]) for x in columns)
        rows.append([harness, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
