"""Reads the collectives out of a compiled program's text."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from k3jax.parallel.scopes import read_scopes

SLICES: tuple[str, ...] = ("slices",)
_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|ragged-all-to-all|collective-permute"
_COLLECTIVE = re.compile(
    rf"= (?P<result>.*?) (?P<kind>{_KINDS})(?P<start>-start)?\((?P<first>[^,)]*)"
)
_BETWEEN_SLICES = re.compile(r'= (?P<result>.*?) send\(.*megascale_transfer_type="(?P<kind>\w+)"')
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLS = re.compile(r"(?:body|condition|calls|to_apply|\w+_computations?)=(%[\w.-]+|\{.*?\})")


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
    # A kernel's metadata has line breaks of its own, but ops and computations begin with a name.
    computations = {
        block.split()[0]: re.split(r"\n(?=  (?:ROOT )?%)", block)[1:]
        for block in re.split(r"^(?:ENTRY )?(?=%)", text, flags=re.M)[1:]
    }
    entry = re.findall(r"^ENTRY (%\S+)", text, re.M)[0]

    def walk(name: str, part: str, times: int, seen: set[str]) -> Iterator[Collective]:
        for line in computations[name]:
            op = line.partition("backend_config=")[0]
            label, count = read_scopes("".join(re.findall(r'op_name="([^"]*)"', op)))
            # An op that XLA merged or moved has lost its name or kept a stale one, so only the
            # loops' names say how often their bodies run.
            inside = (count, set()) if " while(" in op else (times, seen)
            for callee in re.findall(r"%[\w.-]+", " ".join(_CALLS.findall(op))):
                yield from walk(callee, label or part, *inside)
            if match := _BETWEEN_SLICES.search(op):
                kind, size = match["kind"].lower().replace("_", "-"), _sizes(match["result"])[0]
                axes, group = SLICES, slices
            elif (match := _COLLECTIVE.search(op)) and _is_new(op, seen):
                axes, group = _group(op, within)
                size = _bytes(match, computations[name], group)
                # On a TPU, a reduce-scatter is often an all-reduce and a slice, fused.
                kind = "reduce-scatter" if name.startswith("%all-reduce-scatter") else match["kind"]
            else:
                continue
            share = {"collective-permute": 1, "all-reduce": 2 - 2 / group}.get(kind, 1 - 1 / group)
            if group > 1:
                yield Collective(
                    label or part, kind, axes, group, size, times, times * size * share
                )

    return list(walk(entry, "other", 1, set()))


def _is_new(line: str, seen: set[str]) -> bool:
    """A collective that runs under other ops is listed in each of them, with one chain id."""
    chain = "".join(re.findall(r'chain_id="(\d+)"', line))
    is_new = not chain or chain not in seen
    seen.add(chain)
    return is_new


def _sizes(types: str) -> list[int]:
    return [
        math.prod(map(int, filter(None, shape.split(",")))) * int(bits or 8) // 8
        for bits, shape in _ARRAY.findall(types)
    ]


def _bytes(match: re.Match[str], lines: list[str], group: int) -> int:
    sizes = _sizes(match["result"])
    if match["kind"] == "ragged-all-to-all":  # The smaller of its operand and its output.
        if match["start"]:
            return min(sizes[:2])
        operand = next(line for line in lines if f" {match['first']} = " in line)
        return min(_sizes(operand.partition(" = ")[2])[0], sizes[0])
    if match["start"] and match["kind"] != "all-reduce":  # Its result holds the operand too.
        return max(sizes)
    return sum(sizes) * (group if match["kind"] == "reduce-scatter" else 1)


def _group(line: str, mesh_shape: Mapping[str, int]) -> tuple[tuple[str, ...], int]:
    """The mesh axes that a collective runs along, and how many devices that is."""
    if named := re.search(r"replica_groups=mesh\[(.*?)\](.*?)\{(.*?)\}", line):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", named[1])}
        ids = np.arange(math.prod(sizes.values()))
        if order := re.search(r"\[([\d,]+)\](?:T\(([\d,]+)\))?", named[2]):
            ids = _iota(order[1], order[2])
        along = re.findall(r"'(\w+)'", named[3])
        groups = [
            ids.reshape(*sizes.values())[tuple(slice(None) if n in along else 0 for n in sizes)]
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
