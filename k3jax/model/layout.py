"""What a mesh asks of the model's sizes, and of a row's length."""

import math

from k3jax.errors import require
from k3jax.model.config import ModelConfig
from k3jax.parallel.sharding import shards
from pallas_kernels.experts.mxfp4 import GROUP


def check_mesh(config: ModelConfig) -> None:
    """Names the first size that the current mesh cannot split evenly."""
    kinds = config.layers_of
    hidden = {
        "kda": "kda_heads",
        "mla": "mla_heads",
        "dense": "dense_hidden",
        "moe": "expert_hidden",
    }
    splits = [("fsdp", "width"), *(("tensor", hidden[kind]) for kind in kinds)]
    if "moe" in kinds:
        splits += [("expert", "experts")]
    for axis, name in splits:
        size = getattr(config, name)
        require(
            size % shards(axis) == 0,
            f"mesh.{axis}={shards(axis)} does not divide the model: model.{name} is {size}. Make "
            f"it {math.gcd(size, shards(axis))}, and give the other devices to another axis.",
        )
    require(
        not config.uses_mxfp4 or config.expert_hidden // GROUP % shards("tensor") == 0,
        f"mesh.tensor={shards('tensor')} would split MXFP4's groups of {GROUP}; it must divide "
        f"{config.expert_hidden // GROUP}, since model.expert_hidden is {config.expert_hidden}.",
    )


def padded_length(config: ModelConfig, length: int) -> int:
    """The shortest row of `length` tokens or more that the current mesh can split."""
    pieces, unit = shards("context"), shards("tensor")
    if pieces > 1:
        # MLA trades halves of pieces, and a convolution looks back no further than one piece.
        length, unit = max(length, pieces * (config.conv_size - 1)), pieces * math.lcm(unit, 2)
    return length + -length % unit
