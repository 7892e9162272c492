"""Turns a config and a run folder into a job: checks that they agree, and gets the data ready."""

import dataclasses
import hashlib
import json
import logging
import operator

import numpy as np

from k3jax import hub
from k3jax.checkpoints.loading import Checkpoint
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.data.batches import Rows
from k3jax.data.provenance import has_contents
from k3jax.data.store import open_store, read_manifest
from k3jax.errors import require
from k3jax.model.config import EXECUTION_KEYS, TUNING_KEYS, ModelConfig
from k3jax.model.origin import Origin
from k3jax.parallel.hosts import failing_together, from_every_host, is_first_host
from k3jax.settings import flatten, from_dict
from k3jax.text.tokenizer import FAST_FILE, Tokenizer, find_tokenizer, load_tokenizer
from k3jax.training.config import TrainConfig
from k3jax.training.defaults import OPTIMIZER_KEYS, as_stored, for_a_new_run, left_alone
from k3jax.training.origins import identify_sources, with_true_sources
from k3jax.training.resuming import (
    PATH_KEYS,
    check_agreement,
    is_new_stage,
    with_absolute_paths,
)
from k3jax.training.splits import (
    learns_to_think,
    new_tokenizer,
    open_split,
    patterns_of,
    prepare_split,
    rows_of,
)
from k3jax.training.stages import Stage, as_of_step, end_stage, present_stage
from k3jax.training.unused_keys import unused_keys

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
    settings = flatten(dataclasses.asdict(job.config))
    settings = {key: value for key, value in settings.items() if key not in PATH_KEYS}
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
        config = as_stored(config, stored)
        check_agreement(config, stored, run, start)
        sources, defaults = manifest.get("sources", {}), manifest.get("defaults", [])
        config = with_true_sources(config, stored, sources, run)
        tokenizer = load_tokenizer(run.tokenizer)
        model = _executed_as(from_dict(ModelConfig, manifest["model"], "model."), config)
        if is_new_stage(config, stored):
            manifest = end_stage(manifest, start)
            reading = operator.attrgetter("text_field", "encoding")
            is_read_alike = reading(config.data) == reading(stored.data)
            kept = {k for k in kept if is_read_alike and patterns[k] == getattr(stored.data, k)}
            folders |= {k: f"{k}-{len(manifest['stages'])}" for k in patterns.keys() - kept}
    else:
        origin = Checkpoint(config.init_from).origin() if config.init_from else Origin()
        tokenizer = _choose_tokenizer(config)
        model = _fit_to_tokenizer(initial_model_config(config), tokenizer, config.init_from)
        sources, defaults = identify_sources(config), left_alone(config)

    digests = {
        k: prepare_split(
            k, config.data, run, folders[k], tokenizer, manifest if k in kept else None
        )
        for k in patterns
    }
    store = None if config.rl.tasks else open_split(config.data.train, run, folders["train"])
    has_chats = store is not None and store.ends is not None
    thinking = config.data.thinking and manifest.get("thinking", True)
    if not start:
        config = _with_defaults(config, model, digests.get("train"))
        if has_chats or not store:
            model = _stopping_at(model, tokenizer.stop_ids)
        elif config.init_from:  # Plain text teaches neither mode.
            thinking = thinking and Checkpoint(config.init_from).thinks()
        run.write_origin(origin, tokenizer)
    else:
        config = _without_unchecked_paths(config, stored, run, {k: folders[k] for k in kept})
    run.write(
        config=dataclasses.asdict(config),
        model=dataclasses.asdict(model),
        data=digests,
        stores=folders,
        stages=manifest.get("stages", []),
        sources=sources,
        defaults=defaults,
        thinking=learns_to_think(store, config.data) if store and has_chats else thinking,
    )


def _with_defaults(config: TrainConfig, model: ModelConfig, digest: str | None) -> TrainConfig:
    """Settles a new run's settings, and says what tuning uses and what will not be read."""
    has_tokenizer = _own_tokenizer(config) is not None
    for line in unused_keys(config, initial_model_config(config), has_tokenizer):
        log.warning(line)
    if config.init_from:
        source = Checkpoint(config.init_from)
        if source.config.quantize_experts and not model.uses_mxfp4:
            log.warning(
                "%s was trained with model.quantize_experts, and this run is not.", config.init_from
            )
        # On the source's own data, hold out what it never saw.
        holdout_from = config.data.holdout_from or source.holdout_for(digest)
        data = dataclasses.replace(config.data, holdout_from=holdout_from)
        config = dataclasses.replace(config, data=data)
    settled = for_a_new_run(config, model)
    if config.is_tuning:
        values = (
            f"{key}={getattr(settled.optimizer, key)}" + " (default)" * (key in left_alone(config))
            for key in OPTIMIZER_KEYS
        )
        log.info("Tuning with %s", ", ".join(values))
    return settled


def _without_unchecked_paths(
    config: TrainConfig, stored: TrainConfig, run: RunFolder, folders: dict[str, str]
) -> TrainConfig:
    """A store with no checksums of its files cannot vouch for new ones, so the old path stays."""
    unchecked = {
        split: getattr(stored.data, split)
        for split, folder in folders.items()
        if not read_manifest(getattr(config.data, split))
        and not has_contents(open_store(str(run.tokens / folder)).manifest["source"])
    }
    return dataclasses.replace(config, data=dataclasses.replace(config.data, **unchecked))


def _read_job(config: TrainConfig, run: RunFolder) -> Job:
    manifest, tokenizer = run.read(), load_tokenizer(run.tokenizer)
    config = as_stored(config, from_dict(TrainConfig, manifest["config"]))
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


def _own_tokenizer(config: TrainConfig) -> Tokenizer | None:
    """The one that comes with `init_from`, or else with a token store."""
    source, data = config.init_from, config.data
    if source and find_tokenizer(source):
        return load_tokenizer(source)
    if read_manifest(data.train):
        return open_store(data.train).tokenizer
    if source and data.tokenizer in ("bytes", "bpe"):  # Which would give its ids other meanings.
        require(
            not (hub.small_files(source) / FAST_FILE).is_file(),
            f"{source} has only a {FAST_FILE}, which k3jax does not read; set data.tokenizer to "
            "the tiktoken file that it was made from.",
        )
    return None


def _choose_tokenizer(config: TrainConfig) -> Tokenizer:
    return _own_tokenizer(config) or new_tokenizer(config.data)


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
