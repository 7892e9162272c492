"""Loads weights in the Hugging Face layout, straight into sharded arrays."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from k3jax.checkpoints.hf_names import Origin, origin_of
from k3jax.checkpoints.hf_tensors import Tensors
from k3jax.checkpoints.trees import named_leaves, with_leaves
from k3jax.errors import require
from k3jax.model.model import Model


def _read_shard(tensors: Tensors, origin: Origin, dtype: Any, index: Any) -> np.ndarray:
    stacked = origin.names.ndim
    names, within = origin.names[(*index[:stacked], ...)], index[stacked:]
    shape = [len(range(size)[part]) for size, part in zip(origin.shape, within, strict=True)]
    shard = np.empty((*names.shape, *shape), dtype)
    for position, name in np.ndenumerate(names):
        tensor = tensors.read(name)
        if name.endswith("A_log"):
            require(
                not tensor.ravel()[origin.shape[0] :].any(),
                f"{name} has more than one value for each of the {origin.shape[0]} heads.",
            )
        shard[position] = origin.convert(tensor)[within]
    return shard


def read_weights(folder: Path, target: Model) -> Model:
    """Fills in `target`, whose weights are shapes with dtypes and shardings."""
    leaves = named_leaves(target)
    origins = {path: origin_of(path, leaf.shape, target.config) for path, leaf in leaves.items()}
    tensors = Tensors(folder)
    tensors.check_names([str(name) for origin in origins.values() for name in origin.names.flat])
    for origin in origins.values():
        for name in map(str, origin.names.flat):
            shape = tensors.shape(name)
            require(
                origin.accepts(name, shape),
                f"{name} in {folder} is {list(shape)}, but config.json implies "
                f"{list(origin.stored_shape)}.",
            )

    def load(path: str) -> jax.Array:
        leaf = leaves[path]
        read = functools.partial(_read_shard, tensors, origins[path], leaf.dtype)
        return jax.make_array_from_callback(leaf.shape, leaf.sharding, read)

    return with_leaves(target, {path: load(path) for path in leaves})
