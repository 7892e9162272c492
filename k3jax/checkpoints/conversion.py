"""Changes how a model's weights are held, on the devices and a layer at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from k3jax.model import lora
from k3jax.model.accounting import abstract_model
from k3jax.model.config import ModelConfig
from k3jax.model.model import Model, create_model
from k3jax.model.quantization import pack
from k3jax.model.trees import named_leaves, named_variables, with_leaves
from k3jax.model.weights import cast
from k3jax.parallel.sharding import shard, shard_map, spec, spec_of
from pallas_kernels.experts.mxfp4 import Packed, unpack


def convert(model: Model, config: ModelConfig, dtype: Any, seed: int = 0) -> Model:
    """The same model under `config`: its adapters are merged, its experts packed or decoded as
    `config` asks, and any adapters of `config` are new. So is any other part that it did not
    have. Unchanged weights are not copied."""
    if config == model.config and not config.lora_rank:
        return model
    target = abstract_model(config, dtype)
    have, wanted = named_leaves(model), named_variables(target)
    arrays = {name: have[name] for name in wanted if name in have and ".lora." not in name}
    for name, variable in wanted.items():
        adapter, matrix = name.replace(".body.", ".lora."), name.removesuffix(".codes")
        split, like = variable.get_metadata().get("stays_split"), variable.get_value()
        if f"{adapter}.down" in have:
            factors = (have[f"{adapter}.down"], have[f"{adapter}.up"])
            arrays[name] = merge_stacks(lora.scale(model.config), arrays[name], *factors)
        elif name not in have and matrix in have:
            specs = (_spec(like), _spec(wanted[f"{matrix}.scales"].get_value()))
            arrays[name], arrays[f"{matrix}.scales"] = _by_layer(pack, split, specs, have[matrix])
        elif f"{name}.codes" in have:
            packed = Packed(have[f"{name}.codes"], have[f"{name}.scales"])
            decode = functools.partial(unpack, dtype=like.dtype)
            arrays[name] = _by_layer(decode, split, (_spec(like),), packed)
    if config.layers != model.config.layers:
        arrays |= _made_sparse(model, config, dtype, seed)
    if new := sorted(wanted.keys() - arrays.keys()):
        arrays |= _initial(config, dtype, seed, new)
    return with_leaves(target, arrays).with_origin(model.origin)


def _initial(config: ModelConfig, dtype: Any, seed: int, names: list[str]) -> dict[str, Array]:
    def create() -> dict[str, Array]:
        leaves = named_leaves(cast(create_model(config, seed), dtype))
        return {name: leaves[name] for name in names}

    return jax.jit(create)()


def _made_sparse(model: Model, config: ModelConfig, dtype: Any, seed: int) -> dict[str, Array]:
    """The stacks of both kinds of MLA, once some dense layers have become sparse."""
    have, before = named_leaves(model), model.config.layers_of
    wanted = named_leaves(abstract_model(config, dtype))
    initial = _initial(config, dtype, seed, [name for name in wanted if ".body.indexer." in name])

    def stack(name: str, have: dict[str, Array], initial: dict[str, Array]) -> Array:
        _, kind, rest = name.split(".", 2)
        layers = []
        for number, layer in enumerate(config.layers_of[kind]):
            was = "mla" if layer in before["mla"] else "sparse"
            old = have.get(f"stack.{was}.{rest}")
            layers.append(initial[name][number] if old is None else old[before[was].index(layer)])
        return jnp.stack(layers)

    names = [name for name in wanted if name.startswith(("stack.mla.", "stack.sparse."))]
    return jax.jit(lambda *sources: {name: stack(name, *sources) for name in names})(have, initial)


def _spec(stack: Array) -> jax.P:
    """Of one layer."""
    return jax.P(*spec_of(stack)[1:])


@functools.partial(jax.jit, static_argnums=0)
def merge_stacks(scale: float, *stacks: ArrayLike) -> Array:
    """Takes the layers' matrices, and the two factors of their adapters."""

    def one(layer: tuple[Array, ...]) -> Array:
        matrix, down, up = layer
        return lora.merged(matrix, shard(down), scale * shard(up))

    return jax.lax.map(one, stacks)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _by_layer(
    function: Callable[[Any], Any], split: Any, specs: tuple[jax.P, ...], stacks: Any
) -> Any:
    """Applies `function` to each layer as it is used, with no group of MXFP4 across devices."""

    def one(layer: Any) -> Any:
        layer = jax.tree.map(lambda x: shard(x, *split), layer)
        parts, structure = jax.tree.flatten(shard_map(function, spec(*split))(layer))
        placed = [shard(x, *axes) for x, axes in zip(parts, specs, strict=True)]
        return jax.tree.unflatten(structure, placed)

    return jax.lax.map(one, stacks)
