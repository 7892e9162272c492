"""Gives a CPU's decoding steps each layer's weights as arrays of their own.

XLA's CPU backend copies a matrix out of its stack before it multiplies by it, which takes a few
tokens as long as the product does. With separate arrays the layers must be spelt out, and the
matrices are held twice. So this is only for models of a few layers.
"""

from typing import Any

import jax
import jax.numpy as jnp

from k3jax.model.model import Model
from k3jax.model.schedule import MOST_UNROLLED
from k3jax.model.trees import named_leaves
from k3jax.parallel.sharding import BATCH, SEQUENCE, shards
from pallas_kernels.devices import target_platform

# The bytes that a step would copy. Fewer are not worth the longer compile, nor more the memory.
WORTH_SPARING = range(2**21, 2**30)


def unstacked(model: Model) -> list[Any]:
    """The model's leaves, in which a stack may be a list of its layers."""
    leaves = named_leaves(model)
    copied = {k: x for k, x in leaves.items() if k.startswith("stack.") and ".experts." not in k}
    if (
        target_platform() == "cpu"
        and shards(BATCH + SEQUENCE) == 1
        and len(model.config.layers) <= MOST_UNROLLED
        and sum(x.nbytes for x in copied.values()) in WORTH_SPARING
    ):
        leaves |= _unstack(copied)
    return list(leaves.values())


@jax.jit
def _unstack(stacks: dict[str, jax.Array]) -> dict[str, list[jax.Array]]:
    return {name: list(jnp.unstack(x)) for name, x in stacks.items()}


def restacked(structure: Any, leaves: list[Any]) -> Model:
    """Under `jax.jit` this copies nothing: XLA takes a slice of a concatenation from its source."""
    stacks = [jnp.stack(x) if isinstance(x, list) else x for x in leaves]
    model: Model = jax.tree.unflatten(structure, stacks)
    return model.replace(scan_layers=False) if any(isinstance(x, list) for x in leaves) else model
