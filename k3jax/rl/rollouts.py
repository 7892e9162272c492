"""Partial rollouts: a step takes the groups that are done, and the stragglers wait for the next."""

import math
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from typing import NamedTuple

from k3jax.agents.episodes import Trajectory
from k3jax.agents.groups import Group


class Position(NamedTuple):
    """Groups are numbered. Every one below `begun` has been trained on, but for `unfinished`."""

    begun: int = 0
    unfinished: tuple[int, ...] = ()


class Rollouts:
    """Keeps `count` groups going. After a restart, the unfinished ones begin again.

    A straggler is paused by being left unanswered: it waits for the model, as does its sandbox.
    """

    def __init__(
        self, start: Callable[[int], Group], count: int, fraction: float, position: Position
    ):
        self._start, self._count = start, count
        self._enough = max(math.ceil(round(count * fraction, 6)), 1)
        self._begun = position.begun
        self._open: dict[int, Group | None] = dict.fromkeys(position.unfinished)

    @property
    def position(self) -> Position:
        return Position(self._begun, tuple(self._open))

    def collect(self) -> dict[int, list[Trajectory]]:
        """Waits until enough groups are done, and returns those by their numbers."""
        while len(self._open) < self._count:
            self._open[self._begun] = None
            self._begun += 1
        groups = {number: group or self._start(number) for number, group in self._open.items()}
        while True:
            done = [number for number, group in groups.items() if group.scored.done()]
            self._open = {number: x for number, x in groups.items() if number not in done}
            if len(done) >= self._enough:
                return {number: groups[number].scored.result() for number in done}
            wait([groups[number].scored for number in self._open], return_when=FIRST_COMPLETED)
