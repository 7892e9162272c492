"""On-policy distillation: a teacher scores the very tokens that the student wrote."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from k3jax.checkpoints.loading import Checkpoint, load
from k3jax.errors import require
from k3jax.model.model import Model
from k3jax.parallel.hosts import to_host
from k3jax.parallel.rows import from_all_rows
from k3jax.rl.samples import Sample, pack_samples
from k3jax.text.messages import effort_options
from k3jax.text.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
from k3jax.training.compiling import micro_batch_layout
from k3jax.training.config import split_teacher
from k3jax.training.job import Job
from k3jax.training.reference import tempered
from k3jax.training.step import target_logprobs


def teacher_for(teachers: Sequence[str], domain: str, effort: str) -> str | None:
    """The source of the one that is named most exactly, if any suits."""
    sources = dict(map(split_teacher, teachers))
    subjects = (f"{domain}/{effort}", domain, f"*/{effort}", "*")
    return next((sources[subject] for subject in subjects if subject in sources), None)


def effort_message(sample: Sample, tokenizer: Tokenizer) -> range:
    """Where its ids tell the student how hard to think, which a teacher is not told."""
    if tokenizer.chat_template or sample.effort == "none":
        return range(0)
    message = tokenizer.encode_chat(
        [], add_generation_prompt=False, **effort_options(sample.effort)
    )
    # It comes first, or after the message that declares the tools.
    first = sample.ids[: len(message)].tolist() == message
    start = 0 if first else int(np.argmax(sample.ids == tokenizer.turn_end_id)) + 1
    assert sample.ids[start : start + len(message)].tolist() == message
    return range(start, start + len(message))


def _moved(model: Model, memory: str) -> Model:
    return jax.tree.map(lambda x: jax.device_put(x, x.sharding.with_memory_kind(memory)), model)


class Teachers:
    """They wait in the hosts' memory, and come to the devices one at a time."""

    def __init__(self, job: Job):
        self._config, self._tokenizer = job.config, job.tokenizer
        self._models: dict[str, Model] = {}
        temperature = job.config.rl.temperature
        for source in dict(map(split_teacher, job.config.rl.teachers)).values():
            size = Checkpoint(source).config.vocab_size or 0
            own = load_tokenizer(source) if find_tokenizer(source) else job.tokenizer
            require(
                own.fingerprint == job.tokenizer.fingerprint
                and size >= (job.model.vocab_size or 0),
                f"The teacher {source} has another vocabulary than the student, so it cannot score "
                "its tokens; use models that share a tokenizer.",
            )
            if source not in self._models:
                model = load(source, job.model.dtype, kernels=job.model.kernels)
                self._models[source] = _moved(tempered(model, temperature), "pinned_host")

    def score(self, samples: Sequence[Sample]) -> list[Sample]:
        """Gives `teacher_logprobs` to those that name a teacher."""
        scored = list(samples)
        for source, waiting in self._models.items():
            if own := [index for index, x in enumerate(samples) if x.teacher == source]:
                results = self._score(_moved(waiting, "device"), [samples[index] for index in own])
                for index, logprobs in zip(own, results, strict=True):
                    scored[index] = dataclasses.replace(samples[index], teacher_logprobs=logprobs)
        return scored

    def _score(self, model: Model, samples: list[Sample]) -> list[np.ndarray]:
        layout = micro_batch_layout(self._config, model.config)
        kept = [
            np.delete(np.arange(len(x.ids)), effort_message(x, self._tokenizer)) for x in samples
        ]
        shown = [
            dataclasses.replace(x, ids=x.ids[at], logprobs=x.logprobs[at], versions=x.versions[at])
            for x, at in zip(samples, kept, strict=True)
        ]
        results = [np.zeros(len(sample.ids), np.float32) for sample in samples]
        for batch, _, places in pack_samples(shown, layout.shape[0], layout.shape[1], seed=0):
            inputs = {name: batch[name] for name in ("tokens", "targets", "segment_ids")}
            logprobs = to_host(target_logprobs(model, from_all_rows(inputs, layout)))
            for index, place in places.items():
                results[index][kept[index][1:]] = logprobs[place]
        return results
