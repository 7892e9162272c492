"""Turns a config and a run folder into a job: checks that they agree, and gets the data ready."""

import dataclasses
import hashlib
import json
import logging

import numpy as np

from k3jax.checkpoints.loading import Checkpoint
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.data.batches import Rows
from k3jax.data.prepare import make_tokenizer
from k3jax.data.sources import find_files
from k3jax.data.store import open_store, read_manifest
from k3jax.errors import require
from k3jax.model.config import EXECUTION_KEYS, TUNING_KEYS, ModelConfig
from k3jax.model.origin import Origin
from k3jax.parallel.hosts import failing_together, from_every_host, is_first_host
from k3jax.settings import flatten, from_dict
from k3jax.text.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
from k3jax.training.config import TrainConfig
from k3jax.training.resuming import (
    PATH_KEYS,
    check_agreement,
    is_new_stage,
    with_absolute_paths,
)
from k3jax.training.splits import open_split, patterns_of, prepare_split, rows_of
from k3jax.training.stages import Stage, as_of_step, end_stage, present_stage

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Job:
    config: TrainConfig
    model: ModelConfig  # With what the tokenizer and `init_from` decide filled in.
    tokenizer: Tokenizer
    train: Rows | None  # None in reinforcement learning, which makes its own.
    eval: Rows | None
    start: int  # The steps already taken.
    stage: Stage


def initial_model_config(config: TrainConfig) -> ModelConfig:
    """The model that a new run would train, before the tokenizer is known."""
    asked = config.model
    require(
        asked.lora_rank or not asked.packed_experts,
        "Packed experts cannot be trained; set model.lora_rank, or for experts that learn and are "
        "exported in MXFP4, model.quantize_experts instead of model.packed_experts.",
    )
    require(
        asked.lora_rank or asked.lora_targets == ModelConfig.lora_targets,
        "model.lora_targets does nothing without model.lora_rank; set that too.",
    )
    if not config.init_from:
        return asked
    source, tuning = Checkpoint(config.init_from), {key: getattr(asked, key) for key in TUNING_KEYS}
    if asked.lora_rank:
        stored = source.config.uses_mxfp4 or source.is_packed(by_config=True)
        tuning["packed_experts"] = asked.uses_mxfp4 or stored
    return dataclasses.replace(_executed_as(source.config, config), **tuning)


def open_job(config: TrainConfig, run: RunFolder) -> Job:
    """Until its first checkpoint, a run folder takes any config; after that, only its own.

    The first process brings the folder up to date, and then every process reads it.
    """
    config = with_absolute_paths(config)
    with failing_together():
        if is_first_host():
            _update_folder(config, run)
    with failing_together():
        require(
            run.exists(),
            f"{run.path} is not there; the workdir must be in gs://, or on a disk that all share.",
        )
        job = _read_job(config, run)
    settings = {k: v for k, v in flatten(dataclasses.asdict(config)).items() if k not in PATH_KEYS}
    digest = hashlib.sha256(json.dumps([settings, job.start, run.read()]).encode()).digest()
    digests = from_every_host(np.frombuffer(digest, np.uint8))
    require(
        (digests == digests[0]).all(),
        f"The processes differ in their config, or in what they find in {run.path}; give all the "
        "same command, and a workdir in gs:// or on a disk that they share.",
    )
    return job


def _update_folder(config: TrainConfig, run: RunFolder) -> None:
    start = run.latest_step() or 0
    manifest = as_of_step(run.read(), start) if start else {}
    patterns = patterns_of(config)
    folders = {split: split for split in patterns} | manifest.get("stores", {})
    kept = set(patterns) if start else set()  # The splits that must hold the tokens that they did.
    if start:
        stored = from_dict(TrainConfig, manifest["config"])
        check_agreement(config, stored, run, start)
        tokenizer = load_tokenizer(run.tokenizer)
        model = _executed_as(from_dict(ModelConfig, manifest["model"], "model."), config)
        if is_new_stage(config, stored):
            manifest = end_stage(manifest, start)
            same_field = config.data.text_field == stored.data.text_field
            kept = {k for k in kept if same_field and patterns[k] == getattr(stored.data, k)}
            folders |= {k: f"{k}-{len(manifest['stages'])}" for k in patterns.keys() - kept}
    else:
        origin = Checkpoint(config.init_from).origin() if config.init_from else Origin()
        tokenizer = _choose_tokenizer(config)
        model = _fit_to_tokenizer(initial_model_config(config), tokenizer, config.init_from)

    digests = {
        k: prepare_split(
            k, config.data, run, folders[k], tokenizer, manifest if k in kept else None
        )
        for k in patterns
    }
    if not start:
        if config.rl.tasks or open_split(config.data.train, run, folders["train"]).ends is not None:
            model = _stopping_at(model, tokenizer.stop_ids)
        run.write_origin(origin, tokenizer)
    run.write(
        config=dataclasses.asdict(config),
        model=dataclasses.asdict(model),
        data=digests,
        stores=folders,
        stages=manifest.get("stages", []),
    )


def _read_job(config: TrainConfig, run: RunFolder) -> Job:
    manifest, tokenizer = run.read(), load_tokenizer(run.tokenizer)
    stores = {}
    for split, pattern in patterns_of(config).items():
        stores[split] = open_split(pattern, run, manifest["stores"].get(split, split))
        require(
            stores[split].manifest["sha256"] == manifest["data"].get(split),
            f"{pattern} holds other tokens here than on the first process; give all the same data.",
        )
    rows: tuple[Rows | None, Rows | None] = rows_of(stores, config.data) if stores else (None, None)
    return Job(
        config,
        from_dict(ModelConfig, manifest["model"], "model."),
        tokenizer,
        *rows,
        run.latest_step() or 0,
        present_stage(manifest),
    )


def _executed_as(model: ModelConfig, config: TrainConfig) -> ModelConfig:
    return dataclasses.replace(model, **{key: getattr(config.model, key) for key in EXECUTION_KEYS})


def _choose_tokenizer(config: TrainConfig) -> Tokenizer:
    data = config.data
    if config.init_from and find_tokenizer(config.init_from):
        return load_tokenizer(config.init_from)
    if read_manifest(data.train):
        return open_store(data.train).tokenizer
    return make_tokenizer(data.tokenizer, data.vocab_size, find_files(data.train), data.text_field)


def _fit_to_tokenizer(model: ModelConfig, tokenizer: Tokenizer, source: str | None) -> ModelConfig:
    size = model.vocab_size or tokenizer.vocab_size
    mend = f"set data.tokenizer to that of {source}" if source else "leave model.vocab_size unset"
    require(
        size >= tokenizer.vocab_size,
        f"The tokenizer has {tokenizer.vocab_size} ids, but the model's vocab_size is {size}; "
        f"{mend}.",
    )
    pad_id = tokenizer.pad_id if model.pad_id is None else model.pad_id
    model = dataclasses.replace(model, vocab_size=size, pad_id=pad_id)
    return _stopping_at(model, (tokenizer.eos_id,))


def _stopping_at(model: ModelConfig, ids: tuple[int, ...]) -> ModelConfig:
    return dataclasses.replace(model, stop_ids=tuple(dict.fromkeys([*model.stop_ids, *ids])))
