"""All use of Orbax. A checkpoint is a few named trees, each stored as a flat dict of arrays."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from orbax.checkpoint import v1 as ocp

from k3jax.errors import UserError
from k3jax.files import is_remote
from k3jax.model.trees import named_leaves, with_leaves


def latest_step(directory: Path) -> int | None:
    """Once a checkpoint is whole, Orbax gives it its number on a disk, or a marker in a bucket."""

    def is_whole(path: Path) -> bool:
        return (path / "commit_success.txt").exists() if is_remote(path) else path.is_dir()

    paths = directory.iterdir() if directory.is_dir() else ()
    return max((int(p.name) for p in paths if p.name.isdecimal() and is_whole(p)), default=None)


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).partition("\n")[0].partition(" [")[0][:300]


def restore(directory: Path, step: int, targets: dict[str, Any]) -> dict[str, Any]:
    """Fills in trees of abstract arrays, with the dtypes and shardings that those ask for."""
    path = directory / str(step)
    flat = {name: named_leaves(tree) for name, tree in targets.items()}
    try:
        loaded = ocp.load_checkpointables(path, flat)
    except Exception as error:  # Orbax and TensorStore have no common error type.
        raise UserError(
            f"The checkpoint {path} cannot be read ({_cause(error)}); if it is damaged, move it "
            "away to fall back on the one before."
        ) from error
    return {name: with_leaves(tree, loaded[name]) for name, tree in targets.items()}


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs a failed write in full, before it is raised."""
    return not record.exc_info


class Saver:
    """Saves in the background, and keeps the latest `keep`. Leaving it waits for the last save."""

    def __init__(self, directory: Path, keep: int):
        self._directory = directory
        self._checkpointer = ocp.training.Checkpointer(
            directory,
            preservation_policy=ocp.training.preservation_policies.LatestN(keep),
            cleanup_tmp_directories=True,
        )

    def save(self, step: int, trees: dict[str, Any], overwrite: bool = False) -> None:
        """Returns once the arrays are copied to the host, so they may then be donated."""
        flat = {name: named_leaves(tree) for name, tree in trees.items()}
        with self._explained():
            self._checkpointer.wait()
            self._checkpointer.save_checkpointables_async(
                step, flat, force=True, overwrite=overwrite
            )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """A write that fails in the background is raised by the next call."""
        try:
            yield
        except (OSError, ValueError) as error:
            step = latest_step(self._directory)
            raise UserError(
                f"A checkpoint could not be written to {self._directory} ({_cause(error)}); check "
                f"the disk's space and permissions. The same command resumes from step {step or 0}."
            ) from error

    def __enter__(self) -> Self:
        logging.getLogger("absl").addFilter(_has_no_traceback)
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        with self._explained():
            self._checkpointer.close()
        # After one thread's write has failed, the others fail in their own time: stay quiet.
        if error is None:
            logging.getLogger("absl").removeFilter(_has_no_traceback)
