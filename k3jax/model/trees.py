"""Pytrees as flat dictionaries of named arrays, which is how they are stored."""

import math
from typing import Any

import jax

from k3jax.parallel.sharding import Axes, is_variable, spec


def named_variables(tree: Any) -> dict[str, Any]:
    """Names each Flax variable or bare array by its dotted path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): node
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_variable)
    }


def named_leaves(tree: Any) -> dict[str, Any]:
    """The same names, for the arrays inside the variables."""
    return {name: jax.tree.leaves(node)[0] for name, node in named_variables(tree).items()}


def with_leaves[T](tree: T, arrays: dict[str, Any]) -> T:
    """A copy of `tree` with the named arrays replaced."""
    return jax.tree.unflatten(jax.tree.structure(tree), (named_leaves(tree) | arrays).values())


def _sharding(partition: jax.P | None) -> Any:
    """On the current mesh, or else on the default device."""
    concrete = jax.sharding.get_mesh()
    mesh = jax.sharding.get_abstract_mesh() if concrete.empty else concrete
    if mesh.empty:
        return jax.numpy.zeros(()).sharding
    return jax.NamedSharding(mesh, jax.P() if partition is None else partition)


def on_devices(shapes: Any) -> Any:
    """Gives real shardings to the arrays that `jax.eval_shape` returned."""

    def place(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sharding = _sharding(getattr(x.sharding, "spec", None))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(place, shapes)


def abstract_array(shape: tuple[int, ...], dtype: Any, *axes: Axes) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=_sharding(spec(*axes)))


def bytes_per_device(tree: Any, on_host: bool = False) -> int:
    return sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        for x in jax.tree.leaves(tree)
        if (x.sharding.memory_kind == "pinned_host") == on_host
    )
