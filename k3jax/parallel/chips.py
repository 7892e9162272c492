"""The one table of chips, with their makers' figures. Reading it does not import JAX."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from k3jax.errors import require

GIB = 2**30
GPUS_A_HOST = 8


class Cuda(NamedTuple):
    """What the compiler must know of a GPU."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # The most shared memory that one block may have.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chip:
    """One JAX device, which is half of a tpu7x chip. Links are counted in one direction."""

    kind: str  # As JAX names it.
    peak_flops: float  # Dense bfloat16 FLOP/s.
    hbm_gib: float  # What the runtime, or a GPU's driver, leaves to a process.
    hbm_bytes_per_s: float
    vector_ops_per_s: float  # On 32-bit integers. An estimate: lanes, times ALUs, times the clock.
    ici_bytes_per_s: float  # All its links to other chips of the slice or host, together.
    dcn_bytes_per_s: float  # Its share of the network between slices or hosts.
    host_bytes_per_s: float = 16e9  # Over PCIe. For TPUs this is an estimate.
    matmul_side: int = 128  # What a matmul's depth and width are padded to.
    float32_passes: float = 6  # How many times longer an exact float32 matmul takes.
    most_chips: int  # In a slice. For GPUs, where a search gives up.
    sides: int = 1  # Of a slice's shape.
    devices: int = 1  # Of one chip.
    cores: int = 1  # That share a TPU kernel's grid.
    cuda: Cuda | None = None
    same_peak: tuple[str, ...] = ()  # Its other names, and its variants that compute as fast.

    @property
    def platform(self) -> str:
        return "gpu" if self.cuda else "tpu"

    def wraps(self, sides: Sequence[int], side: int) -> bool:
        """Whether a TPU slice of this shape has links from one end of a side to the other."""
        return all(size % 4 == 0 for size in sides) if self.sides == 3 else sides[side] == 16

    @property
    def hbm_bytes(self) -> int:
        """What a job can count on. Of a GPU, that is the share which JAX reserves at its start."""
        return int(self.hbm_gib * GIB * (gpu_memory_fraction() if self.cuda else 1))


def gpu_memory_fraction() -> float:
    """JAX's own setting, by either of its names."""
    names = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
    name = next((name for name in names if os.environ.get(name)), None)
    text = os.environ[name] if name else "0.75"
    require(
        re.fullmatch(r"0?\.\d+|1(\.0*)?", text) and float(text),
        f"{name} must be a fraction, such as 0.9, not {text}.",
    )
    return float(text)


_H100 = Chip(
    kind="NVIDIA H100 80GB HBM3",
    peak_flops=989e12,
    hbm_gib=79.1,
    hbm_bytes_per_s=3350e9,
    vector_ops_per_s=16.7e12,
    ici_bytes_per_s=450e9,
    dcn_bytes_per_s=50e9,
    host_bytes_per_s=64e9,
    matmul_side=16,
    float32_passes=989 / 67,
    most_chips=4096,
    cuda=Cuda((9, 0), 132, 232_448),
)
# Those that can be planned for, by their names in a topology.
CHIPS = {
    "v5e": Chip(
        kind="TPU v5 lite",
        same_peak=("TPU v5e",),
        peak_flops=197e12,
        hbm_gib=15.75,
        hbm_bytes_per_s=819e9,
        vector_ops_per_s=6.1e12,
        ici_bytes_per_s=200e9,
        dcn_bytes_per_s=3.125e9,
        most_chips=256,
        sides=2,
    ),
    "v5p": Chip(
        kind="TPU v5",
        same_peak=("TPU v5p",),
        peak_flops=459e12,
        hbm_gib=95,
        hbm_bytes_per_s=2765e9,
        vector_ops_per_s=14.3e12,
        ici_bytes_per_s=600e9,
        dcn_bytes_per_s=6.25e9,
        most_chips=6144,
        sides=3,
        cores=2,
    ),
    "v6e": Chip(
        kind="TPU v6 lite",
        same_peak=("TPU v6e",),
        peak_flops=918e12,
        hbm_gib=31.25,
        hbm_bytes_per_s=1640e9,
        vector_ops_per_s=7.2e12,
        ici_bytes_per_s=400e9,
        dcn_bytes_per_s=12.5e9,
        matmul_side=256,
        most_chips=256,
        sides=2,
    ),
    "tpu7x": Chip(
        kind="TPU7x",
        peak_flops=2307e12 / 2,
        hbm_gib=94.75,
        hbm_bytes_per_s=3690e9,
        vector_ops_per_s=9e12,
        ici_bytes_per_s=300e9,
        dcn_bytes_per_s=6.25e9,
        matmul_side=256,
        most_chips=9216,
        sides=3,
        devices=2,
    ),
    "h100": _H100,
    "h200": dataclasses.replace(_H100, kind="NVIDIA H200", hbm_gib=139.7, hbm_bytes_per_s=4800e9),
    "a100": Chip(
        kind="NVIDIA A100-SXM4-80GB",
        same_peak=("NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB", "NVIDIA A100 80GB PCIe"),
        peak_flops=312e12,
        hbm_gib=79.1,
        hbm_bytes_per_s=2039e9,
        vector_ops_per_s=9.7e12,
        ici_bytes_per_s=300e9,
        dcn_bytes_per_s=25e9,
        host_bytes_per_s=32e9,
        matmul_side=16,
        float32_passes=312 / 19.5,
        most_chips=4096,
        cuda=Cuda((8, 0), 108, 166_912),
    ),
    "l4": Chip(
        kind="NVIDIA L4",
        peak_flops=121e12,
        hbm_gib=21.9,
        hbm_bytes_per_s=300e9,
        vector_ops_per_s=7.6e12,
        ici_bytes_per_s=32e9,  # PCIe.
        dcn_bytes_per_s=1.5e9,
        host_bytes_per_s=32e9,
        matmul_side=16,
        float32_passes=121 / 30.3,
        most_chips=64,
        cuda=Cuda((8, 9), 58, 101_376),
    ),
}
# Those that cannot be planned for, but whose utilisation a run can report.
_PEAK_ONLY = {"TPU v4": 275e12, "NVIDIA H100 PCIe": 756e12}


def chip_name(device_kind: str) -> str | None:
    """The entry in `CHIPS` that computes as a device of this kind does."""
    kinds = {kind: name for name, chip in CHIPS.items() for kind in (chip.kind, *chip.same_peak)}
    return kinds.get(device_kind)


def peak_flops(device_kind: str) -> float | None:
    """The dense bfloat16 FLOP/s of one JAX device of this kind, or None if it is not known."""
    name = chip_name(device_kind)
    return CHIPS[name].peak_flops if name else _PEAK_ONLY.get(device_kind)
