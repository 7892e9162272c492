"""Runs a schedule against a clock."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable

from benchmarks.estimator.chips import DMA_LATENCY_S, HBM_EFFICIENCY, Core, CostError
from benchmarks.estimator.scalars import Value, evaluate, signed
from benchmarks.estimator.schedule import Instruction, Schedule, Term

GRANULE_BYTES = 32  # The unit of a DMA's size.
MAX_REPLAY_STEPS = 20_000_000
_UNSIZED_DMA = "a DMA of data-dependent size was not counted"


@dataclasses.dataclass
class OpCost:
    """What one call of an op costs. Times are in cycles."""

    name: str
    cycles: float = 0.0
    issue_cycles: int = 0  # Spent running the schedule, as against waiting for DMAs.
    hbm_bytes: int = 0
    idle: float = 0.0  # Share of issue cycles whose bundle is empty.
    utilization: dict[str, float] = dataclasses.field(default_factory=dict)
    calls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    gaps: set[str] = dataclasses.field(default_factory=set)


class Replay:
    """Runs a schedule's scalar instructions against a clock and one HBM channel.

    Args:
        schedule: The op to replay.
        chip: The chip it was compiled for.
        callee: Returns the cost of an op that this one calls.
        scalar_argument: The value to assume for the op's scalar arguments.
    """

    def __init__(
        self,
        schedule: Schedule,
        chip: Core,
        callee: Callable[[str], OpCost],
        scalar_argument: Value = None,
    ):
        self._scalar_argument = scalar_argument
        self._schedule = schedule
        self._chip = chip
        self._callee = callee
        self._bytes_per_cycle = chip.hbm_bytes_per_s * HBM_EFFICIENCY / chip.clock_hz
        self._cost = OpCost(schedule.name)
        self._registers: dict[str, Value] = {}
        self._smem: dict[int, Value] = {}
        self._semaphores: dict[Value, int] = collections.defaultdict(int)
        self._in_flight: dict[Value, collections.deque[tuple[float, int]]] = (
            collections.defaultdict(collections.deque)
        )
        self._unsized: dict[Value, tuple[str, float]] = {}  # Opcode and time of issue.
        self._now = 0.0
        self._hbm_free = 0.0
        self._branch: tuple[int, int] | None = None  # Last delay slot, and target.

    def run(self) -> OpCost:
        """Replays the schedule from its first bundle to its last."""
        bundles = self._schedule.bundles
        size = len(bundles)
        next_stop = [size] * (size + 1)  # Skips the purely vector stretches.
        for pc in reversed(range(size)):
            next_stop[pc] = pc if bundles[pc] else next_stop[pc + 1]
        visit_steps = [0] * (size + 1)
        pc = 0
        for _ in range(MAX_REPLAY_STEPS):
            if pc >= size:
                return self._summarize(visit_steps)
            stop = min(next_stop[pc], self._branch[0] if self._branch else size, size - 1)
            visit_steps[pc] += 1
            visit_steps[stop + 1] -= 1
            self._now += stop + 1 - pc
            self._execute(stop)
            pc = stop + 1
            if self._branch and self._branch[0] == stop:
                pc, self._branch = self._branch[1], None
        raise CostError(f"{self._schedule.name}: the replay does not end")

    def _read(self, terms: tuple[Term, ...]) -> Value:
        total = 0
        for term in terms:
            value = self._registers.get(term) if isinstance(term, str) else term
            if value is None:
                return None
            total += value
        return total

    def _execute(self, pc: int) -> None:
        writes: dict[str, Value] = {}  # A bundle reads all registers, then writes.
        for op in self._schedule.bundles[pc]:
            enabled: bool | None = True
            if op.guard:
                predicate = self._registers.get(op.guard[0])
                enabled = None if predicate is None else bool(predicate) == op.guard[1]
            if op.opcode.startswith("sbr"):
                self._jump(op, pc, enabled)
                continue
            # Phis and pointer casts are notation: they stay in one register.
            if enabled is False or op.opcode.startswith(("sphi", "pphi", "int_to_ptr")):
                continue
            args = [self._read(terms) for terms in op.operands]
            if op.opcode == "sld" and op.dest:
                address = args[0]
                writes[op.dest] = self._smem.get(address) if enabled and address else None
            elif op.dest and "<no memory space>" in op.text:
                writes[op.dest] = self._scalar_argument
            elif op.dest:
                writes[op.dest] = evaluate(op.opcode, args) if enabled else None
            elif op.opcode == "sst" and args[0] is not None:
                self._smem[args[0]] = args[1] if enabled else None
            elif op.opcode == "vsyncadd":
                self._semaphores[args[0]] += signed(args[1] or 0)
            elif op.opcode == "dma.done.wait":
                self._wait(args[0], args[1])
            elif op.opcode.startswith("dma."):
                self._start_dma(op.opcode, granules=args[1], semaphore=args[3])
            elif op.opcode == "inlined_call":
                self._call(op.text.rpartition("@")[2].strip())
        self._registers.update(writes)

    def _jump(self, op: Instruction, pc: int, taken: bool | None) -> None:
        match = re.search(r"bundleno = (\d+)", op.text)
        if not match:
            raise CostError(f"{self._schedule.name}: branch with no target: {op.text}")
        target, last = int(match[1]), pc + self._chip.branch_delay_slots
        if taken:
            self._branch = (last, target)
        elif taken is None and op.guard:  # Fall through, and keep to that choice.
            self._registers[op.guard[0]] = int(not op.guard[1])
            if target <= pc:
                self._cost.gaps.add("a data-dependent loop was counted once")

    def _transfer(self, opcode: str, granules: int, issued: float) -> float:
        """Queues a transfer and returns the time at which it is done."""
        start = issued + DMA_LATENCY_S * self._chip.clock_hz
        if "hbm" not in opcode and opcode != "dma.general":
            return start
        size = granules * GRANULE_BYTES
        self._cost.hbm_bytes += size
        self._hbm_free = max(start, self._hbm_free) + size / self._bytes_per_cycle
        return self._hbm_free

    def _start_dma(self, opcode: str, granules: Value, semaphore: Value) -> None:
        if granules is None:
            self._unsized[semaphore] = (opcode, self._now)
        else:
            done = self._transfer(opcode, granules, self._now)
            self._in_flight[semaphore].append((done, granules))

    def _wait(self, semaphore: Value, granules: Value) -> None:
        queue = self._in_flight[semaphore]
        while queue and (granules is None or self._semaphores[semaphore] < granules):
            done, amount = queue.popleft()
            self._semaphores[semaphore] += amount
            self._now = max(self._now, done)
        if semaphore in self._unsized:  # It can be no larger than what is awaited.
            opcode, issued = self._unsized.pop(semaphore)
            if granules is None:
                self._cost.gaps.add(_UNSIZED_DMA)
                return
            missing = max(granules - self._semaphores[semaphore], 0)
            self._semaphores[semaphore] += missing
            self._now = max(self._now, self._transfer(opcode, missing, issued))

    def _call(self, name: str) -> None:
        if name.startswith("<"):  # The runtime's fixed prologue and epilogue.
            return
        callee = self._callee(name)
        self._cost.calls[name] += 1
        # Prefetches still in flight share the channel with the callee.
        busy = callee.hbm_bytes / self._bytes_per_cycle
        if busy:
            self._hbm_free = max(self._hbm_free, self._now) + busy
        self._now = max(self._now + callee.cycles, self._hbm_free if busy else 0.0)

    def _summarize(self, visit_steps: list[int]) -> OpCost:
        schedule, cost = self._schedule, self._cost
        visits = list(itertools.accumulate(visit_steps[:-1]))
        if self._unsized:
            cost.gaps.add(_UNSIZED_DMA)
        cost.cycles = self._now
        cost.issue_cycles = sum(visits)
        total = max(cost.issue_cycles, 1)
        cost.idle = sum(n for n, e in zip(visits, schedule.empty, strict=True) if e) / total
        for column, (unit, slots) in enumerate(schedule.capacity.items()):
            used = sum(n * row[column] for n, row in zip(visits, schedule.usage, strict=True))
            cost.utilization[unit] = used / slots / total
        return cost
