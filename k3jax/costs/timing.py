"""A program's time: as a sum of parts, and with its transfers overlapping whatever they can."""

import collections
import dataclasses
import heapq
from collections.abc import Iterator
from fractions import Fraction

from k3jax.costs.tasks import Task, Tasks

_CHIP = frozenset(["chip"])


@dataclasses.dataclass
class Part:
    """All the work of one kind in one part of the model, on one device in one step."""

    name: str  # From `scopes.part`.
    kind: str  # Matmuls, a kernel's name, HBM passes, or a transfer's name.
    axes: tuple[str, ...]  # The mesh axes that a collective runs along.
    is_transfer: bool
    times: float = 0
    seconds: float = 0
    recomputed_seconds: float = 0  # Among `seconds`.
    flops: float = 0
    recomputed_flops: float = 0  # Among `flops`.
    padded_flops: float = 0  # `flops`, with padding and with the extra passes that float32 takes.
    bytes: float = 0  # Of HBM traffic, or the sum of the transfers' largest arrays.


def every_task(program: Tasks, times: float | Fraction = 1) -> Iterator[tuple[float, Task]]:
    """With how often it runs."""
    for task in program.tasks:
        if task.kind and times:
            yield float(times), task
        for trips, body in task.bodies:
            yield from every_task(body, times * trips)


def sum_parts(program: Tasks) -> list[Part]:
    """The slowest first."""
    parts: dict[tuple[object, ...], Part] = {}
    for times, task in every_task(program):
        key = (task.op.part, task.kind, task.axes, bool(task.links))
        part = parts.setdefault(key, Part(*key))
        part.times += times
        part.seconds += times * task.seconds
        part.recomputed_seconds += times * task.seconds * task.op.is_recomputed
        part.flops += times * task.flops.written
        part.recomputed_flops += times * task.flops.written * task.op.is_recomputed
        part.padded_flops += times * task.flops.issued
        part.bytes += times * task.bytes
    return sorted(parts.values(), key=lambda part: -part.seconds)


def prerequisites(program: Tasks) -> dict[Task, set[Task]]:
    """The tasks whose results each one reads."""
    makers = {buffer: task for task in program.tasks for buffer in task.outputs}
    return {task: {makers[x] for x in task.inputs if x in makers} for task in program.tasks}


def overlapped_seconds(program: Tasks) -> float:
    """Each task starts once its inputs exist and the chip, or the links that it needs, are free.

    Of those that could start, the first in the program does. Nothing moves into or out of a loop.
    """
    order = {task: place for place, task in enumerate(program.tasks)}
    waits, users = prerequisites(program), collections.defaultdict(list)
    for task, earlier in waits.items():
        for each in earlier:
            users[each].append(task)
    ready: dict[frozenset[str], list[int]] = collections.defaultdict(list)
    running: list[tuple[float, int, frozenset[str]]] = []
    now, busy = 0.0, frozenset[str]()

    def release(task: Task) -> None:
        heapq.heappush(ready[_resources(task)], order[task])

    for task in program.tasks:
        if not waits[task]:
            release(task)
    while True:
        while free := [needs for needs, queue in ready.items() if queue and not needs & busy]:
            needs = min(free, key=lambda needs: ready[needs][0])
            task = program.tasks[heapq.heappop(ready[needs])]
            inside = sum(trips * overlapped_seconds(body) for trips, body in task.bodies)
            heapq.heappush(running, (now + task.seconds + inside, order[task], needs))
            busy |= needs
        if not running:
            return now
        now, place, needs = heapq.heappop(running)
        busy -= needs
        for user in users[program.tasks[place]]:
            waits[user].remove(program.tasks[place])
            if not waits[user]:
                release(user)


def _resources(task: Task) -> frozenset[str]:
    if task.bodies:
        inside = (each.links for trips, body in task.bodies for _, each in every_task(body, trips))
        return _CHIP.union(*inside)
    return task.links or (_CHIP if task.kind else frozenset())
