"""Conversations as the sampler saw them, packed into the training step's batches."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from k3jax.agents.policy import Trace
from k3jax.data.batches import BATCH_DTYPES, Batch
from k3jax.data.packing import pack

RL_DTYPES = BATCH_DTYPES | {
    "sampler_logprobs": "float32",
    "advantages": "float32",
    "teacher_logprobs": "float32",
    "is_taught": "bool",
}


@dataclasses.dataclass(frozen=True)
class Sample:
    """The arrays have one value for each id."""

    ids: np.ndarray
    logprobs: np.ndarray
    versions: np.ndarray  # Of the weights that wrote it. -1 for a prompt's or a tool's.
    advantage: float
    effort: str
    teacher: str | None = None
    teacher_logprobs: np.ndarray | None = None


def sample_of(trace: Trace, advantage: float, effort: str, teacher: str | None) -> Sample:
    ids, versions = np.array(trace.ids, np.int32), np.array(trace.versions, np.int32)
    return Sample(ids, np.array(trace.logprobs, np.float32), versions, advantage, effort, teacher)


class Packed(NamedTuple):
    batch: Batch  # The arrays of `RL_DTYPES`, each [B, T].
    versions: np.ndarray  # [B, T], of the targets.
    places: dict[int, tuple[int, slice]]  # Where the targets of each sample lie, by its index.


def pack_samples(samples: Sequence[Sample], rows: int, length: int, seed: int) -> Iterator[Packed]:
    """As few batches as hold them all, filled evenly, so that no update rests on a few tokens."""
    packed = pack(np.array([len(sample.ids) - 1 for sample in samples]), length)
    order = np.random.default_rng(seed).permutation(len(packed))
    for part in np.array_split(order, math.ceil(len(packed) / rows)) if packed else ():
        batch = {name: np.zeros((rows, length), dtype) for name, dtype in RL_DTYPES.items()}
        versions, places = np.full((rows, length), -1, np.int32), {}
        for row, members in enumerate(packed[index] for index in part):
            used = 0
            for segment, index in enumerate(members, 1):
                sample = samples[index]
                places[index] = place = row, slice(used, used := used + len(sample.ids) - 1)
                versions[place] = sample.versions[1:]
                for name, values in _columns(sample, segment).items():
                    batch[name][place] = values
        yield Packed(batch, versions, places)


def _columns(sample: Sample, segment: int) -> dict[str, object]:
    taught = sample.teacher_logprobs
    return {
        "tokens": sample.ids[:-1],
        "targets": sample.ids[1:],
        "segment_ids": segment,
        "weights": sample.versions[1:] >= 0,
        "sampler_logprobs": sample.logprobs[1:],
        "advantages": sample.advantage,
        "teacher_logprobs": 0 if taught is None else taught[1:],
        "is_taught": taught is not None,
    }
