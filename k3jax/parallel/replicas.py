"""Lets the replicas along `data` keep their gradients apart, so that they are summed only once.

The gradient of a weight that the replicas share is summed wherever the weight is used: in every
layer of every micro-batch, and between slices over the slowest network. So each replica's copy is
declared to be its own part of a wider array. Inside `per_shard` nothing looks different.
"""

from collections.abc import Callable

import jax
from jax import Array, P

from k3jax.parallel.sharding import shards, spec_of


def _apply[T](local: Callable[[Array], Array], last_axes: Callable[..., tuple], tree: T) -> T:
    def respec(x: Array) -> P:
        *leading, last = spec_of(x)
        return P(*leading, last_axes(*((last,) if isinstance(last, str) else last or ())) or None)

    if shards("data") == 1:
        return tree
    specs = jax.tree.map(respec, tree)
    return jax.shard_map(lambda x: jax.tree.map(local, x), out_specs=specs, check_vma=False)(tree)


def per_replica[T](weights: T) -> T:
    """[..., N] -> [..., replicas * N]. Nothing moves."""
    return _apply(lambda x: x, lambda *axes: ("data", *axes), weights)


def summed_over_replicas[T](gradients: T) -> T:
    """[..., replicas * N] -> [..., N]."""
    return _apply(lambda x: jax.lax.psum(x, "data"), lambda _, *axes: axes, gradients)
