"""Turns the compiler's dumps into an estimate."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.estimator.chips import CHIPS, CostError
from benchmarks.estimator.compiling import compile_target
from benchmarks.estimator.replay import OpCost, Replay
from benchmarks.estimator.schedule import parse_schedule
from k3jax.checking.report import markdown_table

TOP_LEVEL = "TLP"  # libtpu's name for the program that calls all the others.
_UNMODELLED_HLO = {
    "SparseCore offloads": r'execution_thread="sparsecore"',
    "collectives": r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)"
    r"(-start)?\(",
}


def _dumps(directory: Path, label: str) -> dict[str, Path]:
    """Maps op names to their dump files; a recompiled op keeps its last dump."""
    pattern = re.compile(rf"\d+-(.+)-\d+-{label}\.txt")
    matches = ((pattern.fullmatch(path.name), path) for path in sorted(directory.iterdir()))
    return {match[1]: path for match, path in matches if match}


def _analyze(dump: Path, chip_name: str) -> dict[str, Any]:
    chip = CHIPS[chip_name]
    listings = _dumps(dump / "llo", "packed-bundles-post-ra")
    tables = _dumps(dump / "llo", "pre-delay_hlo-static-per-bundle-utilization")
    hlo = (dump / "hlo.txt").read_text()
    pallas = set(re.findall(r'%(\S+) = .*custom_call_target="tpu_custom_call"', hlo))
    costs: dict[str, OpCost] = {}

    def cost_of(name: str) -> OpCost:
        if name not in costs:
            if name not in listings or name not in tables:
                raise CostError(f"libtpu dumped no schedule for {name}")
            schedule = parse_schedule(name, listings[name].read_text(), tables[name].read_text())
            # An XLA op's scalars are slice offsets; a kernel's may be grid sizes.
            costs[name] = Replay(schedule, chip, cost_of, None if name in pallas else 0).run()
        return costs[name]

    def micros(cycles: float) -> float:
        return round(cycles / chip.clock_hz * 1e6, 2)

    top = cost_of(TOP_LEVEL)
    ops: list[dict[str, Any]] = []
    for name, calls in top.calls.items():
        cost = costs[name]
        ops.append(
            {
                "name": name,
                "kind": "pallas" if name in pallas else "xla",
                "calls": calls,
                "time_us": micros(calls * cost.cycles),
                "issue_us": micros(calls * cost.issue_cycles),
                "hbm_bytes": calls * cost.hbm_bytes,
                "idle": round(cost.idle, 3),
                "utilization": {unit: round(x, 3) for unit, x in cost.utilization.items()},
            }
        )
    ops.sort(key=lambda op: -op["time_us"])

    gaps = [f"{cost.name}: {gap}" for cost in costs.values() for gap in sorted(cost.gaps)]
    gaps += [f"{what} are not timed" for what, p in _UNMODELLED_HLO.items() if re.search(p, hlo)]
    missed = (name for name in listings if name not in costs and not name.startswith("<"))
    gaps += [f"{name}: compiled but never called in the replay" for name in missed]
    gaps += [f"{name}: has no schedule of its own" for name in sorted(pallas - set(listings))]
    facts = json.loads((dump / "facts.json").read_text())
    hbm_bytes = top.hbm_bytes + sum(op["hbm_bytes"] for op in ops)
    pallas_us = round(sum(op["time_us"] for op in ops if op["kind"] == "pallas"), 2)
    return {
        "chip": chip_name,
        "time_us": micros(top.cycles),
        "pallas_us": pallas_us,
        "xla_us": round(micros(top.cycles) - pallas_us, 2),
        "hbm_bytes": hbm_bytes,
        "io_floor_us": round(facts["io_bytes"] / chip.hbm_bytes_per_s * 1e6, 2),
        **facts,
        "gaps": gaps,
        "ops": ops,
    }


def estimate(target: str, chip: str, **arguments: Any) -> dict[str, Any]:
    """Returns a report that JSON can hold. If it lists `gaps`, its time is too low.

    Args:
        target: "module:function". Called with `arguments`, it returns a function and the shapes
            of that one's arguments.
        chip: A key of CHIPS.
    """
    with tempfile.TemporaryDirectory() as folder:
        compile_target(target, chip, arguments, Path(folder))
        return {"target": target, "arguments": arguments, **_analyze(Path(folder), chip)}


def describe(report: dict[str, Any], most_ops: int = 16) -> str:
    """The slowest ops, with how busy each keeps the core's units."""
    rows = [
        {
            "Op": op["name"],
            "µs": op["time_us"],
            "Issuing": op["issue_us"],
            "HBM MB": round(op["hbm_bytes"] / 1e6, 1),
            "Idle": f"{op['idle']:.0%}",
            **{unit: f"{busy:.0%}" for unit, busy in op["utilization"].items()},
        }
        for op in report["ops"][:most_ops]
    ]
    summary = (
        f"Estimate: {report['time_us']:,.0f} µs, of which Pallas {report['pallas_us']:,.0f}. "
        f"The HBM floor is {report['io_floor_us']:,.0f} µs."
    )
    gaps = [f"Incomplete: {gap}" for gap in report["gaps"]]
    return "\n".join([summary, "", markdown_table(rows), *gaps])
