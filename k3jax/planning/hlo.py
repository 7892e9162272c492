"""Walks the text of a compiled program, and says how often each of its ops runs."""

import math
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from pallas_kernels.scopes import read_counts, read_part

_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLS = re.compile(r"(?:body|condition|calls|to_apply|\w+_computations?)=(%[\w.-]+|\{.*?\})")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


class Computation(NamedTuple):
    name: str
    lines: list[str]  # In the order in which they run.

    def result_of(self, name: str) -> str:
        """The line of one of its ops, from its type on."""
        return next(line for line in self.lines if f" {name} = " in line).partition(" = ")[2]


class Instruction(NamedTuple):
    line: str
    computation: Computation
    part: str
    times: Fraction
    loop: str  # The name of the innermost loop's body, or of the entry.

    @property
    def has_unknown_trip_count(self) -> bool:
        """The compilers for GPUs and CPUs note the count if they know it. The TPU's never does."""
        return " while(" in self.line and not _TRIPS.search(self.line)


def instructions(text: str) -> Iterator[Instruction]:
    # A kernel's metadata has line breaks of its own, but ops and computations begin with a name.
    computations = {
        (name := block.split()[0]): Computation(name, re.split(r"\n(?=  (?:ROOT )?%)", block)[1:])
        for block in re.split(r"^(?:ENTRY )?(?=%)", text, flags=re.M)[1:]
    }

    def walk(name: str, part: str, times: Fraction, loop: str) -> Iterator[Instruction]:
        for line in computations[name].lines:
            op = line.partition("backend_config=")[0]
            scopes = "".join(re.findall(r'op_name="([^"]*)"', op))
            own_part = read_part(scopes) or part
            yield Instruction(line, computations[name], own_part, times, loop)
            callees = re.findall(r"%[\w.-]+", " ".join(_CALLS.findall(op)))
            if "true_computation=" in op:  # It is written first, but is the last branch.
                callees.reverse()
            for callee, runs in zip(callees, _runs(line, scopes, len(callees)), strict=True):
                inside = callee if " while(" in op else loop
                yield from walk(callee, own_part, times * runs, inside)

    entry = re.findall(r"^ENTRY (%\S+)", text, re.M)[0]
    return walk(entry, "other", Fraction(1), entry)


def _runs(line: str, scopes: str, callees: int) -> list[Fraction]:
    """How often an op runs each computation that it calls. See `scopes.repeated`."""
    label = read_counts(re.split(r"/body/|/branch_\w+/", scopes)[-1])[-1:]
    if " while(" in line:
        return [Fraction((_TRIPS.findall(line) or label or [1])[0])] * callees
    if " conditional(" in line:
        [chance] = label or [Fraction(1, callees)]
        return [(1 - chance) / (callees - 1)] * (callees - 1) + [chance]
    return [Fraction(1)] * callees


def host_syncs(text: str) -> float:
    """How often a GPU's program waits for the host, which decides each conditional, and each turn
    and the end of a loop whose length is not known. Such a loop with no label turns once."""
    total = Fraction()
    for each in instructions(text):
        if each.has_unknown_trip_count:
            scopes = "".join(re.findall(r'op_name="([^"]*)"', each.line))
            total += each.times * (_runs(each.line, scopes, 1)[0] + 1)
        elif " conditional(" in each.line:
            total += each.times
    return float(total)


def shapes(types: str) -> list[list[int]]:
    return [list(map(int, filter(None, shape.split(",")))) for _, shape in _ARRAY.findall(types)]


def sizes(types: str) -> list[int]:
    """In bytes."""
    bits = (int(each or 8) for each, _ in _ARRAY.findall(types))
    return [math.prod(shape) * each // 8 for shape, each in zip(shapes(types), bits, strict=True)]


def matmul_flops(text: str) -> float:
    """Those outside kernels, in a program that was compiled for a GPU with no autotuning."""
    total = Fraction()
    for each in instructions(text):
        if call := re.search(r"= (.*?) (dot|custom-call)\((%[\w.-]+)", each.line):
            axes = re.search(r'lhs_contracting_dim\w+(?:=\{|":\[)(.*?)[}\]]', each.line)
            if axes:
                left = shapes(each.computation.result_of(call[3]))[0]
                depth = math.prod(left[int(axis)] for axis in re.findall(r"\d+", axes[1]))
                total += each.times * 2 * depth * math.prod(shapes(call[1])[0])
    return float(total)
