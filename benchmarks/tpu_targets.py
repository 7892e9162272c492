"""What the TPU estimate compiles. Each target returns a function and its arguments' shapes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.tree_util import Partial

from k3jax.checking import peers
from k3jax.checking.kda_job import LOWER_BOUND, KdaJob, with_gradients
from k3jax.model.kda import KDA
from k3jax.model.types import BatchInfo
from k3jax.model.weights import cast
from k3jax.training.presets import freeze
from pallas_kernels import kda_step
from pallas_kernels.arrays import matmul
from pallas_kernels.delta_attention.tpu import BACKWARD, FORWARD, Blocks, fused_piece

type Target = tuple[Callable[..., Any], list[Any]]


def ours(backward: bool = False, blocks: list[Any] | None = None, **sizes: Any) -> Target:
    """`sizes` are those of a `KdaJob`. `blocks` has a `Blocks` for each direction, as lists."""
    job = KdaJob(**sizes)
    chosen = (Blocks(*blocks[0]), Blocks(*blocks[1])) if blocks else None

    def forward(segment_ids: Array, *inputs: Array) -> Array:
        return job.ours(inputs, segment_ids, "tpu", chosen)

    shapes = job.shapes()
    return (with_gradients(forward), [*shapes, shapes[3]]) if backward else (forward, shapes)


def piece(backward: bool = False, blocks: list[Any] | None = None, **sizes: Any) -> Target:
    """`ours` as one shard of a longer sequence, with a step of the exchange but not its traffic."""
    job = KdaJob(**sizes)
    chosen = (Blocks(*blocks[0]), Blocks(*blocks[1])) if blocks else (FORWARD, BACKWARD)
    options: dict[str, Any] = {"lower_bound": LOWER_BOUND, "interpret": False, "blocks": chosen}
    exchange = Partial(lambda transition, state: matmul(transition, state, state.dtype) + state)

    def forward(segment_ids: Array, *inputs: Array) -> Array:
        by_head = (x.reshape(job.batch, job.tokens, job.heads, -1) for x in inputs[:4])
        arrays: tuple[Any, ...] = (
            *by_head,
            *inputs[4:],
            segment_ids if job.packed else None,
            exchange,
        )
        return fused_piece(*arrays, **options).reshape(inputs[2].shape)

    shapes = job.shapes()
    return (with_gradients(forward), [*shapes, shapes[3]]) if backward else (forward, shapes)


def tokamax(backward: bool = False, **sizes: Any) -> Target:
    job = KdaJob(**sizes)
    shapes = job.shapes()
    shapes[1:6] = (
        jax.eval_shape(functools.partial(peers.to_heads_first, job), x) for x in shapes[1:6]
    )
    return peers.tokamax(job, backward), [*shapes, shapes[3]] if backward else shapes


def decode(steps: int, batch: int = 32, heads: int = 96, implementation: str = "tpu") -> Target:
    """Several steps. The state is not donated here, so before the kernel's first it is copied."""

    step: Callable[..., tuple[Array, Array]] = functools.partial(
        kda_step, implementation=implementation
    )

    def run(state: Array, tokens: list[Any], a_log: Array, dt_bias: Array) -> Any:
        outs = []
        for *token, reset in tokens:
            out, state = step(*token, a_log, dt_bias, state, reset=reset)
            outs.append(out)
        return outs, state

    token = [ShapeDtypeStruct((batch, heads, 128), jnp.bfloat16)] * 4
    token += [ShapeDtypeStruct((batch, heads), jnp.float32), ShapeDtypeStruct((batch,), bool)]
    weights = [ShapeDtypeStruct(shape, jnp.float32) for shape in ((heads,), (heads, 128))]
    return run, [ShapeDtypeStruct((batch, heads, 128, 128), jnp.float32), [token] * steps, *weights]


def layer(
    backward: bool = False,
    fused: bool = True,
    width: int = 2304,
    heads: int = 32,
    tokens: int = 8192,
) -> Target:
    """K3's whole KDA layer on packed documents, by default at Kimi Linear's size.

    Unless `fused`, the convolution and the output norm are left to XLA.
    """
    config = dataclasses.replace(freeze("k3").model, width=width, kda_heads=heads)
    module = jax.eval_shape(lambda: cast(KDA(config, jax.random.key(0)), jnp.bfloat16))
    if not fused:
        for op in ("convolution", "gated_norm"):
            mock.patch(f"pallas_kernels.{op}.tpu.suits", return_value=False).start()

    def forward(segment_ids: Array, module: KDA, x: Array) -> Array:
        return module(x, BatchInfo(segment_ids), {}).y

    x = ShapeDtypeStruct((1, tokens, width), jnp.bfloat16)
    shapes = [ShapeDtypeStruct((1, tokens), jnp.int32), module, x]
    return (with_gradients(forward), [*shapes, x]) if backward else (forward, shapes)
