"""The mesh that a plan is made on."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from k3jax.costs.network import Network
from k3jax.parallel.chips import Chip
from k3jax.parallel.mesh import lay_out, make_mesh, mesh_shape
from k3jax.planning.topology import PaperDevice


def is_on_paper(devices: Sequence[Any]) -> bool:
    return isinstance(devices[0], PaperDevice)


def planned_mesh(
    devices: Sequence[Any], sizes: dict[str, int]
) -> contextlib.AbstractContextManager[Any]:
    """On paper it is abstract: arrays have their shardings, but nothing can be compiled."""
    if not is_on_paper(devices):
        return jax.set_mesh(make_mesh(devices, **sizes))
    shape, device = mesh_shape(devices, sizes), devices[0]
    chip = AbstractDevice(device.device_kind, device.num_cores, device.platform)
    types = (AxisType.Explicit,) * len(shape)
    mesh = AbstractMesh(tuple(shape.values()), tuple(shape), types, abstract_device=chip)
    return jax.sharding.use_abstract_mesh(mesh)


def planned_network(devices: Sequence[Any], chip: Chip) -> Network:
    """The links between the devices, as the current mesh lays them out."""
    shape = dict(jax.sharding.get_abstract_mesh().shape)
    return Network(chip, lay_out(devices, shape), tuple(shape))
