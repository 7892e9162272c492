"""A program's time: as a sum of parts, and with its transfers overlapping whatever they can."""

import collections
import dataclasses
import heapq
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from k3jax.costs.matmuls import Flops, kernel_flops, matmul_flops
from k3jax.costs.network import Network
from k3jax.costs.program import KERNELS
from k3jax.costs.tasks import HOST_COPIES, MATMULS, Task, Tasks

HOST = "host"
_CHIP = frozenset(["compute"])


class Cost(NamedTuple):
    seconds: float
    links: frozenset[str]  # Those that a transfer needs.
    flops: Flops


type Costs = dict[Task, Cost]


def price(program: Tasks, network: Network) -> Costs:
    """Each task at the chip's peak rates. Work takes as long as its matmuls or its HBM traffic."""
    chip = network.chip

    def cost(task: Task) -> Cost:
        if task.kind == HOST_COPIES:
            return Cost(task.bytes / chip.host_bytes_per_s, frozenset([HOST]), Flops())
        if task.axes:
            pairs = task.op.equation.params.get("perm", ())
            return Cost(*network.transfer(task.kind, task.axes, task.bytes, pairs), Flops())
        flops = Flops()
        if task.kind == MATMULS or task.op.name in KERNELS:
            flops = (matmul_flops if task.kind == MATMULS else kernel_flops)(task.op, chip)
        seconds = max(flops.issued / chip.peak_flops, task.bytes / chip.hbm_bytes_per_s)
        return Cost(seconds, frozenset(), flops)

    return {task: cost(task) for _, task in every_task(program)}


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


def sum_parts(program: Tasks, costs: Costs) -> list[Part]:
    """The slowest first."""
    parts: dict[tuple[object, ...], Part] = {}
    for times, task in every_task(program):
        key = (task.op.part, task.kind, task.axes, task.is_transfer)
        part = parts.setdefault(key, Part(*key))
        seconds, _, flops = costs[task]
        part.times += times
        part.seconds += times * seconds
        part.recomputed_seconds += times * seconds * task.op.is_recomputed
        part.flops += times * flops.written
        part.recomputed_flops += times * flops.written * task.op.is_recomputed
        part.padded_flops += times * flops.issued
        part.bytes += times * task.bytes
    return sorted(parts.values(), key=lambda part: -part.seconds)


def prerequisites(program: Tasks) -> dict[Task, set[Task]]:
    """The tasks whose results each one reads."""
    makers = {buffer: task for task in program.tasks for buffer in task.outputs}
    return {task: {makers[x] for x in task.inputs if x in makers} for task in program.tasks}


def overlapped_seconds(program: Tasks, costs: Costs) -> float:
    """Each task starts once its inputs exist and the chip, or the links that it needs, are free.

    Of those that could start, the one with the most seconds of transfers in a chain behind it does.
    Nothing moves into or out of a loop.
    """
    tasks, waits = program.tasks, prerequisites(program)
    users: dict[Task, list[Task]] = collections.defaultdict(list)
    seconds: dict[Task, float] = {}
    chain: dict[Task, float] = {}
    for task in reversed(tasks):
        inside = (n * overlapped_seconds(body, costs) for n, body in task.bodies if n)
        seconds[task] = costs[task].seconds if task.kind else sum(inside)
        own = seconds[task] * task.is_transfer
        chain[task] = own + max((chain[user] for user in users[task]), default=0)
        for earlier in waits[task]:
            users[earlier].append(task)

    order = {task: place for place, task in enumerate(tasks)}
    ready: dict[frozenset[str], list[tuple[float, int]]] = collections.defaultdict(list)
    running: list[tuple[float, int, frozenset[str]]] = []
    now, busy, released = 0.0, frozenset[str](), [task for task in tasks if not waits[task]]
    while True:
        for task in released:
            heapq.heappush(ready[_resources(task, costs)], (-chain[task], order[task]))
        while free := [needs for needs, queue in ready.items() if queue and not needs & busy]:
            needs = min(free, key=lambda needs: ready[needs][0])
            _, place = heapq.heappop(ready[needs])
            heapq.heappush(running, (now + seconds[tasks[place]], place, needs))
            busy |= needs
        if not running:
            return now
        now, place, needs = heapq.heappop(running)
        busy -= needs
        for user in users[tasks[place]]:
            waits[user].remove(tasks[place])
        released = [user for user in users[tasks[place]] if not waits[user]]


def _resources(task: Task, costs: Costs) -> frozenset[str]:
    if task.bodies:
        inside = (
            costs[each].links for trips, body in task.bodies for _, each in every_task(body, trips)
        )
        return _CHIP.union(*inside)
    return (costs[task].links or _CHIP) if task.kind else frozenset()
