"""Resumes a run: which configs, sources and losses may do so, and when a new stage begins."""

import dataclasses
import glob
import logging
import operator
import os
from pathlib import Path
from typing import Any

from k3jax.checkpoints.loading import Checkpoint
from k3jax.checkpoints.manifest import Manifest, Sources, StoredConfig
from k3jax.checkpoints.run_folder import RunFolder, Step
from k3jax.data.provenance import has_contents
from k3jax.data.store import open_store, read_manifest
from k3jax.errors import UserError, name_some, require
from k3jax.model.config import EXECUTION_KEYS, TUNING_KEYS
from k3jax.settings import flatten
from k3jax.text.tokenizer import Tokenizer, load_tokenizer
from k3jax.training.config import (
    TrainConfig,
    as_stored,
    split_teacher,
    stored_config,
)
from k3jax.training.new_run import executed_as
from k3jax.training.splits import (
    learns_to_think,
    open_split,
    patterns_of,
    prepare_split,
)

log = logging.getLogger(__name__)


# What a resumed run may set differently: its length, and how it is executed and watched.
CHANGEABLE = (
    *("steps", "epochs", "stop_at", "log_every", "accumulation_steps", "optimizer.offload"),
    *("async_collectives", "eval.", "checkpoint.", "profile.", "mesh."),
    *("rl.eval_", "rl.judge_url", "rl.sandbox_url", "rl.mcp", "rl.cache_tokens", "rl.speculate"),
    *(f"model.{key}" for key in EXECUTION_KEYS),
)
# The settings that a new stage may change, besides those that any resumed run may.
STAGE_KEYS = tuple(
    f"data.{key}"
    for key in ("sequence_length", "batch_size", "train", "eval", "text_field", "encoding")
)


def resume_run(config: TrainConfig, run: RunFolder, start: int, loss_name: str | None) -> Manifest:
    """Checks that the run may go on from step `start` under `config`. Returns its new manifest."""
    written = run.read()
    manifest = written.as_of_step(start)  # A stage that never reached a checkpoint binds nobody.
    stored = stored_config(manifest, run.manifest)
    config = as_stored(config, stored)
    _check_loss(manifest.loss_fn, loss_name, run)
    check_agreement(config, stored, run, start, has_unsaved_stage=manifest is not written)
    tokenizer = load_tokenizer(run.tokenizer)
    config = _with_true_sources(config, stored, manifest.sources, run, tokenizer)

    patterns = patterns_of(config)
    folders = {split: split for split in patterns} | manifest.stores
    kept = set(patterns)  # The splits that must hold the tokens that they did.
    if _is_new_stage(config, stored):
        manifest = manifest.with_stage_ended(start)
        reading = operator.attrgetter("text_field", "encoding")
        is_read_alike = reading(config.data) == reading(stored.data)
        kept = {k for k in kept if is_read_alike and patterns[k] == getattr(stored.data, k)}
        folders |= {k: f"{k}-{len(manifest.stages)}" for k in patterns.keys() - kept}
    digests = {
        k: prepare_split(
            k, config.data, run, folders[k], tokenizer, manifest if k in kept else None
        )
        for k in patterns
    }

    thinking = config.data.thinking and manifest.thinking
    store = None if config.rl.tasks else open_split(config.data.train, run, folders["train"])
    if store and store.ends is not None:
        thinking = learns_to_think(store, config.data)
    if store and store.images and manifest.model.tower == "frozen" and not config.model.tower:
        log.warning("The vision tower stays frozen, as it was when the run began.")
    config = _without_unchecked_paths(config, stored, run, {k: folders[k] for k in kept})
    return Manifest(
        config=StoredConfig.model_validate(dataclasses.asdict(config)),
        model=executed_as(manifest.model, config),
        data=digests,
        stores=folders,
        stages=manifest.stages,
        sources=manifest.sources,
        defaults=manifest.defaults,
        thinking=thinking,
        loss_fn=loss_name,
    )


def _check_loss(began: str | None, asked: str | None, run: RunFolder) -> None:
    before, now = (f"loss_fn={name}" if name else "the default loss" for name in (began, asked))
    mend = f"by k3jax.train(..., loss_fn={began})" if began else "with no loss_fn"
    require(
        began == asked,
        f"{run.path} was trained with {before}, not {now}; resume it {mend}, or start a new run "
        "with init_from.",
    )


def _is_new_stage(config: TrainConfig, stored: TrainConfig) -> bool:
    return config.data.sequence_length > stored.data.sequence_length


def check_agreement(
    config: TrainConfig,
    stored: TrainConfig,
    run: RunFolder,
    start: int,
    has_unsaved_stage: bool = False,
) -> None:
    """Refuses a config that differs from the stored one in more than a resumed run may."""
    changeable = (*CHANGEABLE, *(STAGE_KEYS if _is_new_stage(config, stored) else ()))
    unread = () if stored.rl.tasks else [f"rl.{key}" for key in vars(stored.rl) if key != "tasks"]
    shape = vars(stored.model).keys() - set(TUNING_KEYS) if stored.init_from else ()
    changeable = (*changeable, *unread, *(f"model.{key}" for key in shape))
    before, now = (flatten(dataclasses.asdict(each)) for each in (stored, config))
    differences = [
        f"{key}={before[key]} (not {now[key]})"
        for key in now
        if before[key] != now[key]
        and not key.startswith(changeable)
        and not _may_have_moved(key, before[key], now[key])
    ]
    mend = f"resume it with its own settings, by --config={run.path}"
    if has_unsaved_stage:
        mend = "to take back the stage that it began, set each of those keys to its old value"
    require(
        not differences,
        f"{run.path} was trained with {name_some(differences, 6)}; {mend}, or use another workdir.",
    )
    if config.epochs:  # The steps that those make are checked once the data is open.
        return
    require(
        config.steps >= start,
        f"{run.path} is already at step {start}, past steps={config.steps}; raise steps, or use "
        "another workdir.",
    )
    require(
        config.last_step > start or not _is_new_stage(config, stored),
        f"{run.path} is at step {start} already; raise "
        f"{'stop_at' if config.steps > start else 'steps'} to go on with longer rows.",
    )
    if config.steps != stored.steps and not stored.epochs:
        log.warning(
            "The learning rate now decays over %d steps, not %d.", config.steps, stored.steps
        )


def _may_have_moved(key: str, before: Any, now: Any) -> bool:
    if not (before and now):
        return False
    if key in ("data.train", "data.eval", "data.tokenizer", "init_from"):
        return True  # These are then known by their contents.
    if key in ("rl.tasks", "rl.teachers"):
        return len(before) == len(now) and all(map(_is_same_or_moved, before, now))
    return False


def _is_same_or_moved(before: str, now: str) -> bool:
    """Tasks or a teacher have moved if they keep their name, and are gone from where they were."""
    (subject, old), (new_subject, new) = split_teacher(before), split_teacher(now)
    is_gone = os.path.isabs(old) and not (os.path.exists(old) or glob.glob(old, recursive=True))
    return before == now or (is_gone and (subject, _name(old)) == (new_subject, _name(new)))


def _name(path: str) -> tuple[str, ...]:
    """Its last part, or of a glob, all from the folder that it searches."""
    parts = Path(path).parts
    wild = next((i for i, part in enumerate(parts) if glob.escape(part) != part), len(parts))
    return parts[max(wild - 1, 0) :]


def _with_true_sources(
    config: TrainConfig, stored: TrainConfig, sources: Sources, run: RunFolder, own: Tokenizer
) -> TrainConfig:
    """Refuses another model or tokenizer than a stored run's own.

    A new path is kept only if it is known to hold the same, so that the manifest never names what
    the run did not see.
    """

    def settle(key: str, before: Any, now: Any, is_same: bool | None) -> Any:
        if before == now:
            if is_same is False:
                log.warning("%s has changed; the run keeps what it began with.", now)
            return now
        require(
            is_same or (is_same is None and Path(before).name == Path(now).name),
            f"{run.path} was trained with {key}={before}, and {now} does not hold the same; resume "
            f"it with its own settings, by --config={run.path}, or use another workdir.",
        )
        if not is_same:
            log.warning("%s is not read: the run goes on from what it took of %s.", now, before)
        return now if is_same else before

    source, tokenizer = config.init_from, config.data.tokenizer
    if source:
        began, found = sources.init_from, _identity_if_there(source, config.init_step)
        is_same = began == found if began and found else None
        source = settle("init_from", stored.init_from, source, is_same)
    if tokenizer != stored.data.tokenizer:
        is_same = _holds_tokenizer(tokenizer, own)
        tokenizer = settle("data.tokenizer", stored.data.tokenizer, tokenizer, is_same)
    for teacher, began in zip(config.rl.teachers, sources.teachers, strict=False):
        path = split_teacher(teacher)[1]
        require(
            Checkpoint(path).identity() == began,
            f"The teacher {path} is no longer the model that {run.path} learnt from; name that "
            "one, or start a new run with init_from.",
        )
    data = dataclasses.replace(config.data, tokenizer=tokenizer)
    return dataclasses.replace(config, init_from=source, data=data)


def _holds_tokenizer(source: str, own: Tokenizer) -> bool | None:
    """None if `source` cannot be read."""
    try:
        found = load_tokenizer(source)
    except (UserError, OSError):
        return None
    return found.fingerprint == own.fingerprint


def _identity_if_there(source: str, step: Step) -> str | None:
    try:
        return Checkpoint(source, step).identity()
    except (UserError, OSError):  # A resumed run does not need it.
        return None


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
