"""A run folder: everything needed to resume a run or to load its model. See docs/formats.md."""

import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from k3jax.checkpoints import orbax_io
from k3jax.checkpoints.hf_origin import after_run, read_companions
from k3jax.checkpoints.manifest import Manifest, read_manifest, write_manifest
from k3jax.checkpoints.retention import best_step
from k3jax.errors import UserError, require
from k3jax.files import (
    LOCK,
    as_path,
    is_remote,
    is_there,
    readable,
    write_atomically,
)
from k3jax.locks import locked
from k3jax.model.model import Model
from k3jax.model.origin import Origin
from k3jax.model.trees import named_leaves, with_leaves
from k3jax.model.weights import trained_leaves
from k3jax.text import tokenizer as tokenizers

log = logging.getLogger(__name__)

type Step = int | Literal["best"] | None  # None is the latest.


def split_frozen(model: Model) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights that a checkpoint holds, and the others."""
    trained = trained_leaves(model, model.config)
    return trained, {name: x for name, x in named_leaves(model).items() if name not in trained}


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]):
        self.path = as_path(path)
        if not is_remote(self.path):
            self.path = self.path.resolve()  # Orbax takes only absolute paths.
        self.manifest = self.path / "run.json"
        self.checkpoints = self.path / "checkpoints"
        self.tokenizer = self.path / "tokenizer"
        self.tokens = self.path / "tokens"
        self.origin = self.path / "origin"
        self.frozen = self.path / "frozen"
        self.reference = self.path / "reference"
        self.tasks = self.path / "tasks.json"
        self.compiled = self.path / "compiled"
        self.warm_up, self.typical = self.path / "warm_up", self.path / "typical.json"
        self._keep_logs_in(self.path)
        self._check_lock: Callable[[], None] = lambda: None

    def _keep_logs_in(self, folder: Path) -> None:
        self._logs = folder
        self._published: dict[Path, int] = {}
        self.metrics, self.log = folder / "metrics.jsonl", folder / "train.log"
        self.groups, self.tensorboard = folder / "groups.jsonl", folder / "tensorboard"

    def exists(self) -> bool:
        with readable(self.path):
            return is_there(self.manifest)

    def read_if_begun(self) -> Manifest | None:
        """None if a trainer has claimed the folder, but has not got as far as describing a run."""
        return read_manifest(self.manifest)

    def read(self) -> Manifest:
        if manifest := self.read_if_begun():
            return manifest
        self.saved_step()  # A run that has not begun has no checkpoint, which says more.
        raise UserError(f"{self.manifest} is damaged: it is empty; restore it from a copy.")

    def write(self, manifest: Manifest) -> None:
        write_manifest(self.manifest, manifest)

    def latest_step(self) -> int | None:
        return orbax_io.latest_step(self.checkpoints)

    def saved_step(self, step: Step = None) -> int:
        """Returns `step` if it has a checkpoint, or by default the latest that has."""
        steps = orbax_io.whole_steps(self.checkpoints)
        require(steps, f"{self.path} has no checkpoint yet; let it train until it saves one.")
        if step == "best":
            if best := best_step(orbax_io.read_marks(self.checkpoints)):
                return best
            raise UserError(
                f"{self.path} has kept no best checkpoint, as checkpoint.keep_best=true would "
                f"have; choose a step from {', '.join(map(str, steps))}."
            )
        require(
            step is None or step in steps,
            f"{self.path} has no checkpoint of step {step!r}; choose from "
            f"{', '.join(map(str, steps))}. "
            "checkpoint.keep and checkpoint.keep_every say which a run keeps.",
        )
        return steps[-1] if step is None else int(step)

    def identity(self, step: int | None = None) -> str:
        """Stands for the model in a checkpoint, by default the latest, wherever the folder lies."""
        parts = [orbax_io.identity(self.checkpoints, self.saved_step(step))]
        parts += [orbax_io.identity(self.frozen, x) for x in orbax_io.whole_steps(self.frozen)]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def read_model(self, target: Model, step: int | None = None) -> Model:
        return self.restore(self.saved_step(step), target)["model"]

    def restore(self, step: int, model: Model, **others: Any) -> dict[str, Any]:
        """Fills in these trees of abstract arrays, from a checkpoint and the frozen weights."""
        trained, frozen = split_frozen(model)
        trees = orbax_io.restore(self.checkpoints, step, {"model": trained, **others})
        if frozen:
            trees["model"] |= orbax_io.restore(self.frozen, 0, {"model": frozen})["model"]
        return trees | {"model": with_leaves(model, trees["model"])}

    def write_frozen(self, model: Model) -> None:
        """Weights that never change are stored once, not in every checkpoint."""
        if frozen := split_frozen(model)[1]:
            with orbax_io.Saver(self.frozen, 1, frozen) as saver:
                saver.save(0, {"model": frozen}, overwrite=True)  # An earlier attempt may have.

    def read_origin(self, manifest: Manifest | None = None) -> Origin:
        folders = (folder for folder in (self.origin, self.tokenizer) if is_there(folder))
        files = {k: v for folder in folders for k, v in read_companions(folder).items()}
        return after_run(Origin(files), manifest or self.read())

    def write_origin(self, origin: Origin, tokenizer: tokenizers.Tokenizer) -> None:
        """Replaces whatever an attempt that never reached a checkpoint has left."""
        others = {k: v for k, v in origin.files.items() if k not in tokenizers.FILES}
        for folder, files in {self.origin: others, self.tokenizer: tokenizer.to_files()}.items():
            for stale in read_companions(folder).keys() - files.keys() if folder.is_dir() else ():
                (folder / stale).unlink()
            for name, contents in files.items():
                folder.mkdir(exist_ok=True)
                write_atomically(folder / name, contents)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes this process the folder's one writer. A second is refused."""
        require(not self.path.is_file(), f"{self.path} is a file; the workdir must be a folder.")
        if not is_remote(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        busy = f"Another trainer is running in {self.path}; stop it, or use another workdir."
        with locked(self.path / LOCK, busy) as self._check_lock:
            if not self.exists():
                self._claim()
            with self._local_logs() if is_remote(self.path) else contextlib.nullcontext():
                yield

    def publish_logs(self) -> bool:
        """Copies the logs that have grown to the bucket, if the run is in one.

        No log is worth ending a run for, so a failure only warns, and returns False. It does raise
        if another trainer has taken the folder over.
        """
        try:
            self._check_lock()
            for file in self._logs.rglob("*") if self._logs is not self.path else ():
                if file.is_file() and self._published.get(file) != file.stat().st_mtime_ns:
                    changed = file.stat().st_mtime_ns
                    write_atomically(self.path / file.relative_to(self._logs), file.read_bytes())
                    self._published[file] = changed
        except OSError as error:
            log.warning("The logs could not be copied to %s for now: %s", self.path, error)
            return False
        return True

    @contextlib.contextmanager
    def _local_logs(self) -> Iterator[None]:
        """A bucket's files cannot be appended to, so the logs are written here and copied there."""
        stored = (file for file in (self.metrics, self.log, self.groups) if is_there(file))
        so_far = {file.name: file.read_bytes() for file in stored}
        folder = Path(tempfile.mkdtemp(prefix="k3jax-logs-"))
        for name, contents in so_far.items():
            (folder / name).write_bytes(contents)
        self._keep_logs_in(folder)
        try:
            yield
        finally:
            try:
                if self.publish_logs() or self.publish_logs():
                    shutil.rmtree(folder)
                else:
                    log.warning("The latest logs are kept in %s.", folder)
            finally:
                self._keep_logs_in(self.path)

    def _claim(self) -> None:
        ours = (self.checkpoints, self.tokenizer, self.tokens, self.metrics, self.tensorboard)
        others = (self.origin, self.frozen, self.reference, self.groups, self.path / "config.json")
        for path in (*ours, *others):
            require(
                not path.exists(),
                f"{self.path} is not a run folder but holds {path.name}; use another workdir.",
            )
        write_manifest(self.manifest, None)
