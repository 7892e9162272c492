"""The layers' weights, stacked by kind, and how one device calls one sublayer of them."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from k3jax.model import lora
from k3jax.model.config import ModelConfig
from k3jax.model.residuals import AttnResidual
from k3jax.model.sublayer import KINDS, Sublayer, check_attributes, check_output
from k3jax.model.types import Arrays, BatchInfo, SublayerOutput
from k3jax.model.weights import key_stream
from k3jax.parallel.sharding import max_over_shards, sum_over_shards


class Branch(nnx.Module):
    """A sublayer, with the attention residual that gives it its input, and any LoRA adapters."""

    def __init__(self, config: ModelConfig, kind: str, key: Array):
        self.read = AttnResidual(config)
        self.body = KINDS[kind](config, key)
        check_attributes(self.body)
        if config.lora_rank:
            self.lora = lora.create_adapters(config, kind, self.body, key)


def adapted_body(branch: Branch, config: ModelConfig) -> Sublayer:
    return lora.adapted(branch.body, branch.lora, config) if config.lora_rank else branch.body


class Stack(nnx.Module):
    """Has an attribute for each kind in `config.layers_of`: its branches, stacked."""

    def __init__(self, config: ModelConfig, key: Array):
        keys = key_stream(key)
        for kind, layers in config.layers_of.items():
            create = jax.vmap(functools.partial(Branch, config, kind))
            setattr(self, kind, create(jax.random.split(next(keys), len(layers))))
        if config.lora_rank:
            bodies = {kind: self[kind].body for kind in config.layers_of}
            lora.check_targets(config, lora.adaptable(bodies))

    def __getitem__(self, kind: str) -> Branch:
        return getattr(self, kind)


@jax.jit(static_argnums=0)
def run_branch(
    config: ModelConfig, branch: Branch, mix: Array, info: BatchInfo, cache: Arrays
) -> SublayerOutput:
    """Takes one device's tokens, and gathered weights. Its statistics and losses are of all."""
    body, x = adapted_body(branch, config), branch.read(mix)
    y_and_cache = operator.attrgetter("y", "cache")

    def call(info: BatchInfo, cache: Arrays, x: Array) -> SublayerOutput:
        # By keyword, since nnx.tabulate cannot show a dataclass among positional arguments.
        out = body(x, info=info, cache=cache)
        check_output(type(body), config, out, x, info, cache)
        return out

    if info.parts and not body.takes_flat_batches:
        out = SublayerOutput(*info.by_part(lambda *each: y_and_cache(call(*each)), cache, x))
    else:
        out = call(info, cache, x)
    totals = _over_the_batch(type(body), config, out, info)
    return SublayerOutput(out.y.astype(x.dtype), out.cache if cache else {}, *totals)


def _over_the_batch(
    kind: type[Sublayer], config: ModelConfig, out: SublayerOutput, info: BatchInfo
) -> tuple[Arrays, Arrays]:
    """Combines the devices' statistics, and averages each loss over all their real tokens."""
    combine = {"sum": sum_over_shards, "max": max_over_shards}
    statistics = {
        name: combine[x.combine](jax.lax.stop_gradient(out.statistics[name]).astype(x.dtype))
        for name, x in kind.statistics(config).items()
        if info.statistics
    }
    real, losses = info.real(out.y), {}
    for name in () if info.is_cached else kind.loss_names(config):
        total = jnp.where(real, out.losses[name], 0).sum(dtype=jnp.float32)
        losses[name] = sum_over_shards(total) / jnp.maximum(sum_over_shards(real.sum()), 1)
    return statistics, losses


def take(stacks: Any, index: Array | int) -> Any:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), stacks)


def put(stacks: Any, index: Array | int, values: Any) -> Any:
    return jax.tree.map(
        lambda x, y: jax.lax.dynamic_update_index_in_dim(x, y, index, 0), stacks, values
    )
