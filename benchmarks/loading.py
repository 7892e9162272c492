"""Loading at size: the peak memory for a checkpoint of 5 GB, and the mapping of all K3's names.

It needs Linux, and 5 GB free in the temporary folder.
"""

import argparse
import dataclasses
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

import k3jax
from benchmarks.checkpoints import write_release
from k3jax.checkpoints.hf_config import read_config
from k3jax.checkpoints.hf_reading import check_tensors
from k3jax.checkpoints.hf_tensors import Tensors
from k3jax.checkpoints.shard_files import Files
from k3jax.model.accounting import abstract_model
from k3jax.model.config import ModelConfig
from k3jax.training.presets import freeze


def five_gigabytes() -> ModelConfig:
    """K3 with its real experts, but fewer of them, and a narrower, shallower trunk."""
    sizes = {"width": 1024, "dense_hidden": 4096, "kda_heads": 8, "mla_heads": 8, "experts": 48}
    return dataclasses.replace(freeze("k3").model, layers="KKKMK", **sizes)  # type: ignore[arg-type]


def measure_load(folder: str, devices: int) -> None:
    """In a process of its own, whose whole peak counts, Python and JAX included."""
    jax.config.update("jax_num_cpu_devices", devices)
    started = time.perf_counter()
    with jax.set_mesh(k3jax.make_mesh(fsdp=2, expert=-1) if devices > 1 else None):
        model = k3jax.load(folder)
    seconds = time.perf_counter() - started
    held = sum(x.nbytes for x in jax.tree.leaves(model))
    [peak] = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    print(
        f"{devices} device(s): {held / 1e9:.2f} GB in {seconds:.0f} s, with a peak of "
        f"{int(peak) * 1024 / held:.2f} times that"
    )


def map_release(folder: Path) -> int:
    """Reads the index and every header, and checks each tensor. Returns the model's bytes."""
    tensors = Tensors(Files(folder))
    model = abstract_model(read_config(folder).plain(tensors.has_packed_experts), "bfloat16")
    check_tensors(tensors, model)
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", nargs=2, help=argparse.SUPPRESS)
    if load := parser.parse_args().load:
        measure_load(load[0], int(load[1]))
        return
    with tempfile.TemporaryDirectory() as folder:
        count, size = write_release(Path(folder), freeze("k3").model, hollow=True)
        started = time.perf_counter()
        held = map_release(Path(folder))
        print(
            f"K3: {count:,} tensors of {size:,} bytes, mapped in "
            f"{time.perf_counter() - started:.1f} s; the packed model is {held / size:.2%} of that"
        )
    with tempfile.TemporaryDirectory() as folder:
        _, size = write_release(Path(folder), five_gigabytes(), hollow=False)
        print(f"A generated checkpoint of {size / 1e9:.2f} GB, with the vision tower:", flush=True)
        for devices in ("1", "8"):
            command = [sys.executable, "-m", "benchmarks.loading", "--load", folder, devices]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
