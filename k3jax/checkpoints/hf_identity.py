"""Tells Hugging Face models apart by their contents, whatever they are called."""

import concurrent.futures
import hashlib
import json
import math
import os

from k3jax import hub
from k3jax.checkpoints.hf_tensors import VISION_PREFIXES, Tensors
from k3jax.checkpoints.shard_files import DTYPES, Files, Stored
from k3jax.files import read_json

SAMPLE_BYTES = 2**28  # A model that is no larger is read whole.
SAMPLED_EXPERT_TENSORS = 2048  # K3 has half a million, and each costs a bucket a request.


def content_id(source: str | os.PathLike[str]) -> str:
    """A hub id's commit, or a SHA-256 of a folder's config and text tensors, in hex.

    A folder's is the same wherever it lies, and however its tensors are split into files. Above
    `SAMPLE_BYTES` it covers every tensor's name, type and shape, but only a sample of the values:
    the middle of every tensor outside the routed experts, and of evenly spaced ones inside them.
    That tells differently trained models apart. It is no checksum against damage.
    """
    if hub.is_id(source):
        return hub.Repository(str(source)).commit
    files = Files(source)
    every = sorted(Tensors(files).stored.items())
    tensors = {name: x for name, x in every if not name.startswith(VISION_PREFIXES)}
    shapes = [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]
    config = read_json(files.folder / "config.json")
    digest = hashlib.sha256(json.dumps([config, shapes], sort_keys=True).encode())

    sample, most_bytes = list(tensors.values()), SAMPLE_BYTES
    if sum(map(_bytes, sample)) > SAMPLE_BYTES:
        experts = [tensor for name, tensor in tensors.items() if ".experts." in name]
        sample = [tensor for name, tensor in tensors.items() if ".experts." not in name]
        count = min(len(experts), SAMPLED_EXPERT_TENSORS)
        sample += [experts[i * len(experts) // count] for i in range(count)]
        most_bytes = SAMPLE_BYTES // len(sample)

    def hash_middle(tensor: Stored) -> bytes:
        size = min(_bytes(tensor), most_bytes)
        start = tensor.offset + (_bytes(tensor) - size) // 2
        data = files.read(tensor.file, start, start + size) if size else b""
        return hashlib.sha256(data).digest()

    with concurrent.futures.ThreadPoolExecutor(4 if files.is_local else 32) as pool:
        digest.update(b"".join(pool.map(hash_middle, sample)))
    return digest.hexdigest()


def _bytes(tensor: Stored) -> int:
    """0 for an unsupported type, which loading refuses by name."""
    return math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize if tensor.dtype in DTYPES else 0
