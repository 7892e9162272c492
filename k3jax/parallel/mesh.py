"""The one mesh that everything runs on."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax

from k3jax.errors import require


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshConfig:
    """The size of each axis. One may be -1, which takes the devices that the others leave."""

    data: int = -1
    fsdp: int = 1
    expert: int = 1
    context: int = 1
    tensor: int = 1


def make_mesh(devices: Sequence[Any] | None = None, **sizes: int) -> jax.sharding.Mesh:
    """Lays the devices (all, by default) out on explicit axes, sized as in `MeshConfig`."""
    devices = list(devices or jax.devices())
    shape = dataclasses.asdict(MeshConfig(**sizes))
    for axis, size in shape.items():
        require(size >= 1 or size == -1, f"mesh.{axis} must be at least 1, or -1, not {size}.")
    for axis in ("expert", "context", "tensor"):
        require(
            shape[axis] == 1,
            f"mesh.{axis} must be 1: only mesh.data and mesh.fsdp can be larger so far.",
        )
    free = [axis for axis, size in shape.items() if size == -1]
    fixed = math.prod(size for size in shape.values() if size != -1)
    if free and len(devices) % fixed == 0:
        # If both are -1, the inner axis takes the devices.
        shape |= dict.fromkeys(free, 1) | {free[-1]: len(devices) // fixed}
    require(
        math.prod(shape.values()) == len(devices),
        f"mesh.data={shape['data']} and mesh.fsdp={shape['fsdp']} do not fit the {len(devices)} "
        f"{devices[0].platform} device(s) here; their product must be {len(devices)}.",
    )
    return jax.make_mesh(tuple(shape.values()), tuple(shape), devices=devices)
