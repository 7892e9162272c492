"""The one mesh that everything runs on."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils

from k3jax.errors import require
from k3jax.parallel.ragged import vet_exchange
from k3jax.settings import from_dict


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshConfig:
    """The size of each axis. One may be -1, which takes the devices that the others leave."""

    data: int = -1
    fsdp: int = 1
    expert: int = 1
    context: int = 1
    tensor: int = 1


def count_slices(devices: Sequence[Any]) -> int:
    """How many TPU slices these are. Between slices there is only the data centre's network."""
    is_tpu = devices[0].platform == "tpu"
    return len({getattr(device, "slice_index", 0) for device in devices}) if is_tpu else 1


def describe_mesh(shape: Any) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in shape.items() if size != 1) or "data=1"


def make_mesh(devices: Sequence[Any] | None = None, **sizes: int) -> jax.sharding.Mesh:
    """Lays the devices (all, by default) out on explicit axes, sized as in `MeshConfig`.

    Only `data` runs across TPU slices.
    """
    devices = list(devices or jax.devices())
    shape = mesh_shape(devices, sizes)
    grid = lay_out(devices, shape)
    mesh = jax.sharding.Mesh(grid, tuple(shape), (jax.sharding.AxisType.Explicit,) * len(shape))
    # A plan's devices are not among JAX's own, and can run nothing.
    if shape["expert"] > 1 and devices[0].platform == "gpu" and devices[0] in jax.devices():
        vet_exchange(mesh, "expert")
    return mesh


def lay_out(devices: Sequence[Any], shape: dict[str, int]) -> np.ndarray:
    """An array of the devices, with an axis for each of the mesh's."""
    slices = count_slices(devices)
    within = (shape["data"] // slices, *list(shape.values())[1:])
    # Five axes seldom match the sides of a torus.
    if slices == 1:
        return mesh_utils.create_device_mesh(within, devices, allow_split_physical_axes=True)
    across = (slices, 1, 1, 1, 1)
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )


def mesh_shape(devices: Sequence[Any], sizes: dict[str, int]) -> dict[str, int]:
    """The size of every axis, in their order."""
    asked, slices = dataclasses.asdict(from_dict(MeshConfig, sizes, "mesh.")), count_slices(devices)
    for axis, size in asked.items():
        require(size >= 1 or size == -1, f"mesh.{axis} must be at least 1, or -1, not {size}.")
    shape = dict(asked)
    if free := [axis for axis, size in asked.items() if size == -1]:
        # If several are -1, `data` spans the slices and the innermost takes the devices.
        shape |= {axis: slices if axis == "data" else 1 for axis in free}
        shape[free[-1]] *= max(1, len(devices) // math.prod(shape.values()))
    require(
        shape["data"] % slices == 0,
        f"mesh.data spans the {slices} slices, so it must be -1 or a multiple of {slices}, not "
        f"{shape['data']}.",
    )
    inside = math.prod(shape.values()) // shape["data"]
    require(
        slices == 1 or len(devices) // slices % inside == 0,
        f"Only mesh.data can span the {slices} slices; the product of the other axes, {inside}, "
        f"must divide one slice's {len(devices) // slices:,} devices.",
    )
    mend = f"the axes' product must be {len(devices)}, and one mesh.AXIS may be -1 to take the rest"
    if free:
        mend = f"the product of the axes that are not -1 must divide {len(devices)}"
    require(
        math.prod(shape.values()) == len(devices),
        f"A mesh of {describe_mesh(asked)} does not fit the {len(devices):,} "
        f"{devices[0].platform} device(s); {mend}.",
    )
    return shape
