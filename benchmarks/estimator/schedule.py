"""Parses the compiler's listing of one op."""

import dataclasses
import re

from benchmarks.estimator.chips import CostError

_CALL_COMMENT = re.compile(r"(= inlined_call\b[^/;}]*)/\* %?([^\s*]+).*?\*/", re.DOTALL)
_INNERMOST_COMMENT = re.compile(r"/\*(?:[^*/]|\*(?!/)|/(?!\*))*+\*/")
_BUNDLE = re.compile(r"^\s*(0x[0-9a-f]+|0)\s+[A-Z]*\s*:[ >]*\{(.*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"%(?:[sp]\d+_([sp]\d+)|\d+) = ([\w.]+)(.*)", re.DOTALL)
_GUARD = re.compile(r"\((!?)%p\d+_(p\d+)(?:, [^)]*)?\),?")
_TERM = re.compile(r"%[sp]\d+_([sp]\d+)|#allocation(\d+)|\$?\b(0x[0-9a-f]+|\d+)\b")
_EFFECTS = ("sbr", "sst", "dma.", "vsyncadd")

Term = str | int  # A physical register's name, or a constant.


@dataclasses.dataclass(frozen=True, slots=True)
class Instruction:
    """A scalar, branch, call or DMA instruction. Each operand is a sum of terms."""

    opcode: str
    dest: str | None
    guard: tuple[str, bool] | None  # A predicate register and the value it must have.
    operands: tuple[tuple[Term, ...], ...]
    text: str


@dataclasses.dataclass(frozen=True)
class Schedule:
    """One op's cycle-by-cycle schedule."""

    name: str
    bundles: list[list[Instruction]]  # Only the instructions that the replay needs.
    empty: list[bool]
    capacity: dict[str, int]  # Issue slots per cycle, by unit.
    usage: list[list[int]]  # Slots taken, by bundle and unit.


def _parse_terms(operand: str) -> tuple[Term, ...]:
    """Splits an operand into terms, giving each allocation a made-up address."""
    return tuple(
        register or ((int(allocation) + 1) << 16 if allocation else int(number, 0))
        for register, allocation, number in _TERM.findall(operand)
    )


def _parse_instruction(text: str) -> Instruction | None:
    match = _INSTRUCTION.match(text)
    if not match:
        return None
    dest, opcode, rest = match.groups()
    if not (dest or opcode == "inlined_call" or opcode.startswith(_EFFECTS)):
        return None
    guard = _GUARD.search(rest)
    rest = re.sub(r"\[(thread|resolvable):[^\]]*\]", "", _GUARD.sub(",", rest))
    if opcode == "sst":  # The address and the value have no comma between them.
        rest = re.sub(r"\](?=[^\]]*$)", "],", rest)
    operands = tuple(terms for part in rest.split(",") if (terms := _parse_terms(part)))
    return Instruction(opcode, dest, (guard[2], not guard[1]) if guard else None, operands, text)


def parse_schedule(name: str, listing: str, utilization: str) -> Schedule:
    """Parses a `packed-bundles-post-ra` listing and its slot-utilization table."""
    listing, removed = _CALL_COMMENT.sub(r"\1@\2", listing), 1
    while removed:  # Comments nest.
        listing, removed = _INNERMOST_COMMENT.subn("", listing)
    bundles: list[list[Instruction]] = []
    empty = []
    for address, body in _BUNDLE.findall(listing):
        if int(address, 0) != len(bundles):
            raise CostError(f"{name}: cannot parse bundle {len(bundles):#x}")
        parsed = (_parse_instruction(part.strip()) for part in body.split(";;"))
        bundles.append([instruction for instruction in parsed if instruction])
        empty.append(not body.strip())
    _, units, slots, _, *rows = utilization.strip().splitlines()
    usage = [[int(n) for n in row.split()] for row in rows]
    if len(usage) != len(bundles):
        raise CostError(f"{name}: {len(bundles)} bundles but {len(usage)} utilization rows")
    capacity = dict(zip(units.split(", "), map(int, slots.split()), strict=True))
    return Schedule(name, bundles, empty, capacity, usage)
