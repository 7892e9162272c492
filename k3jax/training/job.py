"""Turns a config and a run folder into a job that every process agrees on.

new_run.py begins a run, and resuming.py takes up one that has a checkpoint.
"""

import dataclasses
import hashlib
import json
import math
import os
from typing import Any

import numpy as np

from k3jax import hub
from k3jax.checkpoints.manifest import Manifest, Stage
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.errors import require
from k3jax.files import is_remote
from k3jax.model.config import ModelConfig
from k3jax.parallel.hosts import failing_together, from_every_host, is_first_host
from k3jax.settings import flatten
from k3jax.text.tokenizer import Tokenizer, load_tokenizer
from k3jax.training.config import (
    TrainConfig,
    as_stored,
    listed,
    split_teacher,
    stored_config,
)
from k3jax.training.new_run import begin_run
from k3jax.training.resuming import resume_run
from k3jax.training.rows import RunRows, rows_of
from k3jax.training.splits import open_split, splits_of

# These may differ from host to host.
PATH_KEYS = (
    *("data.train", "data.eval", "data.tokenizer", "init_from"),
    *("rl.tasks", "rl.eval_tasks", "rl.teachers", "rl.mcp"),
    *("rl.prompts", "rl.eval_prompts", "rl.reward"),
)


@dataclasses.dataclass(frozen=True)
class Job:
    config: TrainConfig
    model: ModelConfig  # With what the tokenizer and `init_from` decide filled in.
    tokenizer: Tokenizer
    rows: RunRows | None  # None in reinforcement learning, which makes its own.
    start: int  # The steps already taken.
    stage: Stage


def open_job(config: TrainConfig, run: RunFolder, loss_name: str | None = None) -> Job:
    """Until its first checkpoint, a run folder takes any config; after that, only its own.

    The first process brings the folder up to date, and then every process reads it.
    `loss_name` names the user's loss, if there is one. A run resumes only under the same name.
    """
    config = with_absolute_paths(config)
    with failing_together():
        if is_first_host():
            if start := run.latest_step():
                run.write(resume_run(config, run, start, loss_name))
            else:
                run.write(begin_run(config, run, loss_name))
    with failing_together():
        require(
            run.exists(),
            f"{run.path} is not there; the workdir must be in gs://, or on a disk that all share.",
        )
        manifest = run.read()
        job = _read_job(config, run, manifest)
    settings = flatten(dataclasses.asdict(job.config))
    settings = {key: value for key, value in settings.items() if key not in PATH_KEYS}
    facts = [settings, loss_name, job.start, manifest.to_dict()]
    digest = hashlib.sha256(json.dumps(facts).encode()).digest()
    digests = from_every_host(np.frombuffer(digest, np.uint8))
    require(
        (digests == digests[0]).all(),
        f"The processes differ in their config, or in what they find in {run.path}; give all the "
        "same command, and a workdir in gs:// or on a disk that they share.",
    )
    return job


def with_absolute_paths(config: TrainConfig) -> TrainConfig:
    """So that a run resumes from another working directory."""

    def absolute(path: str | None) -> Any:
        if not path or is_remote(path) or path.startswith("sample:") or path in ("bytes", "bpe"):
            return path or None
        return os.path.abspath(os.path.expanduser(path))

    def model_source(source: str | None) -> Any:
        return source if hub.is_id(source) else absolute(source)

    train = tuple(map(absolute, listed(config.data.train)))
    paths = {"train": train if train[1:] else train[0], "eval": absolute(config.data.eval)}
    data = dataclasses.replace(config.data, tokenizer=model_source(config.data.tokenizer), **paths)
    teachers = map(split_teacher, config.rl.teachers)
    rl = dataclasses.replace(
        config.rl,
        tasks=tuple(map(absolute, config.rl.tasks)),
        eval_tasks=tuple(map(absolute, config.rl.eval_tasks)),
        teachers=tuple(f"{subject}={model_source(source)}" for subject, source in teachers),
        mcp=absolute(config.rl.mcp),
        prompts=absolute(config.rl.prompts),
        eval_prompts=absolute(config.rl.eval_prompts),
        reward=absolute(config.rl.reward),
    )
    return dataclasses.replace(config, data=data, rl=rl, init_from=model_source(config.init_from))


def _read_job(config: TrainConfig, run: RunFolder, manifest: Manifest) -> Job:
    config = as_stored(config, stored_config(manifest, run.manifest))
    stores = {}
    for split, pattern, _ in splits_of(config):
        stores[split] = open_split(pattern, run, manifest.stores.get(split, split))
        require(
            stores[split].manifest["sha256"] == manifest.data.get(split),
            f"{pattern} holds other tokens here than on the first process; give all the same data.",
        )
    rows = rows_of(stores, config.data, manifest.model) if stores else None
    start, stage = run.latest_step() or 0, manifest.present_stage
    if config.epochs and rows:
        steps = stage.step + math.ceil(config.epochs * len(rows.train) / config.data.batch_size)
        require(
            steps >= start,
            f"{run.path} is already at step {start}, and epochs={config.epochs:g} ends at step "
            f"{steps}; raise epochs, or use another workdir.",
        )
        config = dataclasses.replace(config, steps=steps)
    return Job(config, manifest.model, load_tokenizer(run.tokenizer), rows, start, stage)
