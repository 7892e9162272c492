"""Which of a run's checkpoints are kept: the latest, those marked to stay, and the best."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Marks(NamedTuple):
    """They are stored in the checkpoint, so a run that resumes with other settings keeps it too."""

    is_kept: bool = False
    # Its stage, and its score on held-out data. Scores of two stages cannot be compared.
    rank: tuple[int, float] | None = None

    @classmethod
    def read(cls, metadata: Mapping[str, Any]) -> "Marks":
        rank = metadata.get("rank")
        return cls(bool(metadata.get("is_kept")), tuple(rank) if rank else None)


def best_step(marks: Mapping[int, Marks]) -> int | None:
    """Of equals, the earliest."""
    ranks = {step: each.rank for step, each in sorted(marks.items()) if each.rank}
    return max(ranks, key=ranks.__getitem__, default=None)


class Retention:
    """A preservation policy for Orbax."""

    def __init__(self, latest: int, marks: dict[int, Marks]):
        self._latest, self.marks = latest, marks

    def should_preserve(self, checkpoints: Sequence[Any], *, context: object) -> list[bool]:
        steps = [each.step for each in checkpoints]
        marks = {step: self.marks.get(step, Marks()) for step in steps}
        wanted = {*steps[-self._latest :], best_step(marks)}
        return [step in wanted or marks[step].is_kept for step in steps]
