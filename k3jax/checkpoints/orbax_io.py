"""All use of Orbax. A checkpoint is a few named trees, each stored as a flat dict of arrays."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
from orbax.checkpoint import v1 as ocp

from k3jax.checkpoints.checksums import checksums, find_damage
from k3jax.checkpoints.retention import Marks, Retention, best_step
from k3jax.errors import UserError, name_some, require
from k3jax.files import is_remote, parse_json
from k3jax.model.trees import named_leaves, with_leaves
from k3jax.model.types import Arrays

METADATA = "_CHECKPOINT_METADATA"
# A save that is slower than either of these, after its first 20 minutes, has hung.
LEAST_BYTES_PER_S, LEAST_BYTES_PER_S_A_PROCESS = 1e9, 5e6


def whole_steps(directory: Path) -> list[int]:
    """Once a checkpoint is whole, Orbax gives it its number on a disk, or a marker in a bucket."""
    try:
        paths = [path for path in directory.iterdir() if path.name.isdecimal()]
    except FileNotFoundError:
        is_dangling = not is_remote(directory) and directory.is_symlink()
        require(not is_dangling, f"{directory} links to a folder that is not there; mount it.")
        return []
    if is_remote(directory):
        paths = [path for path in paths if (path / "commit_success.txt").exists()]
    return sorted(int(path.name) for path in paths)


def latest_step(directory: Path) -> int | None:
    return max(whole_steps(directory), default=None)


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).partition("\n")[0].partition(" [")[0][:300] or type(error).__name__


def _as_one(trees: dict[str, Arrays]) -> Arrays:
    return {f"{tree}/{name}": x for tree, arrays in trees.items() for name, x in arrays.items()}


def _metadata(path: Path) -> dict[str, Any]:
    return parse_json((path / METADATA).read_bytes(), path / METADATA)


def _stored_checksums(metadata: dict[str, Any]) -> dict[str, Any] | None:
    """A checkpoint from a run folder of version 1 has none."""
    return (metadata.get("custom_metadata") or {}).get("checksums")


def _way_back(directory: Path, step: int) -> str:
    earlier = [other for other in whole_steps(directory) if other < step]
    if not earlier:
        return "there is no earlier one, so copy it again from wherever it came"
    return f"move it away to fall back on the one before, {directory / str(earlier[-1])}"


@contextlib.contextmanager
def _reading(directory: Path, step: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore have no common error type.
        raise UserError(
            f"The checkpoint {directory / str(step)} cannot be read ({_cause(error)}). Try again; "
            f"if it is damaged, {_way_back(directory, step)}."
        ) from error


def read_marks(directory: Path) -> dict[int, Marks]:
    """By step. One whose marks cannot be read may be precious, and so counts as kept."""
    marks = {}
    for step in whole_steps(directory):
        try:
            marks[step] = Marks.read(_metadata(directory / str(step)).get("custom_metadata") or {})
        except (OSError, UserError):
            marks[step] = Marks(is_kept=True)
    return marks


def identity(directory: Path, step: int) -> str:
    """Stands for a checkpoint's model: its checksums, or with none, the nanosecond of its save."""
    with _reading(directory, step):
        metadata = _metadata(directory / str(step))
    sums = {k: v for k, v in (_stored_checksums(metadata) or {}).items() if k.startswith("model/")}
    facts = sums or metadata.get("init_timestamp_nsecs")
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def restore(directory: Path, step: int, targets: dict[str, Any]) -> dict[str, Any]:
    """Fills in trees of abstract arrays, with the dtypes and shardings that those ask for."""
    path = directory / str(step)
    flat = {name: named_leaves(tree) for name, tree in targets.items()}
    with _reading(directory, step):
        stored = _stored_checksums(_metadata(path))
        loaded = ocp.load_checkpointables(path, flat)
    if stored and (damaged := find_damage(_as_one(loaded), stored)):
        raise UserError(
            f"The checkpoint {path} is damaged: {name_some(damaged)} differs from what was saved; "
            f"{_way_back(directory, step)}."
        )
    return {name: with_leaves(tree, loaded[name]) for name, tree in targets.items()}


def deadline_seconds(size: int, processes: int) -> int:
    """For the save of `size` bytes."""
    return 1200 + int(size / min(LEAST_BYTES_PER_S, processes * LEAST_BYTES_PER_S_A_PROCESS))


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs a failed write in full, before it is raised."""
    return not record.exc_info


class Saver:
    """Saves in the background, and keeps the latest `keep` and any that their marks preserve.

    Leaving it waits for the last save. `like` has about the size of what will be saved.
    """

    def __init__(self, directory: Path, keep: int, like: Any):
        self._directory = directory
        context = ocp.Context()
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(like))
        context.asynchronous.timeout_secs = deadline_seconds(size, jax.process_count())
        # Replicas share the writing of an array by slicing it, and each slice is a program.
        context.array.saving.min_slice_bytes_for_replica_parallel = 2**20
        with self._explained():
            self._retention = Retention(keep, read_marks(directory))
            self._checkpointer = ocp.training.Checkpointer(
                directory,
                context=context,
                preservation_policy=self._retention,
                cleanup_tmp_directories=True,
            )

    def would_be_best(self, marks: Marks) -> bool:
        best = best_step(self._retention.marks)
        to_beat = None if best is None else self._retention.marks[best].rank
        return marks.rank is not None and (to_beat is None or marks.rank > to_beat)

    def save(
        self, step: int, trees: dict[str, Any], overwrite: bool = False, marks: Marks | None = None
    ) -> None:
        """Returns once the arrays are copied to the host, so they may then be donated."""
        flat = {name: named_leaves(tree) for name, tree in trees.items()}
        metadata: dict[str, Any] = {"checksums": checksums(_as_one(flat))}
        if marks and any(marks):
            self._retention.marks[step] = marks
            metadata |= {"is_kept": marks.is_kept, "rank": list(marks.rank or ())}
        with self._explained():
            self._checkpointer.wait()
            latest = latest_step(self._directory)
        # Orbax keeps the checkpoints that were saved last, so this one would push out later steps.
        require(
            latest is None or step > latest or overwrite,
            f"{self._directory} already has step {latest}, so step {step} was not saved there. Run "
            "the same command again, to resume from it.",
        )
        with self._explained():
            self._checkpointer.save_checkpointables_async(
                step, flat, force=True, overwrite=overwrite, custom_metadata=metadata
            )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """A write that fails in the background is raised by the next call."""
        try:
            yield
        except Exception as error:  # Orbax and TensorStore have no common error type.
            start = "the last whole one"
            with contextlib.suppress(OSError):
                start = f"step {latest_step(self._directory) or 0}"
            raise UserError(
                f"A checkpoint could not be written to {self._directory} ({_cause(error)}); check "
                f"its space and permissions. The same command resumes from {start}."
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
