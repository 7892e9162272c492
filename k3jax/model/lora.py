"""LoRA: a frozen matrix plus the product of two thin ones.

The two are added into the matrix just before a sublayer runs. So no layer knows of them, and the
forward pass uses the very matrix that an export holds.
"""

import fnmatch
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.errors import require
from k3jax.model.config import ModelConfig
from k3jax.model.trees import named_variables, with_leaves
from k3jax.model.weights import LowRank, Matrix, RouterMatrix, key_stream, large


class Adapter(nnx.Module):
    """For a matrix [in, out]. It starts as no change."""

    def __init__(self, matrix: Matrix, rank: int, key: Array):
        (inputs, outputs), (rows, columns) = matrix.shape, matrix.stays_split or (None, None)
        self.down = large(LowRank, key, (inputs, rank), inputs**-0.5, rows, None)
        self.up = large(LowRank, key, (rank, outputs), 0.0, None, columns)


def adaptable(body: Any) -> dict[str, Matrix]:
    """A sublayer's matrices by name, but for the router and the routed experts."""
    return {
        name: x
        for name, x in named_variables(body).items()
        if isinstance(x, Matrix) and not isinstance(x, RouterMatrix) and "experts" not in name
    }


def check_targets(config: ModelConfig, names: Iterable[str]) -> None:
    names = sorted(names)
    for pattern in config.lora_targets:
        require(
            fnmatch.filter(names, pattern),
            f"model.lora_targets has {pattern!r}, which matches none of {', '.join(names)}.",
        )


def create_adapters(config: ModelConfig, kind: str, body: nnx.Module, key: Array) -> Any:
    assert config.lora_rank
    keys = key_stream(jax.random.fold_in(key, 2**20))  # Apart from the body's own.
    return nnx.Dict(
        {
            name: Adapter(matrix, config.lora_rank, next(keys))
            for name, matrix in adaptable(body).items()
            if any(fnmatch.fnmatch(f"{kind}.{name}", each) for each in config.lora_targets)
        }
    )


def merged(config: ModelConfig, matrix: Array, down: Array, up: Array, layout: Any = None) -> Array:
    assert config.lora_rank
    change = jnp.matmul(down, up, precision=jax.lax.Precision.HIGHEST, out_sharding=layout)
    return (matrix + config.lora_alpha / config.lora_rank * change).astype(matrix.dtype)


def adapted(body: Any, adapters: Any) -> Any:
    """Inside `per_shard`, the sublayer's body with its adapters added in."""
    matrices = named_variables(body)
    return with_leaves(
        body,
        {
            name: merged(body.config, matrices[name][...], adapter.down[...], adapter.up[...])
            for name, adapter in adapters.items()
        },
    )
