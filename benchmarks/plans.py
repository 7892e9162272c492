"""Plans each pod preset for its slice, and prints the table in docs/planning.md.

    python -m benchmarks.plans [PRESET ...]

Each compile takes 5 to 20 minutes on two cores. It exits with 1 if a preset does not fit.
"""

import argparse
import json
import subprocess
import sys
from typing import Any

from benchmarks.tables import markdown_table
from k3jax.parallel.mesh import describe_mesh
from k3jax.planning.topology import GIB

SLICES = {
    "k3": "v5p:8x8x16",
    "k3_tpu7x": "tpu7x:8x8x16",
    "k3_1m": "v5p:8x8x16",
    "k3_lora": "v5p:2x4x4",
    "kimi_linear": "v5p:2x2x2",
}


def table_row(preset: str, plan: dict[str, Any]) -> dict[str, str]:
    memory = f"{sum(plan['memory'].values()) / GIB:.1f} of {plan['memory_limit'] / GIB:.1f}"
    host = f", and {plan['host_memory'] / GIB:.0f} on the host" if plan["host_memory"] else ""
    seconds, limit = max(((x, name) for name, x in plan["least_seconds"].items()), default=(0, ""))
    return {
        "Preset": f"`{preset}`",
        "Slice": f"`{SLICES[preset]}`",
        "Mesh": describe_mesh(plan["mesh"]),
        "Rows x tokens": f"{plan['batch_size']:,} x {plan['sequence_length']:,}",
        "GiB a device": memory + host,
        "FLOPs": f"{sum(plan['flops'].values()):.2e}",
        "Step": f"{seconds:.3g} s ({limit})" if plan["fits"] else "Does not fit",
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("presets", nargs="*", choices=SLICES, help="(default: all)")
    rows, failed = [], False
    for preset in parser.parse_args().presets or SLICES:
        options = ["plan", f"--config={preset}", f"--topology={SLICES[preset]}", "--json"]
        command = [sys.executable, "-m", "k3jax", *options]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        rows += [table_row(preset, json.loads(done.stdout))] if done.stdout else []
        failed |= done.returncode != 0
    print(markdown_table(rows))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
