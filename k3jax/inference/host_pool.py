"""The blocks that wait in host memory. Each process keeps its own devices' parts of them."""

import jax
import numpy as np
from jax import Array


class HostPool:
    """`layout` is that of one block of every replica, [L, replicas, S, W]."""

    def __init__(self, layout: jax.ShapeDtypeStruct, blocks: int):
        self._layout = layout
        self._part = layout.sharding.shard_shape(layout.shape)
        indices = layout.sharding.addressable_devices_indices_map(layout.shape)
        self._replicas = {device: index[1].start or 0 for device, index in indices.items()}
        # Filled now, so that a host that is too small fails at once and not under load.
        self._parts = {x: np.full((blocks, *self._part), 0, layout.dtype) for x in self._replicas}

    def put(self, replica: int, block: int, data: Array) -> None:
        for part in data.addressable_shards:
            if self._replicas[part.device] == replica:
                self._parts[part.device][block] = part.data

    def get(self, replica: int, block: int) -> Array:
        """The other replicas' parts are zero."""

        def part(device: jax.Device) -> Array:
            if self._replicas[device] != replica:
                return jax.device_put(np.zeros(self._part, self._layout.dtype), device)
            # A copy: the transfer may still be reading when this block is written again.
            return jax.device_put(self._parts[device][block].copy(), device)

        shape, sharding = self._layout.shape, self._layout.sharding
        with jax.set_mesh(None):
            parts = list(map(part, self._replicas))
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)
