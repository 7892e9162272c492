"""The model that a run began with, to which DPO and RL's KL penalty compare the present one."""

import jax.numpy as jnp
from jax import Array

from k3jax.checkpoints import orbax_io
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.model.accounting import abstract_model
from k3jax.model.model import Model
from k3jax.model.trees import named_leaves, named_variables, on_devices, with_leaves
from k3jax.model.types import Arrays
from k3jax.model.weights import LowRank
from k3jax.training.job import Job
from k3jax.training.step import target_logprobs

REFERENCE = "reference_logprobs"  # In a batch: the reference's, of each target.


def tempered(model: Model, temperature: float) -> Model:
    """The model whose logits are this one's over `temperature`. Only the last norm differs."""
    if temperature == 1:
        return model
    return with_leaves(model, {"read.norm": named_leaves(model)["read.norm"] / temperature})


class Reference:
    """Under LoRA it is the same weights with no adapters.

    Otherwise it is a second copy, in the dtype of the activations, which the run folder keeps so
    that the run resumes without its source.
    """

    def __init__(self, job: Job, run: RunFolder, model: Model, temperature: float = 1.0):
        self._temperature, self._copy = temperature, None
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
        return batches | {REFERENCE: jnp.stack([self.logprobs(x, model) for x in each])}

    def logprobs(self, batch: Arrays, model: Model) -> Array:
        reference = with_leaves(model, self._zeros) if self._copy is None else self._copy
        return target_logprobs(tempered(reference, self._temperature), batch)
