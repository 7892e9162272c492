"""`k3jax.save`: a model in the layout of Moonshot's releases."""

import contextlib
import dataclasses
import json
import logging
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from k3jax.checkpoints import hf_config, hf_vision
from k3jax.checkpoints.conversion import convert
from k3jax.checkpoints.hf_names import places_of
from k3jax.checkpoints.hf_origin import FLOAT32, LAYOUT, TRAINING, training_of
from k3jax.checkpoints.hf_tensors import INDEX, SINGLE
from k3jax.checkpoints.hf_writing import TensorGroup, tensor_groups
from k3jax.checkpoints.loading import dtype_name
from k3jax.checkpoints.shard_files import DTYPES, create_file
from k3jax.errors import require
from k3jax.files import json_bytes, new_folder, parse_json, write_atomically
from k3jax.model import lora
from k3jax.model.config import ModelConfig
from k3jax.model.model import Model
from k3jax.model.trees import named_leaves, with_leaves
from k3jax.parallel.hosts import failing_together, is_first_host
from k3jax.text import tokenizer as tokenizers
from k3jax.text.hf_tokenizer import transformers_files

log = logging.getLogger(__name__)

FILE_BYTES = 5 * 10**9  # A file ends with the first layer that fills it.


def save(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    tokenizer: tokenizers.Tokenizer | None = None,
    dtype: DTypeLike = jnp.bfloat16,
    packed: bool | None = None,
) -> None:
    """Writes a Hugging Face folder, which appears whole or not at all. Adapters are merged in.

    In a job of several processes every one calls this, and the first writes.

    Args:
        model: The model.
        folder: A new or empty folder, local or in gs://.
        tokenizer: By default, the one that the model was loaded or trained with, if any.
        dtype: bfloat16 or float32. What K3's release keeps in float32 is never rounded.
        packed: Whether to write the routed experts in MXFP4. By default they are if the model
            holds them so, or was trained for it.

    Raises:
        ValueError: The folder is not empty, or the experts' sizes do not suit MXFP4.
    """
    require(isinstance(model, Model), f"save takes a model and then a folder, not {type(model)}.")
    name = dtype_name(dtype)
    config = model.config.plain(model.config.uses_mxfp4 if packed is None else packed)
    # Packed experts are decoded one at a time as they are written, not all at once.
    held = dataclasses.replace(
        config, packed_experts=config.uses_mxfp4 or model.config.packed_experts
    )
    context, thinking, adapted, is_tuned = training_of(model.origin)
    adapted = model.config.lora_targets if model.config.lora_rank else adapted
    files = _small_files(model, tokenizer, thinking)
    original = json.loads(files.pop("config.json", b"null"))
    described = json_bytes(hf_config.describe(config, original, name, context, thinking))

    with contextlib.ExitStack() as stack:
        with failing_together():
            place = stack.enter_context(new_folder(folder)) if is_first_host() else None
        # The model's own mesh, if it has one, whichever is current.
        sharding = getattr(jax.tree.leaves(model)[0], "sharding", None)
        stack.enter_context(jax.set_mesh(getattr(sharding, "mesh", None)))
        model = convert(model, held, model.embedding.dtype)
        if name == "bfloat16" and (adapted or is_tuned):
            model = _round_keeping_changes(model, adapted)
        shards = _into_files(list(tensor_groups(model, name, config.packed_experts)))
        for file, groups in tqdm(
            shards.items(), "Writing", unit="file", delay=2, disable=not place
        ):
            _write_shard(place and place / file, groups)
        with failing_together():
            # In a bucket, the config marks the folder as whole.
            for file, data in (files | {INDEX: _index(shards), "config.json": described}).items():
                if place:
                    write_atomically(place / file, data)
            stack.close()
    if original and hf_vision.SECTION in original and not config.vision_layers and is_first_host():
        log.warning("%s has no vision tensors, since this model was made without them.", folder)


def _round_keeping_changes(model: Model, lora_targets: Sequence[str]) -> Model:
    """Rounds to bfloat16 what tuning has changed: the adapted matrices, or else everything."""
    leaves = named_leaves(model)
    names = [
        k for k, place in places_of(model).items() if not place.names.flat[0].endswith(FLOAT32)
    ]
    if lora_targets:
        names = [
            f"stack.{kind}.body.{name}"
            for kind in model.config.layers_of
            for name in lora.targeted(lora_targets, kind, model.stack[kind].body)
        ]
    wide = {name: leaves[name] for name in names if leaves[name].dtype == jnp.float32}
    return with_leaves(model, jax.jit(lambda x: jax.tree.map(lora.round_stochastically, x))(wide))


def check_tokenizer(tokenizer: Any, config: ModelConfig) -> None:
    require(isinstance(tokenizer, tokenizers.Tokenizer), "tokenizer must come from load_tokenizer.")
    require(
        tokenizer.vocab_size <= (config.vocab_size or 0),
        f"The tokenizer has {tokenizer.vocab_size:,} ids, but the model only "
        f"{config.vocab_size:,}; give the one that it was trained with.",
    )


def _small_files(
    model: Model, tokenizer: tokenizers.Tokenizer | None, thinking: bool
) -> dict[str, bytes]:
    files = {k: v for k, v in model.origin.files.items() if k not in (LAYOUT, TRAINING)}
    # Where there is a generation config, transformers stops only at the ids in it.
    if (name := hf_config.GENERATION_FILE) in files:
        before = parse_json(files[name], name)
        if (after := hf_config.with_stop_ids(before, model.config.stop_ids)) != before:
            files[name] = json_bytes(after)
    if model.config.vision_layers:
        name, config = hf_vision.PREPROCESSOR_FILE, model.config
        settings = parse_json(files[name], name) if name in files else None
        stated = settings and hf_vision.preprocessing_fields(settings, config)
        if not stated or dataclasses.replace(config, **stated) != config:
            files[name] = json_bytes(hf_vision.describe_preprocessing(config, settings))
    if tokenizer is not None:
        check_tokenizer(tokenizer, model.config)
        files.pop("special_tokens_map.json", None)  # It names the old tokenizer's.
    elif tokenizers.is_models_own(files):
        tokenizer = tokenizers.parse_tokenizer(files, "the model's tokenizer")
    else:
        return files
    others = {k: v for k, v in files.items() if k not in tokenizers.FILES}
    return others | transformers_files(tokenizer, thinking, others)


def _bytes(group: TensorGroup) -> int:
    return len(group.names) * math.prod(group.shape) * DTYPES[group.dtype].itemsize


def _into_files(layers: list[list[TensorGroup]]) -> dict[str, list[TensorGroup]]:
    files: list[list[TensorGroup]] = []
    for groups in layers:
        if not files or sum(map(_bytes, files[-1])) >= FILE_BYTES:
            files.append([])
        files[-1] += groups
    for groups in files:  # The widest first, so that every tensor is aligned.
        groups.sort(key=lambda group: -DTYPES[group.dtype].itemsize)
    if len(files) == 1:
        return {SINGLE: files[0]}
    return {f"model-{i:05}-of-{len(files):05}.safetensors": x for i, x in enumerate(files, 1)}


def _index(shards: dict[str, list[TensorGroup]]) -> bytes:
    every = [(file, group) for file, groups in shards.items() for group in groups]
    places = {name: file for file, group in every for name in group.names}
    total = sum(_bytes(group) for _, group in every)
    return json_bytes({"metadata": {"total_size": total}, "weight_map": places})


def _write_shard(path: Any, groups: list[TensorGroup]) -> None:
    """With no path, this process only takes its part in gathering the tensors."""
    layout = {name: (group.dtype, group.shape) for group in groups for name in group.names}
    write, failure = None, None
    with failing_together(), contextlib.ExitStack() as stack:
        for group in groups:
            tensors = group.fetch()
            try:
                for tensor in tensors if path and not failure else ():
                    write = write or stack.enter_context(create_file(path, layout))
                    write(tensor)
            except OSError as error:
                if jax.process_count() == 1:
                    raise
                failure = error  # It goes on gathering, or the others would wait for ever.
        if failure:
            raise failure
