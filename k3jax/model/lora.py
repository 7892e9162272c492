"""LoRA: a frozen matrix plus the product of two thin ones.

In training a sublayer computes xW + (xA)B. Adding AB into W first would lose it in bfloat16, where
a fine-tuning's change is often smaller than a weight's last bit.
"""

import dataclasses
import fnmatch
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.errors import require
from k3jax.model.config import ModelConfig
from k3jax.model.trees import named_variables
from k3jax.model.weights import LowRank, Matrix, RouterMatrix, is_indexer, key_stream, sharded_param
from k3jax.parallel.sharding import is_variable, spec_like
from pallas_kernels.arrays import matmul


class Adapter(nnx.Module):
    """For a matrix [in, out]. It starts as no change."""

    def __init__(self, matrix: Matrix, rank: int, key: Array):
        (inputs, outputs), (rows, columns) = matrix.shape, matrix.stays_split or (None, None)
        self.down = sharded_param(LowRank, key, (inputs, rank), inputs**-0.5, rows, None)
        self.up = sharded_param(LowRank, key, (rank, outputs), 0.0, None, columns)


def adaptable(body: Any) -> dict[str, Matrix]:
    """A sublayer's matrices by name, but for the router, the routed experts and the indexer."""
    return {
        name: x
        for name, x in named_variables(body).items()
        if isinstance(x, Matrix)
        and not (isinstance(x, RouterMatrix) or "experts" in name or is_indexer(x))
    }


def check_targets(config: ModelConfig, names: Iterable[str]) -> None:
    names = sorted(names)
    for pattern in config.lora_targets:
        require(
            fnmatch.filter(names, pattern),
            f"model.lora_targets has {pattern!r}, which matches none of {', '.join(names)}.",
        )


def targeted(targets: Iterable[str], kind: str, body: nnx.Module) -> dict[str, Matrix]:
    return {
        name: matrix
        for name, matrix in adaptable(body).items()
        if any(fnmatch.fnmatch(f"{kind}.{name}", pattern) for pattern in targets)
    }


def create_adapters(config: ModelConfig, kind: str, body: nnx.Module, key: Array) -> Any:
    assert config.lora_rank
    keys = key_stream(jax.random.fold_in(key, 2**20))  # Apart from the body's own.
    matrices = targeted(config.lora_targets, kind, body)
    return nnx.Dict(
        {name: Adapter(x, config.lora_rank, next(keys)) for name, x in matrices.items()}
    )


def round_stochastically(x: Array) -> Array:
    """Float32 to bfloat16, up or down by chance, so that on average nothing is lost.

    Rounding to the nearest would undo every change of less than half a bit to a bfloat16 weight.
    The draws are the same each time, and on any mesh.
    """
    draws = jax.random.bits(jax.random.key(0), x.shape, jnp.uint16, out_sharding=spec_like(x))
    bits = (jax.lax.bitcast_convert_type(x, jnp.uint32) + draws) >> 16
    return jax.lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)


def merged(matrix: Array, down: Array, up: Array) -> Array:
    """W + AB in the dtype of W, with the gradients of the exact sum."""
    exact = matrix + jnp.matmul(down, up, precision="highest", out_sharding=spec_like(matrix))
    if matrix.dtype == jnp.float32:
        return exact
    fixed = jax.lax.stop_gradient(exact)
    return round_stochastically(fixed) + (exact - fixed).astype(matrix.dtype)


def scale(config: ModelConfig) -> float:
    assert config.lora_rank
    return config.lora_alpha / config.lora_rank


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapted:
    """Takes a matrix's place in a sublayer."""

    matrix: Array
    down: Array
    up: Array  # Scaled.

    def multiply(self, x: Array) -> Array:
        """The two terms are added in float32, or the smaller would be rounded away."""
        thin = matmul(x, self.down, x.dtype)
        return (matmul(x, self.matrix, x.dtype) + matmul(thin, self.up, x.dtype)).astype(x.dtype)

    def __getitem__(self, index: Any) -> Array:
        """For MLA's up-projections, where they are folded into something else."""
        return merged(self.matrix, self.down, self.up)[index]


def adapted[T](body: T, adapters: nnx.Dict, config: ModelConfig) -> T:
    """Inside `per_shard`, the sublayer's body with its adapters."""
    variables = named_variables(body)
    is_adapter = lambda node: isinstance(node, Adapter)  # noqa: E731
    for (key,), adapter in jax.tree.leaves_with_path(adapters, is_leaf=is_adapter):
        name = key.name
        up = scale(config) * adapter.up[...]
        variables[name] = Adapted(variables[name][...], adapter.down[...], up)
    return jax.tree.unflatten(jax.tree.structure(body, is_leaf=is_variable), variables.values())
