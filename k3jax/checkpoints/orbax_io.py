"""All use of Orbax. A checkpoint is a few named trees, each stored as a flat dict of arrays."""

from pathlib import Path
from typing import Any, Self

from orbax.checkpoint import v1 as ocp

from k3jax.checkpoints.trees import named_leaves, with_leaves
from k3jax.errors import UserError


def latest_step(directory: Path) -> int | None:
    """Orbax writes under a temporary name and then renames, so a numbered folder is complete."""
    names = (path.name for path in directory.glob("*") if path.is_dir())
    return max((int(name) for name in names if name.isdecimal()), default=None)


def restore(directory: Path, step: int, targets: dict[str, Any]) -> dict[str, Any]:
    """Fills in trees of abstract arrays, with the dtypes and shardings that those ask for."""
    path = directory / str(step)
    flat = {name: named_leaves(tree) for name, tree in targets.items()}
    try:
        loaded = ocp.load_checkpointables(path, flat)
    except Exception as error:  # Orbax and TensorStore have no common error type.
        cause = str(error.__cause__ or error).partition("\n")[0][:200]
        raise UserError(
            f"The checkpoint {path} cannot be read ({cause}); if it is damaged, move it away to "
            "fall back on the one before."
        ) from error
    return {name: with_leaves(tree, loaded[name]) for name, tree in targets.items()}


class Saver:
    """Saves in the background, and keeps the latest `keep`. Leaving it waits for the last save."""

    def __init__(self, directory: Path, keep: int):
        self._checkpointer = ocp.training.Checkpointer(
            directory,
            preservation_policy=ocp.training.preservation_policies.LatestN(keep),
            cleanup_tmp_directories=True,
        )

    def save(self, step: int, trees: dict[str, Any]) -> None:
        """Returns once the arrays are copied to the host, so they may then be donated."""
        flat = {name: named_leaves(tree) for name, tree in trees.items()}
        self._checkpointer.save_checkpointables_async(step, flat, force=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._checkpointer.close()
