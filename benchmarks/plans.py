"""Plans each preset for its slice or its GPUs, and prints the table in docs/planning.md.

    python -m benchmarks.plans [ROW ...]

Each compile takes minutes on two cores. Without libtpu, a TPU's memory is only estimated. It exits
with 1 if a job does not fit.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
from typing import Any

from k3jax.checking.report import markdown_table
from k3jax.parallel.chips import GIB
from k3jax.parallel.mesh import describe_mesh
from k3jax.planning.topology import chip_of

ROWS = {  # A preset, a topology, and any other options.
    "k3": "k3 v5p:8x8x16",
    "k3_tpu7x": "k3_tpu7x tpu7x:8x8x16",
    "k3_1m": "k3_1m v5p:8x8x16",
    "k3_lora": "k3_lora v5p:2x4x4",
    "k31": "k31 v5p:8x8x16",
    "k31_lora": "k31_lora v5p:2x4x4",
    "kimi_linear": "kimi_linear v5p:2x2x2",
    "kimi_linear_h100": "kimi_linear h100:16 --config.data.batch_size=16 --config.mesh.data=1 "
    "--config.mesh.fsdp=2",
    "kimi_linear_served": "kimi_linear h100:2 --serve",
    "small_l4": "small l4:1",
}


def table_row(preset: str, topology: str, plan: dict[str, Any]) -> dict[str, str]:
    memory = f"{sum(plan['memory'].values()) / GIB:.1f} of {plan['memory_limit'] / GIB:.1f}"
    if plan["fits"] is None:
        memory = f"About {plan['traced_memory'] / GIB:.0f} of {plan['memory_limit'] / GIB:.1f}"
    row = {
        "Preset": f"`{preset}`",
        "Topology": f"`{topology}`",
        "Mesh": describe_mesh(plan["mesh"]),
    }
    if "cache_tokens" in plan:
        served = f"Serving, with a cache of {plan['cache_tokens']:,} tokens"
        job = served if plan["fits"] else "Does not fit"
        return row | {"Rows x tokens": job, "GiB per device": memory}
    host = f", and {plan['host_memory'] / GIB:.0f} on the host" if plan["host_memory"] else ""
    times = {
        name.capitalize(): f"{seconds:.3g} s, {plan['mfu'][name]:.0%}"
        for name, seconds in plan["step_seconds"].items()
    }
    return row | {
        "Rows x tokens": f"{plan['batch_size']:,} x {plan['sequence_length']:,}",
        "GiB per device": memory + host,
        "`model.remat`": f"`{plan['remat']}`",
        **(times if plan["fits"] is not False else dict.fromkeys(times, "Does not fit")),
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", choices=ROWS, help="(default: all)")
    rows, failed = [], False
    for name in parser.parse_args().rows or ROWS:
        preset, topology, *others = ROWS[name].split()
        options = ["plan", f"--config={preset}", f"--topology={topology}", "--json", *others]
        if chip_of(topology).platform == "tpu" and not importlib.util.find_spec("libtpu"):
            options.append("--nocompile")
        command = [sys.executable, "-m", "k3jax", *options]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        rows += [table_row(preset, topology, json.loads(done.stdout))] if done.stdout else []
        failed |= done.returncode != 0
    print(markdown_table(rows))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
