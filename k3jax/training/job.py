"""Turns a config and a run folder into a job: checks that they agree, and gets the data ready."""

import dataclasses
import logging
import os
import shutil
from pathlib import Path
from typing import Any

import tensorstore as ts

from k3jax.checkpoints.loading import load_config
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.data.batches import Windows
from k3jax.data.prepare import describe_source, make_tokenizer, prepare
from k3jax.data.sources import SAMPLE, find_files
from k3jax.data.store import TokenStore, open_store, read_manifest
from k3jax.errors import UserError, name_some, require
from k3jax.files import write_atomically
from k3jax.model.config import EXECUTION_KEYS, ModelConfig
from k3jax.settings import flatten, from_dict
from k3jax.text.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
from k3jax.training.config import TrainConfig

log = logging.getLogger(__name__)

MOST_HELD_OUT = 2**22
# What a resumed run may set differently: its length, and how it is executed and watched.
CHANGEABLE = (
    *("steps", "log_every", "accumulation_steps", "eval.", "checkpoint.", "profile.", "mesh."),
    *(f"model.{key}" for key in EXECUTION_KEYS),
)
PATH_KEYS = ("data.train", "data.eval", "data.tokenizer", "init_from")


@dataclasses.dataclass(frozen=True)
class Job:
    config: TrainConfig
    model: ModelConfig  # With what the tokenizer and `init_from` decide filled in.
    tokenizer: Tokenizer
    train: Windows
    eval: Windows | None
    start: int  # The steps already taken.


def initial_model_config(config: TrainConfig) -> ModelConfig:
    """The model that a new run would train, before the tokenizer is known."""
    return _executed_as(load_config(config.init_from), config) if config.init_from else config.model


def open_job(config: TrainConfig, run: RunFolder) -> Job:
    """Until its first checkpoint, a run folder takes any config; after that, only its own."""
    config = _with_absolute_paths(config)
    start = run.latest_step() or 0
    manifest = run.read()
    if start:
        _check_agreement(config, manifest, run, start)
        tokenizer = load_tokenizer(run.tokenizer)
        model = _executed_as(from_dict(ModelConfig, manifest["model"], "model."), config)
    else:
        tokenizer = _choose_tokenizer(config)
        model = _fit_to_tokenizer(initial_model_config(config), tokenizer, config.init_from)

    patterns = {"train": config.data.train, "eval": config.data.eval}
    stores = {
        split: _open_split(split, pattern, config, run, tokenizer, manifest if start else None)
        for split, pattern in patterns.items()
        if pattern
    }
    digests = {split: store.manifest["sha256"] for split, store in stores.items()}
    for split, digest in digests.items():
        require(
            not start or manifest["data"][split] == digest,
            f"{patterns[split]} does not hold the data that {run.path} was trained with; set "
            f"data.{split} to that data, or start a new run with init_from.",
        )
    train, held_out = _streams(stores, config.data.holdout)
    if not start:
        run.tokenizer.mkdir(exist_ok=True)
        for name, contents in tokenizer.to_files().items():
            write_atomically(run.tokenizer / name, contents)
    run.write(config=dataclasses.asdict(config), model=dataclasses.asdict(model), data=digests)

    def windows(stream: ts.TensorStore) -> Windows:
        return Windows(stream, config.data.sequence_length, tokenizer.eos_id)

    evaluation = None if held_out is None else windows(held_out)
    return Job(config, model, tokenizer, windows(train), evaluation, start)


def _executed_as(model: ModelConfig, config: TrainConfig) -> ModelConfig:
    return dataclasses.replace(model, **{key: getattr(config.model, key) for key in EXECUTION_KEYS})


def _with_absolute_paths(config: TrainConfig) -> TrainConfig:
    """So that a run resumes from another working directory."""

    def absolute(path: str | None) -> Any:
        if not path or "://" in path or path in (SAMPLE, "bytes", "bpe"):
            return path or None
        return os.path.abspath(os.path.expanduser(path))

    paths = {key: absolute(getattr(config.data, key)) for key in ("train", "eval", "tokenizer")}
    data = dataclasses.replace(config.data, **paths)
    return dataclasses.replace(config, data=data, init_from=absolute(config.init_from))


def _check_agreement(
    config: TrainConfig, manifest: dict[str, Any], run: RunFolder, start: int
) -> None:
    stored = from_dict(TrainConfig, manifest["config"])
    before, now = (flatten(dataclasses.asdict(each)) for each in (stored, config))

    def may_have_moved(key: str) -> bool:
        """Data is then known by its contents. The other two paths are no longer read."""
        if key not in PATH_KEYS or not (before[key] and now[key]):
            return False
        return key in PATH_KEYS[:2] or Path(before[key]).name == Path(now[key]).name

    differences = [
        f"{key}={before[key]} (not {now[key]})"
        for key in now
        if before[key] != now[key] and not key.startswith(CHANGEABLE) and not may_have_moved(key)
    ]
    require(
        not differences,
        f"{run.path} was trained with {name_some(differences, 6)}; resume it with its own "
        f"settings, by --config={run.path}, or use another workdir.",
    )
    require(
        config.steps >= start,
        f"{run.path} is already at step {start}, past steps={config.steps}; raise steps, or use "
        "another workdir.",
    )
    if config.steps != stored.steps:
        log.warning(
            "The learning rate now decays over %d steps, not %d.", config.steps, stored.steps
        )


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
    return dataclasses.replace(
        model,
        vocab_size=size,
        pad_id=tokenizer.pad_id if model.pad_id is None else model.pad_id,
        stop_ids=tuple(dict.fromkeys([*model.stop_ids, tokenizer.eos_id])),
    )


def _open_split(
    split: str,
    pattern: str,
    config: TrainConfig,
    run: RunFolder,
    tokenizer: Tokenizer,
    resumed: dict[str, Any] | None,
) -> TokenStore:
    """Opens a token store, or makes one in the run folder out of raw files.

    `resumed` is the run's manifest, if it has a checkpoint.
    """
    if read_manifest(pattern):
        store = open_store(pattern)
        require(
            store.tokenizer.fingerprint == tokenizer.fingerprint,
            f"The token store {pattern} has another tokenizer than this run; prepare it again "
            "with --tokenizer set to the run's, or to the training store's.",
        )
        return store
    location, text_field = str(run.tokens / split), config.data.text_field
    made = read_manifest(location) or {}
    if resumed and made.get("complete") and made["sha256"] == resumed["data"][split]:
        if not _looks_like(pattern, made["source"]):
            trained_on = resumed["config"]["data"][split]
            require(
                pattern == trained_on,
                f"{run.path} was trained with data.{split}={trained_on}, and {pattern} does not "
                "hold the same files; name those, or use another workdir.",
            )
            log.warning("%s has changed or gone; the run keeps the tokens it began with.", pattern)
    else:
        files = find_files(pattern)
        if made.get("source") != describe_source(files, text_field, tokenizer):
            shutil.rmtree(location, ignore_errors=True)
        prepare(files, location, tokenizer, text_field)
    return open_store(location)


def _looks_like(pattern: str, source: dict[str, Any]) -> bool:
    """Whether the files have the same names and sizes, as they do after a copy or a move."""
    try:
        found = [(path.name, path.stat().st_size) for path in find_files(pattern)]
    except UserError:
        return False
    return found == [(Path(path).name, size) for path, size, _ in source["files"]]


def _streams(
    stores: dict[str, TokenStore], holdout: float
) -> tuple[ts.TensorStore, ts.TensorStore | None]:
    train = stores["train"].tokens
    if "eval" in stores:
        return train, stores["eval"].tokens
    if not holdout:
        return train, None
    count = train.shape[0]
    border = count - min(max(round(count * holdout), 2), MOST_HELD_OUT)
    require(border >= 2, f"The data set has only {count} tokens, too few to hold some out.")
    return train[:border], train[border:]
