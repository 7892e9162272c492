"""Where the weights lie for serving."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from k3jax.model.config import ModelConfig
from k3jax.model.model import Model
from k3jax.model.sublayer import KINDS
from k3jax.model.weights import cast
from k3jax.parallel.mesh import count_slices
from k3jax.parallel.sharding import axis_names, is_variable, spec_of
from pallas_kernels.arrays import LANES
from pallas_kernels.experts.mxfp4 import GROUP

MOST_TENSOR = 8  # Beyond this, its sums at every sublayer cost more than it saves.


def serving_mesh(config: ModelConfig, devices: Sequence[Any]) -> dict[str, int]:
    """The axes' sizes: as much of `tensor` as suits the model, then `expert`, then `data`."""
    count, kinds = len(devices) // count_slices(devices), config.layers_of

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


def resident(model: Model) -> Model:
    """Training spreads a weight over every axis and gathers it for each use, which one token cannot
    pay for. Here it is gathered once. Only `fsdp` still spreads it, for those who ask for that."""

    def gathered(variable: nnx.Variable) -> nnx.Variable:
        stays, now = variable.get_metadata().get("stays_split"), spec_of(variable[...])
        if stays is None or not any(now):
            return variable
        kept = [tuple(x for x in axis_names(axes) if x in ("fsdp", *stays)) or None for axes in now]
        return jax.tree.map(lambda x: _resharded(x, jax.P(*kept)), variable)

    return jax.tree.map(gathered, cast(model, model.config.dtype), is_leaf=is_variable)


def _resharded(x: jax.Array, wanted: jax.P) -> jax.Array:
    """The experts are most of the model, and are not copied if each device has its part already."""
    if not isinstance(x, jax.core.Tracer) and isinstance(x.sharding, jax.NamedSharding):
        sharding = x.sharding.update(spec=wanted)
        if sharding.is_equivalent_to(x.sharding, x.ndim):
            parts = [part.data for part in x.addressable_shards]
            return jax.make_array_from_single_device_arrays(x.shape, sharding, parts)
    return jax.reshard(x, wanted)
