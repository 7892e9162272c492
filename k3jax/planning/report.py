"""A plan as text."""

import collections
import math

from k3jax.parallel.chips import GIB
from k3jax.parallel.mesh import describe_mesh
from k3jax.planning.collectives import Collective
from k3jax.planning.plan import Plan
from k3jax.planning.serving import ServingPlan


def _size(count: float) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(int(math.log(max(count, 1), 1024)), len(units) - 1)
    return f"{count / 1024**power:,.1f} {units[power]}"


def _table(title: str, rows: list[tuple[str, ...]], labels: int = 1) -> list[str]:
    """The first `labels` columns are text, and the rest figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "",
        title,
        *(
            "  " + "  ".join(
                cell.ljust(width) if i < labels else cell.rjust(width)
                for i, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            for row in rows
        ),
    ]  # fmt: skip


def _sent(collectives: list[Collective]) -> float:
    return sum(each.bytes_sent for each in collectives)


def _collective_rows(collectives: list[Collective]) -> list[tuple[str, ...]]:
    """By part, op and axes. Those below a thousandth of the traffic are put together by op."""
    by_key = collections.defaultdict(list)
    groups: dict[tuple[str, ...], list[Collective]] = collections.defaultdict(list)
    for each in collectives:
        by_key[each.part, each.kind, "+".join(each.axes)].append(each)
    for key, group in by_key.items():
        is_small = 1000 * _sent(group) < _sent(collectives)
        groups[("the rest", key[1], "") if is_small else key] += group
    totals = {key: _sent(group) for key, group in groups.items()}
    return [
        ("In", "Op", "Along", "Times", "Largest", "Sent"),
        *(
            (
                *key,
                f"{sum(each.times for each in groups[key]):,}",
                _size(max(each.bytes for each in groups[key])),
                _size(totals[key]),
            )
            for key in sorted(totals, key=lambda key: -totals[key])
        ),
    ]


def describe(plan: Plan) -> str:
    tokens, total = plan.batch_size * plan.sequence_length, sum(plan.memory.values())
    lines = [
        f"Devices: {math.prod(plan.mesh.values()):,} x {plan.device_kind} in {plan.slices} "
        f"slice(s), as {describe_mesh(plan.mesh)}",
        f"Model: {plan.parameters:,} parameters, with a vocabulary of {plan.vocab_size:,}; a token "
        f"uses {plan.active_parameters:,} besides the embedding and the head",
        f"Step: {plan.batch_size:,} rows of {plan.sequence_length:,} tokens, in "
        f"{plan.accumulation_steps} micro-batch(es)",
        f"Kernels: {plan.kernels}",
    ]
    memory = plan.memory | {"total": total}
    if plan.host_memory:
        memory["and on its host"] = plan.host_memory
    lines += _table("Memory per device", [(k, f"{x / GIB:,.2f} GiB") for k, x in memory.items()])
    if plan.collectives:
        title = "Collectives, per device and step (ragged ones at the size of their buffers)"
        lines += _table(title, _collective_rows(plan.collectives), labels=3)
    flops = plan.flops | {"total": sum(plan.flops.values())}
    lines += _table("FLOPs per step", [(kind, f"{x:.2e}") for kind, x in flops.items()])
    if seconds := plan.least_seconds:
        rows: list[tuple[str, ...]] = [(kind, f"{x:.3g} s") for kind, x in seconds.items() if x]
        lines += _table("Roofline, at peak rates, for rows that are one document each", rows)
        bound = max(seconds.values())
        lines.append(
            f"A step takes at least {bound:.3g} s: at most {tokens / bound:,.0f} tokens/s."
        )
    return "\n".join([*lines, "", verdict(plan), *(f"  - {line}" for line in plan.advice)])


def describe_serving(plan: ServingPlan) -> str:
    lines = [
        f"Devices: {math.prod(plan.mesh.values()):,} x {plan.device_kind}, as "
        f"{describe_mesh(plan.mesh)}",
        f"Model: {plan.parameters:,} parameters" + ", with experts in MXFP4" * plan.packed_experts,
        f"Kernels: {plan.kernels}",
    ]
    memory = plan.memory | {"total": sum(plan.memory.values())}
    lines += _table("Memory per device", [(k, f"{x / GIB:,.2f} GiB") for k, x in memory.items()])
    if plan.working_space:
        rows: list[tuple[str, ...]] = [(k, _size(x)) for k, x in plan.working_space.items()]
        lines += _table("Working space, by program", rows)
    lines += ["", plan.cache] if plan.cache else []
    return "\n".join([*lines, "", verdict(plan), *(f"  - {line}" for line in plan.advice)])


def verdict(plan: Plan | ServingPlan) -> str:
    usage = f"{sum(plan.memory.values()) / GIB:,.1f} of {plan.memory_limit / GIB:,.1f} GiB"
    if plan.fits is None:
        return f"It may fit: {usage}, before the working space, which only a compile finds."
    return f"It fits: {usage}." if plan.fits else f"It does not fit: it needs at least {usage}."
