"""Direct preference optimisation (DPO): its loss, in training and on held-out pairs.

In a row, pair n is the segments 2n - 1, its chosen reply, and 2n, its rejected one. The weights of
a pair's targets add up to 1, so a micro-batch's weights count its pairs.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3jax.data.batches import Rows, evaluation_batches
from k3jax.model.model import Model
from k3jax.model.types import Arrays, Batch, Output
from k3jax.parallel.rows import from_own_rows, own_rows
from k3jax.training.metrics import Record
from k3jax.training.reference import REFERENCE, Reference
from k3jax.training.step import next_token_loss, packed_batch


@dataclasses.dataclass(frozen=True)
class PreferenceLoss:
    """The mean over pairs of -log(sigmoid(beta * margin)).

    A margin is how much the model has raised the chosen reply's log-probability above the
    reference's, less the same for the rejected reply.
    """

    beta: float

    def __call__(self, model: Model, batch: Batch) -> tuple[Array, Output]:
        _, output = next_token_loss(model, batch)
        assert output.logprobs is not None
        # A pair may lie across the devices of the context axis, so the compiler lays this out.
        means = jax.sharding.auto_axes(self.means, out_sharding=jax.P())
        gains = output.logprobs - batch.extras[REFERENCE]
        loss, margin, accuracy = means(gains, batch.segment_ids, batch.weights)
        output.metrics.update(margin=margin, accuracy=accuracy)
        return loss, output

    def means(self, gains: Array, segment_ids: Array, weights: Array) -> tuple[Array, Array, Array]:
        """From [B, T] arrays: the loss, beta times the margin, and the share of margins above 0."""

        def by_pair(values: Array) -> Array:
            def of_row(values: Array, pairs: Array) -> Array:
                return jax.ops.segment_sum(values, pairs, len(values) // 2 + 1)

            return jax.vmap(of_row)(values, (segment_ids + 1) // 2)

        signed = jnp.where(weights > 0, jnp.where(segment_ids % 2 == 1, gains, -gains), 0)
        margins, is_pair = self.beta * by_pair(signed), by_pair(weights) > 0
        count = jnp.maximum(is_pair.sum(), 1)
        loss, margin, accuracy = (
            jnp.sum(x, where=is_pair) / count
            for x in (-jax.nn.log_sigmoid(margins), margins, (jnp.sign(margins) + 1) / 2)
        )
        return loss, margin, accuracy


@jax.jit(static_argnames="loss_fn")
def _sums(model: Model, arrays: Arrays, loss_fn: PreferenceLoss) -> Array:
    loss, output = loss_fn(model, packed_batch(arrays))
    means = [jnp.ones(()), loss, output.metrics["margin"], output.metrics["accuracy"]]
    return jnp.stack(means) * arrays["weights"].sum()


def held_out_preferences(
    model: Model,
    reference: Reference,
    loss_fn: PreferenceLoss,
    rows: Rows,
    layout: jax.ShapeDtypeStruct,
    most_rows: int,
) -> Record:
    sums = []
    for own in evaluation_batches(rows, layout.shape[0], most_rows, own_rows(layout)):
        batch = from_own_rows(own, layout)
        sums.append(_sums(model, batch | {REFERENCE: reference.logprobs(batch, model)}, loss_fn))
    pairs, *totals = np.sum(jax.device_get(sums), axis=0, dtype=np.float64).tolist()
    names = ("eval_loss", "eval_margin", "eval_accuracy")
    return {name: total / pairs for name, total in zip(names, totals, strict=True)}
