"""The loss of the multi-token prediction layer, which the trainer adds to any other."""

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.model.model import Model
from k3jax.model.mtp import PREFIX
from k3jax.model.types import Batch, BatchInfo, Statistics
from k3jax.parallel.sharding import BATCH, SEQUENCE, per_replica_rows, shard


def mtp_loss(model: Model, batch: Batch, hidden: Array) -> tuple[Array, Statistics]:
    """The mean cross-entropy of each token's second successor, and the layer's statistics.

    The batch is a packed one, and `hidden` is the model's output for it. A prediction counts as
    much as the next token's own does, and not at all across the end of a document.
    """

    def shifted(*arrays: Array) -> list[Array]:
        return [jnp.pad(x[:, 1:], [(0, 0), (0, 1)]) for x in arrays]

    arrays = (batch.tokens, batch.targets, batch.weights, batch.segment_ids)
    whole_rows = jax.tree.map(lambda x: shard(x, BATCH), arrays)
    tokens, targets, weights, next_ids, ids = (
        shard(x, BATCH, SEQUENCE) for x in (*per_replica_rows(shifted, *whole_rows), whole_rows[-1])
    )
    weights = jnp.where(next_ids == ids, weights, 0)
    out = model.predict_next(hidden, tokens, BatchInfo(ids, statistics=True))
    losses = jnp.where(weights != 0, model.cross_entropy(out.hidden, targets), 0)
    total = weights.sum()
    statistics = {PREFIX + kind: each for kind, each in out.statistics.items()}
    return jnp.sum(losses * weights) / jnp.where(total > 0, total, 1), statistics
