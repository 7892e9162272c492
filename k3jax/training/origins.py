"""The models and the tokenizer that a run began from, which are known by content and not by name.

The manifest's `sources` hold the identity of `init_from`, and of each teacher.
"""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from k3jax.checkpoints.loading import Checkpoint
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.errors import UserError, require
from k3jax.text.tokenizer import load_tokenizer
from k3jax.training.config import TrainConfig, split_teacher

log = logging.getLogger(__name__)


def identify_sources(config: TrainConfig) -> dict[str, Any]:
    return {
        "init_from": config.init_from and Checkpoint(config.init_from).identity(),
        "teachers": [Checkpoint(split_teacher(x)[1]).identity() for x in config.rl.teachers],
    }


def _identity_if_there(source: str) -> str | None:
    try:
        return Checkpoint(source).identity()
    except (UserError, OSError):  # A resumed run does not need it.
        return None


def with_true_sources(
    config: TrainConfig, stored: TrainConfig, sources: dict[str, Any], run: RunFolder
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
        began, found = sources.get("init_from"), _identity_if_there(source)
        is_same = began == found if began and found else None
        source = settle("init_from", stored.init_from, source, is_same)
    if tokenizer != stored.data.tokenizer:
        is_same = _is_runs_tokenizer(tokenizer, run)
        tokenizer = settle("data.tokenizer", stored.data.tokenizer, tokenizer, is_same)
    for teacher, began in zip(config.rl.teachers, sources.get("teachers", ()), strict=False):
        path = split_teacher(teacher)[1]
        require(
            Checkpoint(path).identity() == began,
            f"The teacher {path} is no longer the model that {run.path} learnt from; name that "
            "one, or start a new run with init_from.",
        )
    data = dataclasses.replace(config.data, tokenizer=tokenizer)
    return dataclasses.replace(config, init_from=source, data=data)


def _is_runs_tokenizer(source: str, run: RunFolder) -> bool | None:
    try:
        found = load_tokenizer(source)
    except (UserError, OSError):
        return None
    return found.fingerprint == load_tokenizer(run.tokenizer).fingerprint
