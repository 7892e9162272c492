"""`k3jax.probe`: where the attention residuals look, and where the routers send tokens."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3jax.errors import require
from k3jax.model.model import Model
from k3jax.model.residuals import AttnResidual
from k3jax.model.rows import Ids, as_ids, check_ids
from k3jax.model.stack import Span, first_residual, scan_layers, visible_sources
from k3jax.model.sublayer import padded_length
from k3jax.model.types import BatchInfo
from k3jax.parallel.hosts import to_host
from k3jax.parallel.sharding import (
    BATCH,
    SEQUENCE,
    mesh_of,
    per_shard,
    shard,
    shards,
    sum_over_shards,
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Probe:
    """Both dicts are in the order of depth.

    Attributes:
        residual_weights: For each sublayer, named like "3 mla", and then the "head", the mean
            weight that it gives the embedding, each block but the last, and the sum of its own
            block so far. It is empty for a model with plain residuals.
        expert_load: For each layer that has experts, how many tokens chose each.
    """

    residual_weights: dict[str, np.ndarray]
    expert_load: dict[int, np.ndarray]


def probe(model: Model, tokens: Ids) -> Probe:
    """Runs the model on ids [B, T], each row of which is one document."""
    require(isinstance(model, Model), f"probe takes a model from k3jax.load, not {type(model)}.")
    config, ids = model.config, to_host(as_ids(tokens, "tokens"))
    check_ids(ids, config)
    ids = ids.astype(np.int32)
    with mesh_of(model):
        rows, length = ids.shape
        padding = [(0, -rows % shards(BATCH)), (0, padded_length(config, length) - length)]
        results = _probe(model, np.pad(ids, padding), np.pad(np.ones_like(ids), padding))
        sums, loads = jax.tree.map(to_host, results)
    weights = {}
    if config.residual_block:
        for layer in range(len(config.layers)):
            for kind, layers in config.layers_of.items():
                if layer in layers:
                    weights[f"{layer} {kind}"] = sums[kind][layers.index(layer)] / ids.size
        weights["head"] = sums["head"] / ids.size
    by_layer = zip(config.layers_of.get("moe", ()), loads, strict=True)
    return Probe(residual_weights=weights, expert_load=dict(by_layer))


@jax.jit
def _probe(model: Model, tokens: Array, real: Array) -> tuple[dict[str, Array], Array | tuple[()]]:
    config = dataclasses.replace(model.config, remat="sublayer")
    tokens, real = (shard(x, BATCH, SEQUENCE) for x in (tokens, real))
    span, first = Span(config, 0, len(config.layers)), first_residual(config, model.embed(tokens))
    info = BatchInfo(real, statistics=True, kernels=config.kernels)
    end = scan_layers(span, model.stack, first, info, keep_inputs=True)
    loads = end.statistics["moe"]["load"] if "moe" in end.statistics else ()
    last, bank = end.residual.running, end.residual.bank
    if bank is None:
        return {}, loads

    def summed(read: AttnResidual, running: Array, visible: Array) -> Array:
        # The bank only grows, so its last value serves every sublayer.
        return per_shard(_sum_weights, read, real, running, bank, visible)[1]

    sums = {"head": summed(model.read, last, jnp.ones(len(bank) + 1, bool))}
    for kind, layers in config.layers_of.items():
        visible = jnp.stack([jnp.asarray(visible_sources(config, kind, x)) for x in layers])
        stacks = (model.stack[kind].read, end.inputs[kind], visible)
        sums[kind] = jax.lax.map(lambda each: summed(*each), stacks)
    return sums, loads


def _sum_weights(
    read: AttnResidual, real: Array, running: Array, bank: Array, visible: Array
) -> tuple[Array, Array]:
    weights = read.weights([x.astype(jnp.float32) for x in (bank, running[None])], visible)
    return real, sum_over_shards(jnp.sum(weights[..., 0], (1, 2), where=real != 0))
