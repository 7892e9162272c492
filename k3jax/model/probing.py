"""`k3jax.probe`: where the attention residuals look, and where the routers send tokens."""

import dataclasses

import jax
import numpy as np
from jax import Array

from k3jax.errors import require
from k3jax.model.executor import first_residual, forward_pass
from k3jax.model.model import Model
from k3jax.model.passes import summed
from k3jax.model.residuals import AttnResidual, all_sources, attend
from k3jax.model.rows import Ids, as_ids, check_ids
from k3jax.model.schedule import Span
from k3jax.model.sublayer import padded_length
from k3jax.model.types import BatchInfo, Residual
from k3jax.parallel.hosts import to_host
from k3jax.parallel.sharding import (
    BATCH,
    SEQUENCE,
    mesh_of,
    per_shard,
    shard,
    shards,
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
    config = model.config
    tokens, real = (shard(x, BATCH, SEQUENCE) for x in (tokens, real))
    span, first = Span(config, 0, len(config.layers)), first_residual(config, model.embed(tokens))
    info = BatchInfo(real, statistics=True, kernels=config.kernels, indexer=config.indexer)
    end = forward_pass(span, model.stack, first, info, {}, probes=True)
    loads = end.statistics["moe"]["load"] if "moe" in end.statistics else ()
    if end.bank is None:
        return {}, loads

    def of_head(read: AttnResidual, real: Array, last: Residual) -> tuple[Array, Array]:
        return real, summed(attend(read, all_sources(last))[1], BatchInfo(real))

    head = per_shard(of_head, model.read, real, Residual(end.running, end.bank))[1]
    return end.attention_sums | {"head": head}, loads
