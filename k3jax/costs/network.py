"""How long a collective takes on the links between the devices that take part in it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from k3jax.parallel.chips import GPUS_A_HOST, Chip

BETWEEN_GROUPS = "network"  # Between TPU slices, or between hosts of GPUs.
WITHIN_CHIP = 6  # The link between a tpu7x chip's two devices is this many times any other.
# Estimates of the seconds that the smallest transfer takes.
TORUS_HOP, NVLINK_COLLECTIVE, NETWORK_COLLECTIVE = 1e-6, 5e-6, 25e-6


class Transfer(NamedTuple):
    seconds: float
    links: frozenset[str]  # Two transfers can run at once only on different links.


class _Side(NamedTuple):
    """How a group of devices lies along one side of a torus."""

    name: str
    chips: int
    stride: int  # As many other groups lie in between, and share its links.
    directions: int  # 2 if the group closes a ring, so that each chip can send both ways.


class Network:
    """Takes the devices as the mesh lays them out, with an array axis for each of its `axes`."""

    def __init__(self, chip: Chip, devices: np.ndarray, axes: Sequence[str]):
        self.chip, self._devices, self._axes = chip, devices, tuple(axes)
        coords = np.array([getattr(device, "coords", ()) for device in devices.flat])
        self._sides = (np.ptp(coords, axis=0) + 1).tolist() if chip.platform == "tpu" else []

    def group(self, axes: Sequence[str]) -> list[Any]:
        """The first set of devices that differ only along these axes. All the sets lie alike."""
        return list(self._devices[*(slice(None) if x in axes else 0 for x in self._axes)].flat)

    def transfer(
        self, kind: str, axes: Sequence[str], size: float, pairs: Sequence[tuple[int, int]] = ()
    ) -> Transfer:
        """`size` is the bytes of the collective's largest array on one device."""
        devices = self.group(axes)
        if kind == "all-reduce":
            half = self.transfer("all-gather", axes, size)
            return Transfer(2 * half.seconds, half.links)
        near = [device for device in devices if self._home(device) == self._home(devices[0])]
        times = {}
        if len(near) < len(devices):
            far = size * (1 if pairs else 1 - len(near) / len(devices))
            # In a gather, each device fetches a part from afar and passes it on to those near it.
            sharers = 1 if pairs or "all-to-all" in kind else len(near)
            times[BETWEEN_GROUPS] = far / sharers / self.chip.dcn_bytes_per_s
        if len(near) > 1 and self.chip.platform == "gpu":
            share = (len(near) - 1) / (len(devices) if "all-to-all" in kind else len(near))
            times["NVLink"] = size * (1 if pairs else share) / self.chip.ici_bytes_per_s
        elif len(near) > 1:
            times |= self._on_torus(kind, near, size, pairs)
        return Transfer(max(times.values(), default=0), frozenset(times))

    def latency(self, kind: str, axes: Sequence[str]) -> float:
        """What a collective takes besides `transfer`. An all-reduce goes there and back."""
        devices = self.group(axes)
        if len({self._home(device) for device in devices}) > 1:
            return NETWORK_COLLECTIVE
        if self.chip.platform == "gpu":
            return NVLINK_COLLECTIVE
        coords = np.array([device.coords for device in devices])
        sides = filter(None, (self._side(coords, i) for i in range(len(self._sides))))
        hops = sum(x.stride * (x.chips // 2 if x.directions == 2 else x.chips - 1) for x in sides)
        return TORUS_HOP * max(hops, 1) * (2 if kind == "all-reduce" else 1)

    def _home(self, device: Any) -> int:
        return getattr(device, "slice_index", 0) if self._sides else device.id // GPUS_A_HOST

    def _on_torus(
        self, kind: str, devices: list[Any], size: float, pairs: Sequence[tuple[int, int]]
    ) -> dict[str, float]:
        """The time for which the links along each side are busy."""
        chip, coords = self.chip, np.array([device.coords for device in devices])
        link = chip.ici_bytes_per_s * chip.devices / (2 * chip.sides)  # One way, between two chips.
        sides = {i: side for i in range(len(self._sides)) if (side := self._side(coords, i))}
        chips = math.prod(side.chips for side in sides.values())
        if not sides:
            return {"chip": size * (1 if pairs else 1 / 2) / (WITHIN_CHIP * link)}
        if pairs:
            hops = np.abs([coords[source] - coords[target] for source, target in pairs])
            loads = {}
            for i, side in sides.items():
                is_ring = side.directions == 2
                way = np.minimum(hops[:, i], self._sides[i] - hops[:, i]) if is_ring else hops[:, i]
                load = max(way.sum() / (2 * len(devices)), side.stride * way.any())
                loads[side.name] = chip.devices * size * load / link
            return loads
        if "all-to-all" in kind:
            # The busiest link is the middle one: each half of a line sends half its data across.
            return {
                side.name: chip.devices
                * size
                * side.chips
                * side.stride
                / 4
                / side.directions
                / link
                for side in sides.values()
            }
        # A gather passes each part around once, on all its sides at the same time. A chip takes it
        # in once, however many of its devices are in the group.
        groups_on_a_chip = chip.devices * chips / len(devices)
        rate = link * sum(side.directions / side.stride for side in sides.values())
        seconds = groups_on_a_chip * size * (1 - 1 / chips) / rate
        return {side.name: seconds for side in sides.values()}

    def _side(self, coords: np.ndarray, i: int) -> _Side | None:
        places = np.unique(coords[:, i])
        if len(places) == 1:
            return None
        stride = int(np.diff(places).min())
        is_ring = len(places) * stride == self._sides[i] and self.chip.wraps(self._sides, i)
        return _Side("xyz"[i], len(places), stride, 2 if is_ring else 1)
