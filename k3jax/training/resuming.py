"""Which configs may resume a run."""

import dataclasses
import glob
import logging
import os
from pathlib import Path
from typing import Any

from k3jax import hub
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.errors import name_some, require
from k3jax.files import is_remote
from k3jax.model.config import EXECUTION_KEYS, TUNING_KEYS
from k3jax.settings import flatten
from k3jax.training.config import TrainConfig, split_teacher
from k3jax.training.stages import STAGE_KEYS, as_of_step

log = logging.getLogger(__name__)

# What a resumed run may set differently: its length, and how it is executed and watched.
CHANGEABLE = (
    *("steps", "stop_at", "log_every", "accumulation_steps", "optimizer.offload"),
    *("eval.", "checkpoint.", "profile.", "mesh."),
    *("rl.eval_", "rl.judge_url", "rl.sandbox_url", "rl.mcp", "rl.cache_tokens"),
    *(f"model.{key}" for key in EXECUTION_KEYS),
)


# These may differ from host to host.
PATH_KEYS = (
    *("data.train", "data.eval", "data.tokenizer", "init_from"),
    *("rl.tasks", "rl.eval_tasks", "rl.teachers", "rl.mcp"),
)


def is_new_stage(config: TrainConfig, stored: TrainConfig) -> bool:
    return config.data.sequence_length > stored.data.sequence_length


def with_absolute_paths(config: TrainConfig) -> TrainConfig:
    """So that a run resumes from another working directory."""

    def absolute(path: str | None) -> Any:
        if not path or is_remote(path) or path.startswith("sample:") or path in ("bytes", "bpe"):
            return path or None
        return os.path.abspath(os.path.expanduser(path))

    def model_source(source: str | None) -> Any:
        return source if hub.is_id(source) else absolute(source)

    paths = {key: absolute(getattr(config.data, key)) for key in ("train", "eval")}
    data = dataclasses.replace(config.data, tokenizer=model_source(config.data.tokenizer), **paths)
    teachers = map(split_teacher, config.rl.teachers)
    rl = dataclasses.replace(
        config.rl,
        tasks=tuple(map(absolute, config.rl.tasks)),
        eval_tasks=tuple(map(absolute, config.rl.eval_tasks)),
        teachers=tuple(f"{subject}={model_source(source)}" for subject, source in teachers),
        mcp=absolute(config.rl.mcp),
    )
    return dataclasses.replace(config, data=data, rl=rl, init_from=model_source(config.init_from))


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


def check_agreement(config: TrainConfig, stored: TrainConfig, run: RunFolder, start: int) -> None:
    changeable = (*CHANGEABLE, *(STAGE_KEYS if is_new_stage(config, stored) else ()))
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
    if len(run.read().get("stages", [])) > len(as_of_step(run.read(), start).get("stages", [])):
        mend = "to take back the stage that it began, set each of those keys to its old value"
    require(
        not differences,
        f"{run.path} was trained with {name_some(differences, 6)}; {mend}, or use another workdir.",
    )
    require(
        config.steps >= start,
        f"{run.path} is already at step {start}, past steps={config.steps}; raise steps, or use "
        "another workdir.",
    )
    require(
        config.last_step > start or not is_new_stage(config, stored),
        f"{run.path} is at step {start} already; raise "
        f"{'stop_at' if config.steps > start else 'steps'} to go on with longer rows.",
    )
    if config.steps != stored.steps:
        log.warning(
            "The learning rate now decays over %d steps, not %d.", config.steps, stored.steps
        )
