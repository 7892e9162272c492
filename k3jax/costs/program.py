"""A traced program as flat lists of ops: calls are inlined, and only loops and branches nest."""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from pallas_kernels.scopes import RECOMPUTED, read_counts, read_part

MOSAIC_GPU_KERNEL = "mpmd_map"
KERNELS = ("pallas_call", MOSAIC_GPU_KERNEL)
_NOT_CALLS = ("scan", "while", "cond", "run_state", *KERNELS)  # Though they hold a jaxpr.


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one device's share."""
        shape = getattr(self.aval, "shape", ())
        return self.aval.sharding.shard_shape(shape) if any(self._spec) else shape

    @property
    def _spec(self) -> Sequence[Any]:
        return self.aval.sharding.spec if hasattr(self.aval, "sharding") else ()

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * getattr(getattr(self.aval, "dtype", None), "itemsize", 0)

    @property
    def is_on_host(self) -> bool:
        return getattr(self.aval, "memory_space", None) == jax.memory.Space.Host


@dataclasses.dataclass(eq=False)
class Op:
    """Its `inputs` and `outputs` link it to other ops. Its shapes are those of its `equation`."""

    equation: core.JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    scopes: str
    count: Fraction | None  # From the `repeated` label around it.
    bodies: list[tuple[Fraction, "Block"]]  # A loop's or a conditional's, and how often each runs.

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def part(self) -> str:
        return read_part(self.scopes) or "other"

    @property
    def is_recomputed(self) -> bool:
        return RECOMPUTED in self.scopes

    @property
    def carried(self) -> range:
        """Of a loop, the places among its inputs of what it carries: its first outputs."""
        if self.name not in ("scan", "while"):
            return range(0)
        body, equation = self.bodies[0][1], self.equation

        def count_stacks(whole: Sequence[Any], one: list[Value]) -> int:
            pairs = zip(whole[::-1], one[::-1], strict=False)
            return sum(x.aval.ndim > y.aval.ndim for x, y in pairs)

        stop = len(self.inputs) - count_stacks(equation.invars, body.inputs)
        return range(stop - len(self.outputs) + count_stacks(equation.outvars, body.outputs), stop)


@dataclasses.dataclass
class Block:
    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]


def read_program(traced: jax.stages.Traced) -> Block:
    """Without its dead code."""
    jaxpr = traced.jaxpr.jaxpr
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return read_block(live)


def read_block(jaxpr: Any, scopes: str = "") -> Block:
    inputs = [Value(variable.aval) for variable in jaxpr.invars]
    ops: list[Op] = []
    outputs = _inline(jaxpr, inputs, scopes, "", ops)
    # A call with a hand-written derivative keeps its dead code, which the compiler would drop.
    needed, live = set(outputs), []
    for op in reversed(ops):
        if op.equation.effects or needed.intersection(op.outputs):
            needed.update(op.inputs)
            live.append(op)
    return Block(inputs, live[::-1], outputs)


def _inline(jaxpr: Any, inputs: list[Value], outer: str, own: str, ops: list[Op]) -> list[Value]:
    """`own` has the scopes that were entered inside the innermost loop, and `outer` the rest."""
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variable: Any) -> Value:
        if isinstance(variable, core.Literal):
            return Value(variable.aval)
        return values.setdefault(variable, Value(variable.aval))

    for equation in jaxpr.eqns:
        scopes = f"{own}/{equation.source_info.name_stack}"
        operands = list(map(read, equation.invars))
        called = next(core.jaxprs_in_params(equation.params), None)
        is_call = called is not None and len(called.invars) == len(operands)
        if is_call and equation.primitive.name not in _NOT_CALLS:
            results = _inline(called, operands, outer, scopes, ops)
        else:
            results = [Value(variable.aval) for variable in equation.outvars]
            count = next(reversed(read_counts(scopes)), None)
            bodies = [
                (times, read_block(body, outer + scopes))
                for times, body in _bodies(equation, count)
            ]
            ops.append(Op(equation, operands, results, outer + scopes, count, bodies))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _bodies(equation: core.JaxprEqn, count: Fraction | None) -> list[tuple[Fraction, Any]]:
    """With no label, a loop of unknown length counts once, and all branches are equally likely."""
    params = equation.params
    match equation.primitive.name:
        case "scan":
            return [(Fraction(params["length"]), params["jaxpr"].jaxpr)]
        case "while":
            return [(Fraction(1) if count is None else count, params["body_jaxpr"].jaxpr)]
        case "cond":
            *others, last = (branch.jaxpr for branch in params["branches"])
            chance = Fraction(1, len(others) + 1) if count is None else count
            return [*(((1 - chance) / len(others), other) for other in others), (chance, last)]
    return []
