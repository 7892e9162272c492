"""Reads the collectives out of a compiled program's text."""

import dataclasses
import math
import re
from collections.abc import Mapping

import numpy as np

from k3jax.planning.hlo import Computation, Instruction, instructions, sizes

SLICES: tuple[str, ...] = ("slices",)
_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|ragged-all-to-all|collective-permute"
_COLLECTIVE = re.compile(
    rf"= (?P<result>.*?) (?P<kind>{_KINDS})(?P<start>-start)?\((?P<first>[^,)]*)"
)
_BETWEEN_SLICES = re.compile(r'= (?P<result>.*?) send\(.*megascale_transfer_type="(?P<kind>\w+)"')


@dataclasses.dataclass(frozen=True)
class Collective:
    part: str  # The label of the scope that it runs in: such as "kda" or "muon"; else "other".
    kind: str
    axes: tuple[str, ...]
    group: int  # The devices that take part in each.
    bytes: int  # Of its largest array on one device. For a ragged one, of its buffer.
    times: int  # In a step.
    bytes_sent: float  # By one device in a step, by the best algorithm, from full buffers.


def read_collectives(text: str, mesh_shape: Mapping[str, int], slices: int = 1) -> list[Collective]:
    """The text is one slice's program. What it hands to the others runs along `SLICES`."""
    within = {**mesh_shape, "data": mesh_shape["data"] // slices} if slices > 1 else mesh_shape
    found: list[Collective] = []
    seen: set[tuple[str, str]] = set()
    for each in instructions(text):
        op = each.line.partition("backend_config=")[0]
        if match := _BETWEEN_SLICES.search(op):
            kind, size = match["kind"].lower().replace("_", "-"), sizes(match["result"])[0]
            axes, group = SLICES, slices
        elif (match := _COLLECTIVE.search(op)) and _is_new(each, seen):
            axes, group = _group(op, within)
            size = _bytes(match, each.computation, group)
            # On a TPU, a reduce-scatter is often an all-reduce and a slice, fused.
            is_fused = each.computation.name.startswith("%all-reduce-scatter")
            kind = "reduce-scatter" if is_fused else match["kind"]
        else:
            continue
        share = {"collective-permute": 1, "all-reduce": 2 - 2 / group}.get(kind, 1 - 1 / group)
        if group > 1 and (times := round(each.times)):
            found.append(
                Collective(each.part, kind, axes, group, size, times, times * size * share)
            )
    return found


def _is_new(instruction: Instruction, seen: set[tuple[str, str]]) -> bool:
    """A collective that runs under other ops is listed in each of them, with one chain id."""
    chain = "".join(re.findall(r'chain_id="(\d+)"', instruction.line))
    is_new = not chain or (instruction.loop, chain) not in seen
    seen.add((instruction.loop, chain))
    return is_new


def _bytes(match: re.Match[str], computation: Computation, group: int) -> int:
    results = sizes(match["result"])
    if match["kind"] == "ragged-all-to-all":  # The smaller of its operand and its output.
        if match["start"]:
            return min(results[:2])
        return min(sizes(computation.result_of(match["first"]))[0], results[0])
    if match["start"] and match["kind"] != "all-reduce":  # Its result holds the operands too.
        half = len(results) // 2
        return max(sum(results[:half]), sum(results[half:]))
    return sum(results) * (group if match["kind"] == "reduce-scatter" else 1)


def _group(line: str, mesh_shape: Mapping[str, int]) -> tuple[tuple[str, ...], int]:
    """The mesh axes that a collective runs along, and how many devices that is."""
    if named := re.search(r"replica_groups=mesh\[(.*?)\](.*?)\{(.*?)\}", line):
        shape = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", named[1])}
        ids = np.arange(math.prod(shape.values()))
        if order := re.search(r"\[([\d,]+)\](?:T\(([\d,]+)\))?", named[2]):
            ids = _iota(order[1], order[2])
        along = re.findall(r"'(\w+)'", named[3])
        groups = [
            ids.reshape(*shape.values())[tuple(slice(None) if n in along else 0 for n in shape)]
        ]
    elif iota := re.search(r"replica_groups=\[\d+,(\d+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", line):
        groups = [_iota(iota[2], iota[3])[: int(iota[1])]]
    elif listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", line):
        groups = [np.array(_numbers(group)) for group in re.findall(r"\{(.*?)\}", listed[1])]
    else:
        groups = [np.arange(math.prod(mesh_shape.values()))]
    places = [np.unravel_index(group.ravel(), tuple(mesh_shape.values())) for group in groups]
    axes = tuple(name for i, name in enumerate(mesh_shape) if any(np.ptp(p[i]) for p in places))
    return axes, max(len(np.unique(group)) for group in groups)


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def _iota(shape: str, order: str | None) -> np.ndarray:
    ids = np.arange(math.prod(_numbers(shape))).reshape(_numbers(shape))
    return (ids.transpose(_numbers(order)) if order else ids).ravel()
