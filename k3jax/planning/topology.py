"""TPU slices that can be compiled for but not run on, and their makers' figures."""

import dataclasses
import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

from k3jax.errors import UserError, require
from k3jax.extras import install_command

GIB = 2**30
# libtpu reads these when it loads.
OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",  # Or libtpu asks a cloud metadata server which machine it is on.
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",  # Any valid type; it is not the target.
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


@dataclasses.dataclass(frozen=True)
class Chip:
    """One JAX device, which is half of a tpu7x chip. Links are counted in one direction."""

    kind: str  # As JAX names it.
    devices: int  # Of one chip.
    sides: int  # Of a slice's shape.
    most_chips: int  # In a slice.
    hbm_gib: float  # What the runtime leaves to a program.
    hbm_bytes_per_s: float
    ici_bytes_per_s: float  # All its links to other chips of the slice, together.
    dcn_bytes_per_s: float  # Its share of the network between slices.

    @property
    def hbm_bytes(self) -> int:
        return int(self.hbm_gib * GIB)


CHIPS = {
    "v5e": Chip("TPU v5 lite", 1, 2, 256, 15.75, 819e9, 200e9, 3.125e9),
    "v5p": Chip("TPU v5", 1, 3, 6144, 95, 2765e9, 600e9, 6.25e9),
    "v6e": Chip("TPU v6 lite", 1, 2, 256, 31.25, 1640e9, 400e9, 12.5e9),
    "tpu7x": Chip("TPU7x", 2, 3, 9216, 94.75, 3690e9, 300e9, 6.25e9),
}


def chip_of(topology: str) -> Chip:
    name, _, shape = topology.partition(":")
    require(
        name in CHIPS and re.fullmatch("x".join([r"[1-9]\d*"] * CHIPS[name].sides), shape),
        f"The topology must be a chip ({', '.join(CHIPS)}) and its slice's shape, as in v5p:8x8x16 "
        f"or v6e:4x4, not {topology}.",
    )
    return CHIPS[name]


def slices_of(name: str) -> list[str]:
    """A chip's slices from 4 chips up, each twice the last and as near a cube as it can be."""
    chip, found = CHIPS[name], []
    sides = [2, 2, 1][: chip.sides]
    while math.prod(sides) <= chip.most_chips:
        found.append(f"{name}:{'x'.join(map(str, sides))}")
        sides = sorted([2 * min(sides), *sorted(sides)[1:]])
    return found


class PaperDevice(NamedTuple):
    """Stands for a device in a plan that is made from the shapes alone."""

    device_kind: str
    slice_index: int
    platform: str = "tpu"


def absent_devices(topology: str, slices: int = 1, on_paper: bool = False) -> list[Any]:
    """Must come before JAX has looked for devices."""
    chip = chip_of(topology)
    require(slices >= 1, f"--slices must be at least 1, not {slices}.")
    require(
        on_paper or importlib.util.find_spec("libtpu"),
        "The TPU compiler is not installed. Add --nocompile for a rough plan, or on x86-64 Linux "
        f"run: {install_command('tpu')}",
    )
    os.environ.update(OFFLINE)
    import jax
    from jax.experimental import topologies

    jax.config.update("jax_platforms", "cpu")
    if on_paper:
        chips = math.prod(map(int, topology.partition(":")[2].split("x")))
        require(
            chips <= chip.most_chips,
            f"{topology} has {chips:,} chips, and the largest slice {chip.most_chips:,}; use a "
            "smaller one, with --slices.",
        )
        each = chips * chip.devices
        return [PaperDevice(chip.kind, number // each) for number in range(slices * each)]
    try:
        return topologies.get_topology_desc(topology, "tpu", num_slices=slices).devices
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise UserError(
            f"The TPU compiler knows no slice {topology} ({str(error).splitlines()[0]}); give a "
            "shape that Cloud TPU rents, from 2x2 or 2x2x1 up."
        ) from error
