"""Shardings, and the step from global arrays to one device's share.

A script need not set a mesh. This file alone knows of that case: to all its callers, no mesh is a
mesh whose every axis has size 1.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from flax import nnx
from jax import Array, P
from jax.experimental.layout import Layout, with_layout_constraint

from pallas_kernels.devices import target_platform

BATCH = ("data", "fsdp", "expert")  # The axes that split the rows of a batch.
SEQUENCE = ("context", "tensor")  # Those that split each row's tokens between sublayers.

type Axes = str | tuple[str, ...] | None


def axis_names(axes: Axes) -> tuple[str, ...]:
    return (axes,) if isinstance(axes, str) else axes or ()


def _present(axes: Axes) -> tuple[str, ...]:
    """On one device no array is typed as split, so JAX accepts any arithmetic of a user's."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(name for name in axis_names(axes) if name in mesh.explicit_axes and mesh.size > 1)


def spec(*axes: Axes) -> P | None:
    """A sharding over whichever of these axes the current mesh has, or None with no mesh."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return None
    return P(*(_present(entry) or None for entry in axes))


def spec_of(x: Array) -> P:
    return jax.typeof(x).sharding.spec


def shards(axes: Axes) -> int:
    """How many ways these axes split an array."""
    return math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in _present(axes))


def dividing(size: int, axes: Sequence[str]) -> tuple[str, ...]:
    """Those of `axes` that together split `size` the most ways, evenly.

    The largest comes first, so that the last and largest step of a gather has the most links.
    """
    axes = sorted(axes, key=shards, reverse=True)
    counts = range(len(axes) + 1)
    choices = (choice for count in counts for choice in itertools.combinations(axes, count))
    return max((choice for choice in choices if size % shards(choice) == 0), key=shards)


def shard(x: Array, *axes: Axes) -> Array:
    sharding = spec(*axes)
    return x if sharding is None else jax.reshard(x, sharding)


def spec_like(x: Array) -> P | None:
    """The `out_sharding` that makes a new array lie as x does, inside `per_shard` or outside."""
    return spec(*spec_of(x))


def shard_map[F: Callable[..., Any]](function: F, out_specs: Any) -> F:
    """Runs `function` on each device's share of its arguments."""
    if spec() is None:
        return function
    # Pallas kernels and hand-written gradients do not track which values vary across devices.
    return jax.shard_map(function, out_specs=out_specs, check_vma=False)


def row_major[T](tree: T) -> T:
    """Pins how a TPU lays out slices of stacks. Left to choose, XLA gives each loop over a stack
    the layout that it likes best, and copies the whole stack in between."""

    def pin(x: Array) -> Array:
        return with_layout_constraint(x, Layout(tuple(range(x.ndim))))

    return jax.tree.map(pin, tree) if target_platform() == "tpu" else tree


def mesh_of(tree: Any) -> contextlib.AbstractContextManager[Any]:
    """Enters the mesh that the arrays of `tree` lie on, unless a mesh is set already."""
    leaf = jax.tree.leaves(tree)[0]
    mesh = jax.typeof(leaf).sharding.mesh
    if mesh.empty or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    if not isinstance(leaf, jax.core.Tracer):
        # It is refused under a transformation, which may be of something other than `tree`.
        with contextlib.suppress(ValueError):
            return jax.set_mesh(leaf.sharding.mesh)
    return jax.sharding.use_abstract_mesh(mesh)


def is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def per_shard(
    function: Callable[..., tuple[Any, Any]], weights: Any, *rows: Any, like: object = None
) -> tuple[Any, Any]:
    """Runs `function(weights, *rows)` on each device's tokens.

    This is FSDP: a large weight is gathered here, over all but the mesh axes along which it
    `stays_split`, and its gradient is scattered on the way back.

    `function` returns a pair: arrays that are sharded as `like` is (by default, the first of
    `rows`), and arrays that are the same on every device.
    """
    variables, structure = jax.tree.flatten(weights, is_leaf=is_variable)
    specs = [spec_of(jax.tree.leaves(variable)[0]) for variable in variables]

    def local(variables: list[nnx.Variable], *rows: Any) -> tuple[Any, Any]:
        return function(jax.tree.unflatten(structure, map(gather_weight, variables, specs)), *rows)

    out_specs = (jax.tree.map(spec_of, rows[0] if like is None else like), P())
    return shard_map(local, out_specs)(variables, *rows)


def per_replica_rows(function: Callable[..., Any], *arrays: Any) -> Any:
    """Runs `function(*arrays)` on each replica's rows. Its results are split by rows too."""
    return shard_map(function, spec(BATCH))(*arrays)


def _gathered_along(variable: nnx.Variable, stored: P) -> list[tuple[int, str]]:
    stays = getattr(variable, "stays_split", None)
    pairs = innermost_first(stored) if stays is not None else []
    return [(axis, name) for axis, name in pairs if name not in ("data", *(stays or ()))]


def gather_weight(variable: nnx.Variable, stored: P) -> nnx.Variable:
    """Inside `shard_map`, a weight as it is used, from this device's part of it."""
    for axis, name in _gathered_along(variable, stored):
        variable = jax.tree.map(functools.partial(all_gather, axes=name, axis=axis), variable)
    return variable


def scatter_gradient(gradient: Array, variable: nnx.Variable, stored: P) -> Array:
    """The way back: this device's part of the sum of all the devices' gradients."""
    for axis, name in reversed(_gathered_along(variable, stored)):
        gradient = reduce_scatter(gradient, name, axis)
    split = {name for entry in stored for name in axis_names(entry)}
    return sum_over_shards(gradient, tuple(x for x in BATCH + SEQUENCE if x not in split))


def split_over(axes: Axes) -> tuple[str, ...]:
    """Inside `per_shard`, those of these axes that have more than one device."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(
        name for name in axis_names(axes) if name in mesh.manual_axes and mesh.shape[name] > 1
    )


def innermost_first(spec: Iterable[Any]) -> list[tuple[int, str]]:
    """Inside `per_shard`, the (array axis, mesh axis) pairs in an order that undoes a sharding.

    One mesh axis at a time: over all three sides of a TPU slice, XLA would turn a gather or a
    scatter into an all-reduce, at twice the traffic.
    """
    return [(axis, name) for axis, entry in enumerate(spec) for name in split_over(entry)[::-1]]


def sum_over_shards(x: Array, axes: Axes = BATCH + SEQUENCE) -> Array:
    """Inside `per_shard`, the sum over the whole batch."""
    return jax.lax.psum(x, split_over(axes))


def max_over_shards(x: Array, axes: Axes = BATCH + SEQUENCE) -> Array:
    """Inside `per_shard`, the maximum over the whole batch."""
    return jax.lax.pmax(x, split_over(axes))


def all_gather(x: Array, axes: Axes, axis: int) -> Array:
    """Inside `per_shard`, the parts of x that the devices along `axes` hold, end to end."""
    names = split_over(axes)
    return jax.lax.all_gather(x, names, axis=axis, tiled=True) if names else x


def reduce_scatter(x: Array, axes: Axes, axis: int) -> Array:
    """Inside `per_shard`, this device's part of the sum of x over the devices along `axes`."""
    names = split_over(axes)
    return jax.lax.psum_scatter(x, names, scatter_dimension=axis, tiled=True) if names else x


def own_shard(axes: Axes) -> tuple[Any, int]:
    """Inside `per_shard`, this device's number along `axes`, and how many there are."""
    names = split_over(axes)
    return (jax.lax.axis_index(names), jax.lax.axis_size(names)) if names else (0, 1)


def per_replica[T](weights: T) -> T:
    """[..., N] -> [..., replicas * N], so that data parallel replicas keep their gradients apart.

    The gradient of a weight that they share is all-reduced wherever the weight is used: in every
    layer of every micro-batch, and between slices over the slowest network. So each replica's copy
    is declared to be its own part of a wider array. Nothing moves, and inside `per_shard` nothing
    looks different.
    """
    return _with_last_axis(lambda x: x, lambda *axes: ("data", *axes), weights)


def summed_over_replicas[T](gradients: T) -> T:
    """[..., replicas * N] -> [..., N]: the one all-reduce that `per_replica` leaves to be done."""
    return _with_last_axis(lambda x: jax.lax.psum(x, "data"), lambda _, *axes: axes, gradients)


def _with_last_axis[T](
    local: Callable[[Array], Array], new_axes: Callable[..., tuple[str, ...]], tree: T
) -> T:
    def respec(x: Array) -> P:
        *leading, last = spec_of(x)
        return P(*leading, new_axes(*axis_names(last)) or None)

    if shards("data") == 1:
        return tree
    return shard_map(lambda x: jax.tree.map(local, x), jax.tree.map(respec, tree))(tree)
