"""Resumes a run: which configs, sources and losses may do so, and when a new stage begins."""

import dataclasses
import glob
import logging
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
    listed,
    split_teacher,
    stored_config,
)
from k3jax.training.new_run import executed_as, stopping_at
from k3jax.training.splits import (
    Split,
    learns_to_think,
    open_split,
    prepare_split,
    splits_of,
    training_stores,
)
from k3jax.training.stages import STAGE_KEYS, changed_by_stage, is_new_stage

log = logging.getLogger(__name__)


# What a resumed run may set differently: its length, and how it is executed and watched.
CHANGEABLE = (
    *("steps", "epochs", "stop_at", "log_every", "accumulation_steps", "optimizer.offload"),
    *("async_collectives", "eval.", "checkpoint.", "profile.", "mesh."),
    *("rl.eval_", "rl.judge_url", "rl.sandbox_url", "rl.mcp", "rl.cache_tokens", "rl.speculate"),
    *(f"model.{key}" for key in EXECUTION_KEYS),
)


def resume_run(config: TrainConfig, run: RunFolder, start: int, loss_name: str | None) -> Manifest:
    """Checks that the run may go on from step `start` under `config`. Returns its new manifest."""
    written = run.read()
    manifest = written.as_of_step(start)  # A stage that never reached a checkpoint binds nobody.
    stored = stored_config(manifest, run.manifest)
    latest = stored_config(written, run.manifest)
    is_latest = not (is_new_stage(config, latest) or is_new_stage(latest, config))
    config = as_stored(config, latest if is_latest else stored)  # Even an unsaved stage's rate.
    _check_loss(manifest.loss_fn, loss_name, run)
    check_agreement(config, stored, run, start, has_unsaved_stage=manifest is not written)
    tokenizer = load_tokenizer(run.tokenizer)
    config = _with_true_sources(config, stored, manifest.sources, run, tokenizer)

    splits, before = splits_of(config), splits_of(stored)
    # The splits that must hold the tokens that they did, each with what it was.
    kept = {new.name: old for new in splits for old in before if new.name == old.name}
    old_folders, old_digests = manifest.stores, manifest.data
    if is_new_stage(config, stored):
        manifest = manifest.with_stage_ended(start)
        is_read_alike = config.data.encoding == stored.data.encoding
        kept = {x.name: y for x in splits for y in before if is_read_alike and _is_same(x, y)}
    folders, digests, stores = {}, {}, {}
    for split in splits:
        name, old = split.name, kept.get(split.name)
        new_folder = f"{name}-{len(manifest.stages)}"
        folders[name] = old_folders.get(old.name, old.name) if old else new_folder
        trained_on = (old, old_digests.get(old.name)) if old else None
        digests[name] = prepare_split(split, config.data, run, folders[name], tokenizer, trained_on)
        stores[name] = open_split(split.pattern, run, folders[name])

    thinking, model = (
        config.data.thinking and manifest.thinking,
        executed_as(manifest.model, config),
    )
    if chats := [store for store in training_stores(stores) if store.ends is not None]:
        thinking = any(learns_to_think(store, config.data) for store in chats)
        model = stopping_at(model, tokenizer.stop_ids)  # The run may have begun on plain text.
    has_images = any(store.images for store in training_stores(stores))
    if has_images and model.tower == "frozen" and not config.model.tower:
        log.warning("The vision tower stays frozen, as it was when the run began.")
    config = _without_unchecked_paths(config, kept, run, folders)
    return Manifest(
        config=StoredConfig.model_validate(dataclasses.asdict(config)),
        model=model,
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


def _is_same(one: Split, other: Split) -> bool:
    """Wherever each stands in its mixture."""
    return (one.key, one.pattern, one.text_field) == (other.key, other.pattern, other.text_field)


def check_agreement(
    config: TrainConfig,
    stored: TrainConfig,
    run: RunFolder,
    start: int,
    has_unsaved_stage: bool = False,
) -> None:
    """Refuses a config that differs from the stored one in more than a resumed run may."""
    changeable = (*CHANGEABLE, *changed_by_stage(config, stored))
    settings = () if stored.is_rl else vars(stored.rl).keys() - {"tasks", "prompts"}
    unread = [f"rl.{key}" for key in settings]
    shape = vars(stored.model).keys() - set(TUNING_KEYS) if stored.init_from else ()
    changeable = (*changeable, *unread, *(f"model.{key}" for key in shape))
    if stored.rl.prompts and not (stored.rl.eval_prompts and config.rl.eval_prompts):
        # These decide which of the prompts are trained on.
        changeable = tuple(key for key in changeable if key != "rl.eval_")
    before, now = (flatten(dataclasses.asdict(each)) for each in (stored, config))
    differences = [
        f"{key}={before[key]} (not {now[key]})"
        for key in now
        if before[key] != now[key]
        and not key.startswith(changeable)
        and not _may_have_moved(key, before[key], now[key])
    ]
    mend = f"resume it with its own settings, by --config={run.path}"
    if differences and all(x.startswith(STAGE_KEYS) for x in differences):
        mend += f", or begin a new stage by --config.stage={stored.stage + 1}"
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
        config.last_step > start or not is_new_stage(config, stored),
        f"{run.path} is at step {start} already; raise "
        f"{'stop_at' if config.steps > start else 'steps'} to go on with a new stage.",
    )
    if config.steps != stored.steps and not stored.epochs:
        log.warning(
            "The learning rate now decays over %d steps, not %d.", config.steps, stored.steps
        )


def _may_have_moved(key: str, before: Any, now: Any) -> bool:
    if not (before and now):
        return False
    if key == "data.train":
        return len(listed(before)) == len(listed(now))  # They are then known by their contents.
    if key in ("data.eval", "data.tokenizer", "init_from"):
        return True  # As are these.
    if key in ("rl.tasks", "rl.teachers"):
        return len(before) == len(now) and all(map(_is_same_or_moved, before, now))
    if key == "rl.reward":
        (old, name), (new, new_name) = before.rsplit(":", 1), now.rsplit(":", 1)
        return name == new_name and _is_same_or_moved(old, new)
    return key == "rl.prompts" and _is_same_or_moved(before, now)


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
    config: TrainConfig, kept: dict[str, Split], run: RunFolder, folders: dict[str, str]
) -> TrainConfig:
    """A store with no checksums of its files cannot vouch for new ones, so the old path stays."""

    def path(split: Split) -> str:
        if split.name not in kept or read_manifest(split.pattern):
            return split.pattern
        source = open_store(str(run.tokens / folders[split.name])).manifest["source"]
        return split.pattern if has_contents(source) else kept[split.name].pattern

    if not (paths := {split.name: path(split) for split in splits_of(config)}):
        return config
    held_out, train = paths.pop("eval", None), tuple(paths.values())
    data = dataclasses.replace(config.data, train=train if train[1:] else train[0], eval=held_out)
    return dataclasses.replace(config, data=data)
