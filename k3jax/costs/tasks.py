"""Groups a program's ops into what a device would run one at a time, as a compiler does.

A matmul, a kernel and a collective are each a task. Elementwise ops are fused: they cost nothing
until their result has to exist, and then one pass over HBM reads their inputs and writes it.
"""

import collections
import dataclasses
from fractions import Fraction
from typing import Any, NamedTuple

import jax

from k3jax.costs.program import KERNELS, Block, Op, Value
from pallas_kernels.devices import target_platform

PASSES, MATMULS, HOST_COPIES = "HBM passes", "matmuls", "host copies"
_COLLECTIVES = {
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "all_to_all": "all-to-all",
    "ragged_all_to_all": "ragged-all-to-all",
    "ppermute": "collective-permute",
    **dict.fromkeys(("psum", "pmax", "pmin"), "all-reduce"),
}
# These give their first operand back. So do the others below, if they leave its size as it is.
_FREE = ("reshape", "squeeze", "name", "copy", "stop_gradient", "layout_constraint", "reshard")
_MAY_BE_FREE = ("pad", "slice", "dynamic_slice", "broadcast_in_dim", "concatenate", "device_put")
_SLICES = ("slice", "dynamic_slice", "split", "unstack")
_VIEWS = (*_SLICES, "transpose", "convert_element_type", "broadcast_in_dim")
_UNFUSED = ("reduce_", "arg", "cum", "sort", "top_k")
TPU_ROW_BYTES = 512  # A ragged exchange on a TPU moves whole rows of this size.


@dataclasses.dataclass(eq=False)
class Buffer:
    bytes: int
    is_on_host: bool = False
    reuses: "Buffer | None" = None  # The one that it overwrites in place.


@dataclasses.dataclass(eq=False)
class Task:
    op: Op
    kind: str  # `PASSES`, `MATMULS`, a kernel's name, or a transfer's. Empty if it is free.
    inputs: list[Buffer]
    outputs: list[Buffer]
    bytes: float = 0  # Read and written in HBM, or for a transfer, of its largest array.
    axes: tuple[str, ...] = ()  # That a collective runs along.
    bodies: list[tuple[Fraction, "Tasks"]] = dataclasses.field(default_factory=list)

    @property
    def is_transfer(self) -> bool:
        return bool(self.axes) or self.kind == HOST_COPIES


class Tasks(NamedTuple):
    inputs: list[Buffer]
    tasks: list[Task]
    outputs: list[Buffer]


class _Fused(NamedTuple):
    """A value that has not been computed yet."""

    op: Op
    reads: dict[Buffer, float]  # The bytes of each that computing it would read.
    is_view: bool  # Whether it only selects, reorders or converts.


def group_into_tasks(block: Block) -> Tasks:
    """For the current mesh."""
    grouping = _Grouping(block)
    inputs = [grouping.buffer(value) for value in block.inputs]
    for op in block.ops:
        grouping.add(op)
    return Tasks(inputs, grouping.tasks, [grouping.buffer(value) for value in block.outputs])


class _Grouping:
    def __init__(self, block: Block):
        self.is_tpu = target_platform() == "tpu"
        self.tasks: list[Task] = []
        self._same: dict[Value, Value] = {}
        self._known: dict[Value, Buffer | _Fused] = {}
        self._uses = collections.Counter(x for op in block.ops for x in set(op.inputs))
        self._uses.update(block.outputs)

    def add(self, op: Op) -> None:
        is_host_copy = (
            op.name == "device_put" and op.inputs[0].is_on_host != op.outputs[0].is_on_host
        )
        if op.bodies:
            self._add_control_flow(op)
        elif is_host_copy:
            self._add_host_copy(op)
        elif op.name in ("optimization_barrier", "run_state"):
            # The latter is KDA's step in place, whose time a plan works out for itself.
            self._in_place(self._emit(op, "", self._buffers(op.inputs)), enumerate(op.inputs))
        elif op.name == "empty":
            self._emit(op, "", [])
        elif op.name in _COLLECTIVES:
            self._add_collective(op)
        elif source := self._unchanged_source(op):
            self._alias(op.outputs[0], source)
        elif op.name == "dot_general":
            self._add_matmul(op)
        elif op.name in KERNELS:
            name = op.equation.params["name"] or "megablox"  # The only one that has none.
            task = self._emit(op, name, self._buffers(op.inputs))
            task.bytes = sum(buffer.bytes for buffer in {*task.inputs, *task.outputs})
        elif op.name == "dynamic_update_slice" or op.name.startswith("scatter"):
            self._add_update(op)
        elif op.name == "gather":
            rows = {self.buffer(op.inputs[0]): op.outputs[0].bytes}
            self._pass(op, rows | self._reads(op.inputs[1:]), op.outputs)
        elif op.name.startswith(_UNFUSED) and op.name != "reduce_precision":
            self._pass(op, self._reads(op.inputs), op.outputs)
        else:
            self._fuse(op)

    def buffer(self, value: Value) -> Buffer:
        """Makes the value exist."""
        value = self._same.get(value, value)
        known = self._known.setdefault(value, Buffer(value.bytes, value.is_on_host))
        return self._pass(known.op, known.reads, [value])[0] if isinstance(known, _Fused) else known

    def _buffers(self, values: list[Value]) -> list[Buffer]:
        return list(map(self.buffer, values))

    def _fused(self, value: Value) -> _Fused | None:
        known = self._known.get(self._same.get(value, value))
        return known if isinstance(known, _Fused) else None

    def _reads(self, values: list[Value]) -> dict[Buffer, float]:
        reads: dict[Buffer, float] = {}
        for value in values:
            fused = self._fused(value)
            own = fused.reads if fused else {(buffer := self.buffer(value)): buffer.bytes}
            for buffer, size in own.items():
                reads[buffer] = max(reads.get(buffer, 0), size)
        return reads

    def _unchanged_source(self, op: Op) -> Value | None:
        if not op.inputs or len(op.outputs) != 1:
            return None
        if op.name == "transpose" and (fused := self._fused(op.inputs[0])):
            first, second = (x.equation.params.get("permutation", ()) for x in (fused.op, op))
            undoes = first and len(first) == len(second) and op.inputs[0] is fused.op.outputs[0]
            if undoes and all(first[axis] == i for i, axis in enumerate(second)):
                return fused.op.inputs[0]
        before, after = (Value(x[0].aval) for x in (op.equation.invars, op.equation.outvars))
        is_free = op.name in _FREE or (op.name in _MAY_BE_FREE and before.bytes == after.bytes)
        return op.inputs[0] if is_free else None

    def _alias(self, value: Value, source: Value) -> None:
        source = self._same[value] = self._same.get(source, source)
        self._uses[source] += self._uses[value] - 1
        self._weigh(source)

    def _fuse(self, op: Op) -> None:
        reads = self._reads(op.inputs)
        is_view = op.name in _VIEWS and all(
            x.is_view for x in filter(None, map(self._fused, op.inputs[:1]))
        )
        for value in op.outputs:
            own = reads
            if op.name in _SLICES:
                share = value.bytes / max(Value(op.equation.invars[0].aval).bytes, 1)
                own = {buffer: size * share for buffer, size in reads.items()}
            self._known[value] = _Fused(op, own, is_view)
            self._weigh(value)

    def _weigh(self, value: Value) -> None:
        """Computes a value once, if that moves fewer bytes than computing it for each use."""
        fused, uses = self._fused(value), self._uses[value]
        if fused and (uses - 1) * sum(fused.reads.values()) > (uses + 1) * value.bytes:
            self.buffer(value)

    def _emit(self, op: Op, kind: str, inputs: list[Buffer], values: Any = None) -> Task:
        values = op.outputs if values is None else values
        outputs = [Buffer(value.bytes, value.is_on_host) for value in values]
        self._known.update(zip(values, outputs, strict=True))
        self.tasks.append(Task(op, kind, inputs, outputs))
        return self.tasks[-1]

    def _pass(self, op: Op, reads: dict[Buffer, float], values: list[Value]) -> list[Buffer]:
        """Passes in a row share their reads, unless one needs another's result."""
        shared: set[Buffer] = set()
        for earlier in reversed(self.tasks[-4:]):
            if earlier.kind != PASSES or not reads.keys().isdisjoint(earlier.outputs):
                break
            shared.update(earlier.inputs)
        task = self._emit(op, PASSES, list(reads), values)
        task.bytes = sum(size for x, size in reads.items() if x not in shared and not x.is_on_host)
        task.bytes += sum(buffer.bytes for buffer in task.outputs if not buffer.is_on_host)
        return task.outputs

    def _in_place(self, task: Task, pairs: Any) -> None:
        for place, value in pairs:
            task.outputs[place].reuses = self.buffer(value)

    def _add_matmul(self, op: Op) -> None:
        """It can read a view of its operands. On a TPU, it can compute them as it goes."""
        for value in op.inputs:
            if (fused := self._fused(value)) and not fused.is_view and not self.is_tpu:
                self.buffer(value)
        reads = self._reads(op.inputs)
        task = self._emit(op, MATMULS, list(reads))
        task.bytes = sum(reads.values()) + task.outputs[0].bytes

    def _add_host_copy(self, op: Op) -> None:
        if sum(self._reads(op.inputs).values()) < op.outputs[0].bytes / 1000:
            self._emit(op, "", [])  # Of a constant, which only makes room.
            return
        task = self._emit(op, HOST_COPIES, self._buffers(op.inputs))
        task.bytes = sum(x.bytes for x in task.outputs)

    def _add_update(self, op: Op) -> None:
        whole, reads = self.buffer(op.inputs[0]), self._reads(op.inputs[1:])
        task = self._emit(op, PASSES, [whole, *reads])
        update = op.equation.invars[2 if op.name.startswith("scatter") else 1]
        written = Value(update.aval).bytes * (
            1 if op.name in ("dynamic_update_slice", "scatter") else 2
        )
        task.bytes = 0 if whole.is_on_host else sum(reads.values()) + written
        task.outputs[0].reuses = whole

    def _add_collective(self, op: Op) -> None:
        params, kind = op.equation.params, _COLLECTIVES[op.name]
        names = params["axes" if kind == "all-reduce" else "axis_name"]
        names = (names,) if isinstance(names, str) else names
        axes = tuple(name for name in names if jax.sharding.get_abstract_mesh().shape[name] > 1)
        if not axes:
            for value, source in zip(op.outputs, op.inputs, strict=False):
                self._alias(value, source)
            return
        task = self._emit(op, kind, self._buffers(op.inputs))
        task.bytes = max(sum(x.bytes for x in side) for side in (task.inputs, task.outputs))
        if op.name == "ragged_all_to_all":
            smaller = min((Value(x.aval) for x in op.equation.invars[:2]), key=lambda x: x.bytes)
            row = smaller.bytes // smaller.shape[0]
            row += -row % TPU_ROW_BYTES * self.is_tpu
            task.bytes = float(row * smaller.shape[0] * (1 if op.count is None else op.count))
            self._in_place(task, [(0, op.inputs[1])])
        task.axes = axes

    def _add_control_flow(self, op: Op) -> None:
        task = self._emit(op, "", self._buffers(op.inputs))
        task.bodies = [(times, group_into_tasks(body)) for times, body in op.bodies]
        for place, source in enumerate(op.carried):
            task.outputs[place].reuses = task.inputs[source]
