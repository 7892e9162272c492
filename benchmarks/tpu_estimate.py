"""Estimates our KDA kernels beside tokamax's, on TPUs that are not there.

    python -m benchmarks.tpu_estimate                  # The main job: about 5 minutes on two cores
    python -m benchmarks.tpu_estimate --tables main shapes decode layer pieces --plot kda.svg

tokamax and the plot need the `benchmarks` dependency group.
"""

import argparse
import concurrent.futures
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.estimator import CHIPS, CostError, estimate
from k3jax.checking.report import markdown_table

PASSES = {"Forward": False, "With backward": True}
SHAPES = {
    "96 heads": {"heads": 96},
    "6 heads x 65,536": {"heads": 6, "tokens": 65_536},
    "3 heads x 65,536": {"heads": 3, "tokens": 65_536},
    "8 rows x 1,024": {"batch": 8, "tokens": 1024},
}

type Row = dict[str, Any]


def _report(target: str, chip: str, **arguments: Any) -> dict[str, Any]:
    report = estimate(f"benchmarks.tpu_targets:{target}", chip, **arguments)
    if report["gaps"]:
        raise CostError(f"{target} on {chip} has gaps: {'; '.join(report['gaps'])}")
    return report


def _against_tokamax(chip: str, **job: Any) -> Row:
    ours = _report("ours", chip, **job)
    row = {"HBM floor": round(ours["io_floor_us"]), "Ours": round(ours["time_us"])}
    if importlib.util.find_spec("tokamax"):
        theirs = _report("tokamax", chip, **job)["time_us"]
        row |= {"tokamax": round(theirs), "Speed-up": round(theirs / ours["time_us"], 2)}
    return row


def _main_row(chip: str, backward: bool) -> Row:
    row = _against_tokamax(chip, backward=backward)
    packed = _report("ours", chip, backward=backward, packed=True)["time_us"]
    return row | {"Ours, packed": f"{packed / row['Ours'] - 1:+.0%}"}


def _decode_row(chip: str) -> Row:
    one, two = (_report("decode", chip, steps=steps) for steps in (1, 2))
    ours, floor = two["time_us"] - one["time_us"], one["io_floor_us"]
    plain = _report("decode", chip, steps=1, implementation="xla")["time_us"]
    return {
        "HBM floor": round(floor),
        "Ours": round(ours),
        "Over the floor": round(ours / floor, 2),
        "XLA": round(plain),
    }


def _layer_row(chip: str, backward: bool) -> Row:
    fused = _report("layer", chip, backward=backward)
    # On tpu7x, XLA sends this one's copies to the SparseCores.
    plain = estimate("benchmarks.tpu_targets:layer", chip, backward=backward, fused=False)
    kda = sum(op["time_us"] for op in fused["ops"] if "kda_" in op["name"])
    return {
        "Layer": round(fused["time_us"]),
        "KDA": round(kda),
        "Convolution and norm": round(fused["pallas_us"] - kda),
        "Layer, with those two left to XLA": "has gaps"
        if plain["gaps"]
        else round(plain["time_us"]),
    }


def _piece_row(chip: str, backward: bool) -> Row:
    whole, piece = (_report(name, chip, backward=backward)["time_us"] for name in ("ours", "piece"))
    return {"Whole row": round(whole), "Piece": round(piece), "Ratio": round(piece / whole, 2)}


def _rows(table: str, chips: Sequence[str]) -> list[tuple[Row, Callable[..., Row], Row]]:
    """Each row's labels, the function that estimates the rest, and its arguments."""
    if table == "decode":
        return [({"Chip": chip}, _decode_row, {"chip": chip}) for chip in chips]
    functions: dict[str, Any] = {
        "main": _main_row,
        "shapes": _against_tokamax,
        "layer": _layer_row,
        "pieces": _piece_row,
    }
    jobs = (
        [({"Job": name}, job) for name, job in SHAPES.items()] if table == "shapes" else [({}, {})]
    )
    return [
        (
            label | {"Pass": name, "Chip": chip},
            functions[table],
            job | {"chip": chip, "backward": backward},
        )
        for label, job in jobs
        for name, backward in PASSES.items()
        for chip in chips
    ]


def _fill(labels: Row, function: Callable[..., Row], arguments: Row) -> Row:
    try:
        row = labels | function(**arguments)
    except CostError as error:
        row = labels | {"Failed": str(error)}
    print(row, file=sys.stderr)
    return row


def plot(rows: list[Row], path: Path) -> None:
    """Draws the main table."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.9), layout="constrained")
    colours = {"tokamax": "#9aa0a6", "Ours": "#1a73e8", "HBM floor": "#202124"}
    for axes, name in zip(figure.subplots(1, 2), PASSES, strict=True):
        chosen = [row for row in rows if row["Pass"] == name]
        for place, (series, colour) in enumerate(colours.items()):
            heights = [row.get(series, 0) / 1000 for row in chosen]
            positions = [i + 0.28 * (place - 1) for i in range(len(chosen))]
            bars = axes.bar(positions, heights, 0.26, color=colour, label=series)
            axes.bar_label(bars, fmt="%.2f", fontsize=8)
        axes.set_xticks(range(len(chosen)), [row["Chip"] for row in chosen])
        axes.set(title=name, ylabel="Estimated ms")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    tables = ["main", "shapes", "decode", "layer", "pieces"]
    parser.add_argument("--tables", nargs="+", choices=tables, default=["main"])
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=["v5e", "v6e", "tpu7x"])
    parser.add_argument("--json", type=Path, help="a file for the rows")
    parser.add_argument("--plot", type=Path, help="an image file for the main table")
    options = parser.parse_args(argv)
    if options.plot and not ("main" in options.tables and importlib.util.find_spec("matplotlib")):
        parser.error("--plot needs the main table and matplotlib")
    for path in filter(None, (options.json, options.plot)):
        path.parent.mkdir(parents=True, exist_ok=True)
    if not importlib.util.find_spec("tokamax"):
        print("To compare with tokamax: sh scripts/setup.sh --group benchmarks", file=sys.stderr)

    results = {}
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        for table in options.tables:
            results[table] = list(pool.map(lambda row: _fill(*row), _rows(table, options.chips)))
            print(
                f"\n{table}: compiler estimates, in µs\n\n{markdown_table(results[table])}",
                flush=True,
            )
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    if options.plot:
        plot(results["main"], options.plot)
    return int(any("Failed" in row for rows in results.values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
