"""A run folder: everything needed to resume a run or to load its model. See docs/formats.md."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from k3jax.checkpoints import orbax_io
from k3jax.checkpoints.hf_origin import read_companions
from k3jax.errors import UserError, require
from k3jax.files import as_path, check_version, is_remote, json_bytes, read_json, write_atomically
from k3jax.model.config import ModelConfig
from k3jax.model.model import Model
from k3jax.model.origin import Origin
from k3jax.model.trees import named_leaves, with_leaves
from k3jax.model.weights import trained_leaves
from k3jax.settings import from_dict
from k3jax.text import tokenizer as tokenizers

FORMAT_VERSION = 1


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
        self.warm_up, self.typical = self.path / "warm_up", self.path / "typical.json"
        self._keep_logs_in(self.path)

    def _keep_logs_in(self, folder: Path) -> None:
        self._logs = folder
        self._published: dict[Path, int] = {}
        self.metrics, self.log = folder / "metrics.jsonl", folder / "train.log"
        self.groups, self.tensorboard = folder / "groups.jsonl", folder / "tensorboard"

    def exists(self) -> bool:
        try:
            return self.manifest.is_file()
        except Exception as error:  # A bucket's client has no common error type.
            raise UserError(
                f"{self.path} cannot be read ({error}); check its name and your permissions."
            ) from error

    def read(self) -> dict[str, Any]:
        manifest = read_json(self.manifest)
        check_version(manifest, FORMAT_VERSION, self.manifest)
        return manifest

    def write(self, **contents: Any) -> None:
        write_atomically(self.manifest, json_bytes({"format_version": FORMAT_VERSION, **contents}))

    def latest_step(self) -> int | None:
        return orbax_io.latest_step(self.checkpoints)

    def _trained_step(self) -> int:
        step = self.latest_step()
        if step is None:
            raise UserError(f"{self.path} has no checkpoint yet; let it train until it saves one.")
        return step

    def model_config(self) -> ModelConfig:
        manifest = self.read()
        self._trained_step()
        return from_dict(ModelConfig, manifest["model"], "model.")

    def read_model(self, target: Model) -> Model:
        return self.restore(self._trained_step(), target)["model"]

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
            with orbax_io.Saver(self.frozen, keep=1) as saver:
                saver.save(0, {"model": frozen}, overwrite=True)  # An earlier attempt may have.

    def read_origin(self) -> Origin:
        folders = (folder for folder in (self.origin, self.tokenizer) if folder.is_dir())
        return Origin({k: v for folder in folders for k, v in read_companions(folder).items()})

    def write_origin(self, origin: Origin, tokenizer: tokenizers.Tokenizer) -> None:
        """Replaces whatever an attempt that never reached a checkpoint has left."""
        others = {k: v for k, v in origin.files.items() if k not in tokenizers.FILES}
        for folder, files in {self.origin: others, self.tokenizer: tokenizer.to_files()}.items():
            for stale in read_companions(folder).keys() - files.keys() if folder.is_dir() else ():
                (folder / stale).unlink()
            for name, contents in files.items():
                folder.mkdir(exist_ok=True)
                write_atomically(folder / name, contents)

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Makes this process the folder's writer. On a disk, a second one is refused."""
        return self._in_bucket() if is_remote(self.path) else self._on_disk()

    def publish_logs(self) -> None:
        """Copies the logs that have grown to the bucket, if the run is in one."""
        for file in self._logs.rglob("*") if self._logs is not self.path else ():
            if file.is_file() and self._published.get(file) != file.stat().st_mtime_ns:
                changed = file.stat().st_mtime_ns
                write_atomically(self.path / file.relative_to(self._logs), file.read_bytes())
                self._published[file] = changed

    @contextlib.contextmanager
    def _in_bucket(self) -> Iterator[None]:
        """A bucket's files cannot be appended to, so the logs are written here and copied there."""
        if not self.exists():
            self._claim()
        with tempfile.TemporaryDirectory() as folder:
            for file in (self.metrics, self.log, self.groups):
                if file.exists():
                    Path(folder, file.name).write_bytes(file.read_bytes())
            self._keep_logs_in(Path(folder))
            try:
                yield
            finally:
                self.publish_logs()
                self._keep_logs_in(self.path)

    @contextlib.contextmanager
    def _on_disk(self) -> Iterator[None]:
        """The lock dies with the process."""
        require(not self.path.is_file(), f"{self.path} is a file; the workdir must be a folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"Another trainer is running in {self.path}; stop it, or use another workdir."
                ) from None
            if not self.exists():
                self._claim()
            yield

    def _claim(self) -> None:
        ours = (self.checkpoints, self.tokenizer, self.tokens, self.metrics, self.tensorboard)
        for path in (*ours, self.origin, self.frozen, self.groups, self.path / "config.json"):
            require(
                not path.exists(),
                f"{self.path} is not a run folder but holds {path.name}; use another workdir.",
            )
        self.write()
