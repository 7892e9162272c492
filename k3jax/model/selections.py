"""`k3jax.selections`: which tokens the indexers of a sparse model pick."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3jax.errors import require
from k3jax.model.model import Images, Model
from k3jax.model.rows import Ids, checked
from k3jax.model.sparse import SparseMLA
from k3jax.model.splicing import spliced
from k3jax.model.stack import Branch, adapted_body
from k3jax.model.sublayer import padded_length
from k3jax.model.types import Residual, kernel_options
from k3jax.model.weights import cast
from k3jax.parallel.hosts import to_host
from k3jax.parallel.sharding import BATCH, mesh_of, per_shard, shard, shards
from pallas_kernels.arrays import ceil_div
from pallas_kernels.sparse_attention.scores import index_scores
from pallas_kernels.sparse_attention.selection import select


class Selection(NamedTuple):
    """Of one sparse layer: [B, T, T], by query and then by key."""

    scores: np.ndarray  # 0 for the tokens after the query.
    is_selected: np.ndarray


def selections(model: Model, tokens: Ids, *, images: Images | None = None) -> dict[int, Selection]:
    """The tokens that each sparse layer's indexer picks, in rows [B, T] that are one document each.

    It holds every score, so it is for rows of a few thousand tokens.
    """
    require("S" in model.config.layers, "This model has no sparse layer, and so no indexer.")
    with mesh_of(model):
        batch = checked(model.config, tokens, None)
        batch = batch if images is None else spliced(model, batch, images)
        x = shard(model.embed(tokens) if batch.embeddings is None else batch.embeddings)
        rows, length, _ = x.shape
        missing = (-rows % shards(BATCH), padded_length(model.config, length) - length, 0)
        residual: Residual | Array = jnp.pad(x, [(0, count) for count in missing])
        found, done = {}, 0
        for number, layer in enumerate(model.config.layers_of["sparse"]):
            if layer:
                residual, done = model.run_layers(residual, done, layer), layer
            results = _select(model, residual, number, layer)
            found[layer] = Selection._make(to_host(x)[:rows, :length, :length] for x in results)
    return found


@jax.jit(static_argnums=(2, 3))
def _select(model: Model, residual: Residual | Array, number: int, layer: int) -> Any:
    config = model.config
    residual = residual if isinstance(residual, Residual) else Residual(residual)

    def local(branch: Branch, residual: Residual) -> tuple[tuple[Array, Array], None]:
        sources = [residual.running]
        if residual.bank is not None and config.residual_block:
            sources = [*residual.bank[: ceil_div(layer, config.residual_block)], *sources]
        body, x = adapted_body(branch, config), branch.read.mix(sources)
        assert isinstance(body, SparseMLA)
        scores = index_scores(
            *body.indexer(x, body.latents(x)[0]), **kernel_options(config.kernels)
        )
        is_visible = jnp.tril(jnp.ones(scores.shape[1:], bool))
        is_selected = select(scores[None], is_visible, config.index_topk)[0]
        return (jnp.where(is_visible, scores, 0), is_selected), None

    branch = cast(jax.tree.map(lambda x: x[number], model.stack["sparse"]), config.dtype)
    whole = jax.tree.map(lambda x: shard(x, *[None] * (x.ndim - 3), BATCH), residual)
    return per_shard(local, branch, whole, like=(whole.running,) * 2)[0]
