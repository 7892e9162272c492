"""Shardings, and the step from global arrays to one device's share. All work with no mesh."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, P

BATCH = ("data", "fsdp", "expert")  # The axes that split the rows of a batch.


def _present(axes: str | tuple[str, ...] | None) -> tuple[str, ...]:
    names = (axes,) if isinstance(axes, str) else axes or ()
    return tuple(name for name in names if name in jax.sharding.get_abstract_mesh().explicit_axes)


def spec(*axes: str | tuple[str, ...] | None) -> P | None:
    """A sharding over whichever of these axes the current mesh has, or None with no mesh."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return None
    return P(*(_present(entry) or None for entry in axes))


def shards(axes: str | tuple[str, ...] | None) -> int:
    """How many ways these axes split an array."""
    return math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in _present(axes))


def shard(x: Array, *axes: str | tuple[str, ...] | None) -> Array:
    sharding = spec(*axes)
    return x if sharding is None else jax.reshard(x, sharding)


def shard_like(x: Array, other: Array) -> Array:
    return shard(x, *jax.typeof(other).sharding.spec)


def mesh_of(tree: Any) -> contextlib.AbstractContextManager[Any]:
    """Enters the mesh that the arrays of `tree` lie on, unless a mesh is set already."""
    leaf = jax.tree.leaves(tree)[0]
    mesh = jax.typeof(leaf).sharding.mesh
    if mesh.empty or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    if isinstance(leaf, jax.core.Tracer):
        return jax.sharding.use_abstract_mesh(mesh)
    return jax.set_mesh(leaf.sharding.mesh)


def per_shard(
    function: Callable[..., tuple[Any, Any]], weights: Any, *rows: Any
) -> tuple[Any, Any]:
    """Runs `function(weights, *rows)` on each device's rows of the batch, with whole weights.

    This is FSDP: the weights are gathered here, and their gradients are scattered on the way back.
    `function` returns a pair: arrays whose first axis is the batch, and arrays that are the same
    on every device (see `sum_over_shards`).
    """
    if spec() is None:
        return function(weights, *rows)
    specs = jax.tree.map(lambda weight: jax.typeof(weight).sharding.spec, weights)

    def gather(weight: Array, spec: P) -> Array:
        for axis, names in enumerate(spec):
            if names:
                weight = jax.lax.all_gather(weight, names, axis=axis, tiled=True)
        return weight

    # Pallas kernels and hand-written gradients do not track which values vary across devices.
    @jax.shard_map(out_specs=(spec(BATCH), P()), check_vma=False)
    def local(weights: Any, *rows: Any) -> tuple[Any, Any]:
        return function(jax.tree.map(gather, weights, specs), *rows)

    return local(weights, *rows)


def _manual_batch_axes() -> tuple[str, ...]:
    return tuple(name for name in BATCH if name in jax.sharding.get_abstract_mesh().manual_axes)


def sum_over_shards(x: Array) -> Array:
    """Inside `per_shard`, the sum over the whole batch."""
    return jax.lax.psum(x, _manual_batch_axes())


def max_over_shards(x: Array) -> Array:
    """Inside `per_shard`, the maximum over the whole batch."""
    return jax.lax.pmax(x, _manual_batch_axes())
