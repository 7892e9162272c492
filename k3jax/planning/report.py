"""A plan as text."""

import collections
import math

from k3jax.costs.timing import Part
from k3jax.parallel.chips import GIB
from k3jax.parallel.mesh import describe_mesh
from k3jax.planning.collectives import Collective
from k3jax.planning.plan import Plan
from k3jax.planning.serving import ServingPlan
from k3jax.planning.token_time import TokenTime

SMALL_PART = 0.004  # Of a step's time.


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


def _part_rows(parts: list[Part]) -> list[tuple[str, ...]]:
    """The device's own work, and then its transfers. The smallest of each are put together."""
    total = sum(part.seconds for part in parts)
    rows: list[tuple[str, ...]] = [
        ("In", "What", "Seconds", "Recomputing", "FLOPs", "As padded", "Bytes")
    ]

    def row(name: str, kind: str, group: list[Part]) -> tuple[str, ...]:
        seconds, recomputed, flops, padded, size = (
            sum(getattr(part, field) for part in group)
            for field in ("seconds", "recomputed_seconds", "flops", "padded_flops", "bytes")
        )
        counts = (f"{flops:.2e}", f"{padded / flops:.2f}x") if flops else ("", "")
        return name, kind, f"{seconds:#.3g}", f"{recomputed / seconds:.0%}", *counts, _size(size)

    for is_transfer, what in [(False, "work"), (True, "transfers")]:
        own = [part for part in parts if part.is_transfer == is_transfer and part.seconds]
        small = [part for part in own if part.seconds < SMALL_PART * total]
        for part in own[: len(own) - len(small)]:
            along = f" along {'+'.join(part.axes)}" if part.axes else ""
            rows.append(row(part.name, part.kind + along, [part]))
        rows += [row("", f"other {what}", small)] if small else []
        rows += [row("total", what, own)] if own else []
    return rows


def _token_rows(times: list[TokenTime]) -> list[tuple[str, ...]]:
    """A column for each number of streams. All of a part's collectives are put together."""
    by_part: dict[tuple[str, str], list[float]] = {}
    for column, time in enumerate(times):
        for part in time.parts:
            key = (part.name, "collectives" if part.is_transfer else part.kind)
            by_part.setdefault(key, [0] * len(times))[column] += 1000 * part.seconds
    totals = [time.ms_per_token for time in times]
    shown = {
        key: each
        for key, each in sorted(by_part.items(), key=lambda item: -item[1][-1])
        if any(ms > 5 * SMALL_PART * total for ms, total in zip(each, totals, strict=True))
    }
    rest = [total - sum(each[i] for each in shown.values()) for i, total in enumerate(totals)]
    rows = shown | {("", "the rest"): rest, ("total", "ms a token"): totals}
    return [
        ("In", "What", *(f"{time.streams} stream(s)" for time in times)),
        *(
            (*key, *(f"{ms:#.3g}" if ms > 1e-9 else "" for ms in each))
            for key, each in rows.items()
        ),
        ("", "tokens/s", *(f"{time.tokens_per_second:,.0f}" for time in times)),
    ]


def describe(plan: Plan) -> str:
    tokens, total = plan.batch_size * plan.sequence_length, sum(plan.memory.values())
    lines = [
        f"Devices: {math.prod(plan.mesh.values()):,} x {plan.device_kind} in {plan.slices} "
        f"slice(s), as {describe_mesh(plan.mesh)}",
        f"Model: {plan.parameters:,} parameters, with a vocabulary of {plan.vocab_size:,}; a token "
        f"uses {plan.active_parameters:,} besides the embedding and the head",
        f"Step: {plan.batch_size:,} rows of {plan.sequence_length:,} tokens, in "
        f"{plan.accumulation_steps} micro-batch(es), with model.remat={plan.remat}",
        f"Kernels: {plan.kernels}",
    ]
    memory = plan.memory | {"total": total}
    if plan.fits is None:
        memory["with working space, roughly"] = plan.traced_memory
    if plan.host_memory:
        memory["and on its host"] = plan.host_memory
    lines += _table("Memory per device", [(k, f"{x / GIB:,.2f} GiB") for k, x in memory.items()])
    if plan.collectives:
        title = (
            "Compiled collectives, per device and step (ragged ones at the size of their buffers)"
        )
        lines += _table(title, _collective_rows(plan.collectives), labels=3)
    flops = plan.flops | {"total": sum(plan.flops.values())}
    lines += _table("FLOPs per step", [(kind, f"{x:.2e}") for kind, x in flops.items()])
    if plan.fits is not False:
        title = "Parts of a step, per device, at peak rates, for rows that are one document each"
        lines += _table(title, _part_rows(plan.parts), labels=2)
        totals: list[tuple[str, ...]] = [
            (name, f"{x:.3g} s", f"{tokens / x:,.0f} tokens/s", f"{plan.mfu[name]:.0%} MFU")
            for name, x in plan.step_seconds.items()
        ]
        lines += _table("A step, at best", totals)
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
    if plan.decoding and plan.fits is not False:
        title = (
            "Parts of a decoding step, in ms at peak rates, with no drafts and "
            f"{plan.decoding[0].context:,} tokens in each stream"
        )
        lines += _table(title, _token_rows(plan.decoding), labels=2)
    return "\n".join([*lines, "", verdict(plan), *(f"  - {line}" for line in plan.advice)])


def verdict(plan: Plan | ServingPlan) -> str:
    usage = f"{sum(plan.memory.values()) / GIB:,.1f} of {plan.memory_limit / GIB:,.1f} GiB"
    if plan.fits is None:
        return f"It may fit: {usage}, before the working space, which only a compile finds."
    return f"It fits: {usage}." if plan.fits else f"It does not fit: it needs at least {usage}."
