"""TPU slices and groups of GPUs that can be compiled for but not run on."""

import dataclasses
import importlib.util
import itertools
import math
import os
import re
from typing import Any

from k3jax.errors import UserError, require
from k3jax.extras import install_command
from k3jax.parallel.chips import CHIPS, GPUS_A_HOST, Chip
from k3jax.planning.gpus import absent_gpus

# libtpu reads these when it loads.
OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",  # Or libtpu asks a cloud metadata server which machine it is on.
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",  # Any valid type; it is not the target.
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def chip_of(topology: str) -> Chip:
    name, _, shape = topology.partition(":")
    tpus, gpus = (
        ", ".join(name for name, chip in CHIPS.items() if chip.platform == platform)
        for platform in ("tpu", "gpu")
    )
    require(
        name in CHIPS and re.fullmatch("x".join([r"[1-9]\d*"] * CHIPS[name].sides), shape),
        f"The topology must be a TPU ({tpus}) and its slice's shape, as in v5p:8x8x16 or v6e:4x4, "
        f"or a GPU ({gpus}) and how many, as in h100:16; not {topology}.",
    )
    return CHIPS[name]


def slices_of(name: str) -> list[str]:
    """From 4 TPUs or one GPU up, each twice the last and as near a cube as it can be."""
    chip, found = CHIPS[name], []
    sides = [1] if chip.cuda else [2, 2, 1][: chip.sides]
    while math.prod(sides) <= chip.most_chips:
        found.append(f"{name}:{'x'.join(map(str, sides))}")
        sides = sorted([2 * min(sides), *sorted(sides)[1:]])
    return found


@dataclasses.dataclass(frozen=True, kw_only=True)
class PaperDevice:
    """Stands for a device in a plan that is made with no compiler."""

    id: int
    device_kind: str
    platform: str
    num_cores: int
    slice_index: int
    coords: tuple[int, ...]  # Of its chip, in its slice.
    core_on_chip: int


def _paper_devices(chip: Chip, sides: list[int], slices: int) -> list[PaperDevice]:
    """In JAX's order, in which x changes fastest."""
    x, y, z = (*sides, 1, 1)[:3]
    places = itertools.product(*map(range, (slices, z, y, x, chip.devices)))
    return [
        PaperDevice(
            id=number,
            device_kind=chip.kind,
            platform=chip.platform,
            num_cores=chip.cores,
            slice_index=place[0],
            coords=place[3:0:-1],
            core_on_chip=place[4],
        )
        for number, place in enumerate(places)
    ]


def _check_gpus(chip: Chip, count: int, slices: int) -> None:
    require(slices == 1, "--slices is for TPUs; give the number of all the GPUs in --topology.")
    require(
        count <= chip.most_chips and (count <= GPUS_A_HOST or count % GPUS_A_HOST == 0),
        f"A plan takes up to {GPUS_A_HOST} GPUs on one host, or whole hosts of {GPUS_A_HOST} up to "
        f"{chip.most_chips:,} GPUs, not {count:,}.",
    )


def absent_devices(topology: str, slices: int = 1, on_paper: bool = False) -> list[Any]:
    """Must come before JAX has looked for devices."""
    chip = chip_of(topology)
    sides = list(map(int, topology.partition(":")[2].split("x")))
    chips = math.prod(sides)
    require(slices >= 1, f"--slices must be at least 1, not {slices}.")
    if chip.cuda:
        _check_gpus(chip, chips, slices)
        # XLA warns that, with no GPU to ask, it cannot size a library's sort and uses its own.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    require(
        on_paper or chip.cuda or importlib.util.find_spec("libtpu"),
        "The TPU compiler is not installed. Add --nocompile for a rough plan, or on x86-64 Linux "
        f"run: {install_command('tpu')}",
    )
    os.environ.update(OFFLINE)
    import jax
    from jax.experimental import topologies

    jax.config.update("jax_platforms", "cpu")
    if on_paper:
        require(
            chips <= chip.most_chips,
            f"{topology} has {chips:,} chips, and the largest slice {chip.most_chips:,}; use a "
            "smaller one, with --slices.",
        )
        return _paper_devices(chip, sides, slices)
    if chip.cuda:
        return absent_gpus(chip, chips)
    try:
        return topologies.get_topology_desc(topology, "tpu", num_slices=slices).devices
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise UserError(
            f"The TPU compiler knows no slice {topology} ({str(error).splitlines()[0]}); give a "
            "shape that Cloud TPU rents, from 2x2 or 2x2x1 up."
        ) from error
