"""The model's weights as the tensors of the Hugging Face layout, fetched a layer at a time."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from k3jax.checkpoints import mxfp4
from k3jax.checkpoints.hf_config import is_nested
from k3jax.checkpoints.hf_names import Place, layers_of, places_of
from k3jax.checkpoints.hf_origin import FLOAT32, layout_of
from k3jax.checkpoints.hf_tensors import CODES, TEXT_PREFIX, VISION_PREFIXES
from k3jax.checkpoints.shard_files import DTYPES
from k3jax.model.config import ModelConfig
from k3jax.model.model import Model
from k3jax.model.trees import named_leaves
from k3jax.parallel.hosts import to_host


class TensorGroup(NamedTuple):
    """The tensors that one layer of one weight becomes: one, or one for each expert."""

    names: list[str]
    dtype: str
    shape: tuple[int, ...]
    fetch: Callable[[], Iterable[np.ndarray]]  # Every process must call it.


def tensor_groups(model: Model, dtype: str, packed: bool) -> Iterator[list[TensorGroup]]:
    """A list for each layer, and a last one for the rest. Unless `packed`, MXFP4 is decoded."""
    config, layout = model.config, layout_of(model.origin)
    leaves, places = named_leaves(model), places_of(model)
    text_prefix = TEXT_PREFIX if is_nested(config) else layout.prefix
    by_layer = collections.defaultdict(list)
    for path, place in places.items():
        sources, shape, rename = [path], place.stored_shape, ""
        stored = {"bfloat16": "BF16", "float32": "F32"}[dtype]
        first = place.names.flat[0]
        if (place.part and path.endswith("value")) or (path.endswith(".scales") and not packed):
            continue
        if place.part:
            sources.append(path.removesuffix("key") + "value")
        elif path.endswith(".codes") and not packed:
            sources.append(path.replace(".codes", ".scales"))
            shape, rename = (shape[0], 2 * shape[1]), CODES
        elif path.endswith((".codes", ".scales")):
            stored = "U8"
        elif first.endswith(FLOAT32):
            was_narrow = first.endswith(tuple(layout.bfloat16)) and dtype == "bfloat16"
            stored = "BF16" if was_narrow and _is_bfloat16(leaves[path]) else "F32"
            if first.endswith("A_log"):
                shape = tuple(layout.a_log_shape or _a_log_shape(config))

        stacks = [leaves[source] for source in sources]
        layers = layers_of(path, config) if place.names.ndim else [len(config.layers)]
        for index, layer in enumerate(layers):
            names = np.ravel(place.names[index] if place.names.ndim else place.names)
            fetch = functools.partial(_fetch, stacks, place, index, shape)
            prefix = "" if first.startswith(VISION_PREFIXES) else text_prefix
            renamed = [prefix + name.removesuffix(rename) for name in names]
            by_layer[layer].append(TensorGroup(renamed, stored, shape, fetch))
    return (by_layer[layer] for layer in sorted(by_layer))


def _is_bfloat16(x: Array) -> bool:
    values = to_host(x)
    return np.array_equal(values, values.astype(DTYPES["BF16"]))


def _a_log_shape(config: ModelConfig) -> tuple[int, ...]:
    """K3 pads it to a head's size, and Kimi Linear gives it four axes."""
    if config.decay_lower_bound is None:
        return (1, 1, config.kda_heads, 1)
    return (max(config.kda_heads, config.kda_head_size),)


@jax.jit
def _layer(stack: Array, index: int) -> Array:
    return jax.lax.dynamic_index_in_dim(stack, index, keepdims=False)


def _fetch(
    stacks: list[Array], place: Place, index: int, shape: tuple[int, ...]
) -> Iterable[np.ndarray]:
    arrays = [to_host(_layer(x, index) if place.names.ndim else x) for x in stacks]
    if len(place.shape) == 1:
        return [np.pad(arrays[0], (0, math.prod(shape) - arrays[0].size))]
    arrays = [x.mT if place.transposed else x for x in arrays]
    if place.part:  # Each head's keys, and then its values.
        by_head = [x.reshape(place.shape[1] // place.part.size, -1, shape[1]) for x in arrays]
        return [np.concatenate(by_head, axis=1)]
    if len(arrays) == 2:
        return map(mxfp4.decode, *arrays)
    return arrays[0].reshape(-1, *arrays[0].shape[-2:])
