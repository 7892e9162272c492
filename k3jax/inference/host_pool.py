"""The blocks that wait in host memory. Each process keeps its own devices' parts of them."""

import math
from typing import Any

import jax
import numpy as np
from jax import Array

ARRIVING_BYTES = 2**27  # Of each device. They come out of `sizing.SPARE`.


class HostPool:
    """`layout` is that of one block of every replica, [L, replicas, S, W]."""

    def __init__(self, layout: jax.ShapeDtypeStruct, blocks: int):
        self._layout = layout
        self._part = layout.sharding.shard_shape(layout.shape)
        indices = layout.sharding.addressable_devices_indices_map(layout.shape)
        self._replicas = {device: index[1].start or 0 for device, index in indices.items()}
        # Filled now, so that a host that is too small fails at once and not under load.
        self._parts = {x: np.full((blocks, *self._part), 0, layout.dtype) for x in self._replicas}
        self._arriving: dict[tuple[int, int], Any] = {}  # By replica and block, oldest first.
        self._most_arriving = ARRIVING_BYTES // (math.prod(self._part) * layout.dtype.itemsize)

    def put(self, replica: int, block: int, data: Array) -> None:
        """Begins the transfer. It waits only if too much is on its way already."""
        for part in self._own_parts(replica, data):
            part.data.copy_to_host_async()
        self._arriving.pop((replica, block), None)
        self._arriving[replica, block] = data
        while len(self._arriving) > self._most_arriving:
            self._store_oldest()

    def collect(self) -> None:
        """Stores the blocks that are ready, and so frees their copies on the devices."""
        while self._arriving and next(iter(self._arriving.values())).is_ready():
            self._store_oldest()

    def get(self, replica: int, block: int) -> Array:
        """The other replicas' parts mean nothing."""
        if (replica, block) in self._arriving:
            return self._arriving[replica, block]

        def part(device: jax.Device) -> Array:
            if self._replicas[device] != replica:
                return jax.device_put(np.zeros(self._part, self._layout.dtype), device)
            # A copy: the transfer may still be reading when this block is written again.
            return jax.device_put(self._parts[device][block].copy(), device)

        shape, sharding = self._layout.shape, self._layout.sharding
        with jax.set_mesh(None):
            parts = list(map(part, self._replicas))
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)

    def _own_parts(self, replica: int, data: Array) -> list[jax.Shard]:
        return [x for x in data.addressable_shards if self._replicas[x.device] == replica]

    def _store_oldest(self) -> None:
        replica, block = next(iter(self._arriving))
        for part in self._own_parts(replica, self._arriving.pop((replica, block))):
            self._parts[part.device][block] = part.data
