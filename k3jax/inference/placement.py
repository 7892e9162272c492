"""Where the weights lie for serving."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from k3jax.errors import require
from k3jax.model.config import ModelConfig
from k3jax.model.model import Model
from k3jax.model.sublayer import BUILT_IN, KINDS
from k3jax.model.trees import named_variables
from k3jax.model.weights import Embedding, RouterMatrix, cast
from k3jax.parallel.mesh import count_slices
from k3jax.parallel.sharding import axis_names, is_variable, shards, spec_of
from pallas_kernels.arrays import LANES
from pallas_kernels.experts.mxfp4 import GROUP

MOST_TENSOR = 8  # Beyond this, its sums at every sublayer cost more than it saves.
LEAST_SPLIT = 2**22  # Values. A smaller matrix is read sooner than its outputs are gathered.


def serving_mesh(config: ModelConfig, devices: Sequence[Any]) -> dict[str, int]:
    """The axes' sizes: as much of `tensor` as suits the model, then `expert`, then `data`."""
    count, kinds = len(devices) // count_slices(devices), config.layers_of
    kinds |= config.mtp_layer.layers_of if config.mtp else {}

    def most_ways(axis: str, kind: str) -> int:
        """0 for any number."""
        key = KINDS[kind].splits.get(axis)
        if key == "expert_hidden":
            # A device's part of an expert should stay whole registers, or whole MXFP4 groups.
            hidden = config.expert_hidden
            return hidden // (LANES if hidden % LANES == 0 else GROUP if config.uses_mxfp4 else 1)
        return getattr(config, key) if key else 0

    can_split = all("tensor" in KINDS[kind].splits for kind in kinds)
    sizes = (most_ways("tensor", kind) for kind in kinds)
    tensor = math.gcd(count, MOST_TENSOR, *sizes) if can_split else 1
    experts = math.gcd(*(most_ways("expert", kind) for kind in kinds))
    expert = math.gcd(count // tensor, experts) if experts else 1
    return {"data": len(devices) // (tensor * expert), "expert": expert, "tensor": tensor}


def resident(model: Model, with_mtp: bool = False) -> Model:
    """The model as a server holds it. It has its multi-token prediction layer only `with_mtp`.

    Training spreads a weight over every axis and gathers it for each use, which one token cannot
    pay for. Here it is gathered once. Only `fsdp` still spreads it, for those who ask for that.
    A large matrix that training uses whole is split by columns over `tensor`, and its outputs are
    gathered: for K3 that is 16 GiB that no device need hold, or read in every step.
    """
    require(
        model.config.mtp or not with_mtp,
        "speculate=mtp needs a model that was trained with model.mtp=true, and this one was not; "
        "speculate=ngram works with any.",
    )
    model = cast(model if with_mtp else model.without_mtp(), model.config.dtype)
    variables = named_variables(model)

    def placed(name: str, variable: nnx.Variable) -> nnx.Variable:
        stays, now = variable.get_metadata().get("stays_split"), spec_of(variable[...])
        if stays is None or not any(now):
            return variable
        kept = [tuple(x for x in axis_names(axes) if x in ("fsdp", *stays)) for axes in now]
        if not stays and _can_split_columns(name, variable, kept[-1], model.config):
            kept[-1] = ("tensor", *kept[-1])
            variable = variable.replace(stays_split=(None, "tensor"), joins_outputs=True)
        return jax.tree.map(lambda x: _resharded(x, jax.P(*(y or None for y in kept))), variable)

    structure = jax.tree.structure(model, is_leaf=is_variable)
    return jax.tree.unflatten(structure, itertools.starmap(placed, variables.items()))


def _can_split_columns(
    name: str, variable: nnx.Variable, axes: tuple[str, ...], config: ModelConfig
) -> bool:
    """Only the matrices that k3jax itself multiplies by, since their outputs must be joined."""
    is_adapted = config.lora_rank and not isinstance(variable, Embedding | RouterMatrix)
    is_ours = isinstance(variable, Embedding) or any(
        f"stack.{kind}.body." in name for kind in BUILT_IN
    )
    rows, columns = variable.shape[-2:]
    is_even = shards("tensor") > 1 and columns % shards(("tensor", *axes)) == 0
    return is_ours and not is_adapted and is_even and rows * columns >= LEAST_SPLIT


def _resharded(x: jax.Array, wanted: jax.P) -> jax.Array:
    """The experts are most of the model, and are not copied if each device has its part already."""
    if not isinstance(x, jax.core.Tracer) and isinstance(x.sharding, jax.NamedSharding):
        sharding = x.sharding.update(spec=wanted)
        if sharding.is_equivalent_to(x.sharding, x.ndim):
            parts = [part.data for part in x.addressable_shards]
            return jax.make_array_from_single_device_arrays(x.shape, sharding, parts)
    return jax.reshard(x, wanted)
