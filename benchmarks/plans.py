"""Plans each pod preset for its slice, and prints the table in docs/pods.md.

    python -m benchmarks.plans [PRESET ...]

Each compile takes 5 to 20 minutes on two cores. It exits with 1 if a preset does not fit.
"""

import argparse
import json
import math
import subprocess
import sys

from k3jax.planning.topology import GIB

SLICES = {
    "k3": "v5p:8x8x16",
    "k3_tpu7x": "tpu7x:8x8x16",
    "k3_1m": "v5p:8x8x16",
    "kimi_linear": "v5p:2x2x2",
}
COLUMNS = ("Preset", "Slice", "Mesh", "Rows x tokens", "GiB a device", "Sent", "FLOPs", "Step")


def table_row(preset: str, plan: dict) -> list[str]:
    seconds = plan["least_seconds"]
    limit = max(seconds, key=seconds.get) if seconds else None
    memory = f"{sum(plan['memory'].values()) / GIB:.1f} of {plan['memory_limit'] / GIB:.1f}"
    return [
        f"`{preset}`",
        f"`{SLICES[preset]}`, {math.prod(plan['mesh'].values()):,} devices",
        ", ".join(f"{axis} {size}" for axis, size in plan["mesh"].items() if size > 1),
        f"{plan['batch_size']:,} x {plan['sequence_length']:,}",
        memory + (f"; {plan['host_memory'] / GIB:.0f} on the host" if plan["host_memory"] else ""),
        f"{sum(each['bytes_sent'] for each in plan['collectives']) / GIB:,.0f} GiB",
        f"{sum(plan['flops'].values()):.2e}",
        f"{seconds[limit]:.3g} s or more ({limit})" if plan["fits"] else "Does not fit",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("presets", nargs="*", choices=SLICES, help="(default: all)")
    status = 0
    presets = parser.parse_args().presets or SLICES
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for preset in presets:
        options = ["plan", f"--config={preset}", f"--topology={SLICES[preset]}", "--json"]
        command = [sys.executable, "-m", "k3jax", *options]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        if done.stdout:
            print(f"| {' | '.join(table_row(preset, json.loads(done.stdout)))} |", flush=True)
        status |= done.returncode != 0
    return status


if __name__ == "__main__":
    sys.exit(main())
