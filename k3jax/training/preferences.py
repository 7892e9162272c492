"""Direct preference optimisation (DPO): its loss, and the reference model that it compares with.

In a row, pair n is the segments 2n - 1, its chosen reply, and 2n, its rejected one. The weights of
a pair's targets add up to 1, so a micro-batch's weights count its pairs.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3jax.checkpoints import orbax_io
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.data.batches import Rows, evaluation_batches
from k3jax.model.accounting import abstract_model
from k3jax.model.model import Model
from k3jax.model.trees import named_leaves, named_variables, on_devices, with_leaves
from k3jax.model.types import Arrays, Batch, Output
from k3jax.model.weights import LowRank
from k3jax.parallel.rows import from_own_rows, own_rows
from k3jax.training.job import Job
from k3jax.training.metrics import Record
from k3jax.training.step import next_token_loss, packed_batch, target_logprobs

REFERENCE = "reference_logprobs"  # In a batch: the reference's, of each target.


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


class Reference:
    """The model that the run began with. Under LoRA that is the same weights with no adapters.

    Otherwise it is a second copy, in the dtype of the activations, which the run folder keeps so
    that the run resumes without its source.
    """

    def __init__(self, job: Job, run: RunFolder, model: Model):
        self.loss_fn, self._copy = PreferenceLoss(job.config.optimizer.dpo_beta), None
        if job.model.lora_rank:
            variables = named_variables(model).items()
            self._zeros = {k: jnp.zeros_like(x[...]) for k, x in variables if type(x) is LowRank}
            return
        if not job.start:
            with orbax_io.Saver(run.reference, 1, model) as saver:
                saver.save(0, {"model": named_leaves(model)}, overwrite=True)
        target = on_devices(abstract_model(job.model, job.model.dtype))
        self._copy = orbax_io.restore(run.reference, 0, {"model": target})["model"]

    def added_to(self, batches: Arrays, model: Model) -> Arrays:
        """Takes micro-batches [A, B, T], and the model as it is now."""
        count = len(batches["tokens"])
        each = ({name: x[i] for name, x in batches.items()} for i in range(count))
        return batches | {REFERENCE: jnp.stack([self._logprobs(x, model) for x in each])}

    def evaluate(
        self, model: Model, rows: Rows, layout: jax.ShapeDtypeStruct, most_rows: int
    ) -> Record:
        sums = []
        for own in evaluation_batches(rows, layout.shape[0], most_rows, own_rows(layout)):
            batch = from_own_rows(own, layout)
            sums.append(
                _sums(model, batch | {REFERENCE: self._logprobs(batch, model)}, self.loss_fn)
            )
        pairs, *totals = np.sum(jax.device_get(sums), axis=0, dtype=np.float64).tolist()
        names = ("eval_loss", "eval_margin", "eval_accuracy")
        return {name: total / pairs for name, total in zip(names, totals, strict=True)}

    def _logprobs(self, batch: Arrays, model: Model) -> Array:
        reference = with_leaves(model, self._zeros) if self._copy is None else self._copy
        return target_logprobs(reference, batch)
