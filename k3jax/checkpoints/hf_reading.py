"""Loads weights in the Hugging Face layout, straight into sharded arrays.

A host holds its share of one weight at a time, and reads no other bytes of the large ones.
"""

import collections
import concurrent.futures
import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array, P
from tqdm.auto import tqdm

from k3jax.checkpoints.hf_names import Place, places_of
from k3jax.checkpoints.hf_tensors import Tensors
from k3jax.errors import UserError, require
from k3jax.model.model import Model
from k3jax.model.trees import named_leaves, with_leaves
from k3jax.parallel.hosts import is_first_host
from k3jax.parallel.sharding import axis_names

BLOCK_VALUES = 2**21  # The most that a thread reads at once.
ALIGNMENT = 64  # A CPU device takes over a buffer that is aligned so, and copies any other.

type Span = tuple[int, int]


def check_tensors(tensors: Tensors, target: Model) -> dict[str, Place]:
    """Finds every weight, and checks all that can be checked before anything large is read."""
    places = places_of(target)
    tensors.check_names([name for place in places.values() for name in place.names.flat])
    for place in places.values():
        for name in place.names.flat:
            if not place.accepts(name, shape := tensors.shape(name)):
                raise UserError(
                    f"{name} in {tensors.files.name} is {list(shape)}, but config.json implies "
                    f"{list(place.stored_shape)}."
                )
            if name.endswith("A_log"):
                require(
                    not tensors.read(name).ravel()[place.shape[0] :].any(),
                    f"{name} has more than one value for each of the {place.shape[0]} heads.",
                )
    return places


def read_weights(tensors: Tensors, target: Model, by_rows: bool | None = None) -> Model:
    """Fills in `target`, whose weights are shapes with dtypes and shardings.

    With `by_rows`, the default for several hosts, a device that keeps some columns of a stored
    tensor reads as many bytes of whole rows instead, and the devices then trade.
    """
    places, leaves = check_tensors(tensors, target), named_leaves(target)
    if jax.process_count() == 1:  # A pod's hosts have small disks, and need only their share.
        tensors.files.download(tensors.sizes)
    by_rows = jax.process_count() > 1 if by_rows is None else by_rows
    sizes = {path: leaf.size * leaf.dtype.itemsize for path, leaf in leaves.items()}
    progress = tqdm(
        desc="Loading",
        total=sum(sizes.values()),
        unit="B",
        unit_scale=True,
        delay=2,
        mininterval=0.2 if sys.stderr.isatty() else 10,  # A log keeps every line.
        disable=not is_first_host(),
    )
    arrays = {}
    with (
        progress,
        concurrent.futures.ThreadPoolExecutor(4 if tensors.files.is_local else 32) as pool,
    ):
        # The largest first, while there is room for the second copy that a trade makes.
        for path in sorted(leaves, key=lambda path: -sizes[path]):
            leaf, place = leaves[path], places[path]
            reading = _row_sharding(leaf, place) if by_rows else leaf.sharding
            buffers = _own_buffers(leaf, reading)
            blocks = list(_blocks(place, buffers))
            for _ in pool.map(lambda block: _copy(tensors, *block), blocks):
                progress.update(sizes[path] / len(blocks) * 0.999999)  # Never past the total.
            array = _to_devices(leaf, reading, buffers)
            if reading != leaf.sharding:
                array = _trade(array, place.row_axis, leaf.sharding)
            arrays[path] = array.block_until_ready()
    return with_leaves(target, arrays)


def _spans(index: Any, shape: tuple[int, ...]) -> tuple[Span, ...]:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def _own_buffers(leaf: Any, sharding: Any) -> dict[tuple[Span, ...], np.ndarray]:
    """One for each distinct shard of this host's devices."""
    shape = sharding.shard_shape(leaf.shape)
    size = math.prod(shape) * leaf.dtype.itemsize

    def allocate() -> np.ndarray:
        raw = np.empty(size + ALIGNMENT, np.uint8)
        return raw[-raw.ctypes.data % ALIGNMENT :][:size].view(leaf.dtype).reshape(shape)

    indices = sharding.addressable_devices_indices_map(leaf.shape).values()
    return {spans: allocate() for spans in {_spans(index, leaf.shape) for index in indices}}


def _to_devices(leaf: Any, sharding: Any, buffers: dict[tuple[Span, ...], np.ndarray]) -> Array:
    shards = [
        jax.device_put(buffers[_spans(index, leaf.shape)], device, may_alias=True)
        for device, index in sharding.addressable_devices_indices_map(leaf.shape).items()
    ]
    return jax.make_array_from_single_device_arrays(leaf.shape, sharding, shards)


def _blocks(place: Place, buffers: dict[tuple[Span, ...], np.ndarray]) -> Iterator[tuple]:
    """Each read: a tensor's name, its rows, and the (columns, destination) pairs that it fills."""
    stacked, wanted = place.names.ndim, collections.defaultdict(list)
    for spans, buffer in buffers.items():
        index: tuple[Any, ...] = (*(slice(*span) for span in spans[:stacked]), ...)
        names = place.names[index]
        within = spans[stacked:]
        for position, name in np.ndenumerate(names):
            view = buffer[position]
            if len(within) == 1:
                yield name, (0, None), [(slice(*within[0]), view)]
            else:
                rows, columns = within[::-1] if place.transposed else within
                wanted[name, rows].append((slice(*columns), view.T if place.transposed else view))
    most = max(1, BLOCK_VALUES // math.prod(place.stored_shape[1:]))
    for (name, (start, stop)), views in wanted.items():
        for stored, row, count in place.runs(start, stop, most):
            parts = [(columns, view[row - start :][:count]) for columns, view in views]
            yield name, (stored, stored + count), parts


def _copy(tensors: Tensors, name: str, rows: Span, parts: list[tuple[slice, np.ndarray]]) -> None:
    block = tensors.read(name, *rows)
    for columns, destination in parts:
        destination[...] = block.reshape(*destination.shape[:-1], -1)[..., columns]


def _row_sharding(leaf: Any, place: Place) -> Any:
    """Moves the mesh axes that split the stored columns to the stored rows, if those divide."""
    sharding = leaf.sharding
    if len(place.shape) == 1 or not isinstance(sharding, jax.NamedSharding):
        return sharding
    entries: list[Any] = [*sharding.spec, *[None] * (leaf.ndim - len(sharding.spec))]
    rows, columns = place.row_axis, -3 - place.row_axis
    moved = axis_names(entries[columns])
    ways = math.prod(sharding.mesh.shape[name] for name in moved)
    if ways == 1 or sharding.shard_shape(leaf.shape)[rows] % ways:
        return sharding
    entries[rows], entries[columns] = (*axis_names(entries[rows]), *moved[::-1]), None
    return jax.NamedSharding(sharding.mesh, P(*entries))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _trade(x: Array, rows: int, sharding: jax.NamedSharding) -> Array:
    """Undoes `_row_sharding`, a layer and a mesh axis at a time, to bound the memory it takes."""
    columns = -3 - rows

    def one(x: Array) -> Array:
        for name in axis_names(sharding.spec[len(sharding.spec) + columns]):
            x = jax.lax.all_to_all(x, name, x.ndim + columns, x.ndim + rows, tiled=True)
        return x

    local = functools.partial(jax.lax.map, one) if x.ndim > 2 else one
    return jax.shard_map(local, out_specs=sharding.spec, check_vma=False)(x)
