"""Finds the tasks that a name, a folder or a glob stands for."""

import collections
import dataclasses
import functools
import glob
import logging
import os
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from k3jax.agents.families import edit, repair, table
from k3jax.agents.tasks import MANIFEST, Task, read_task, unused_parts
from k3jax.errors import name_some, require
from k3jax.files import is_clutter

log = logging.getLogger(__name__)

FAMILIES = {"edit": edit.generate, "table": table.generate, "repair": repair.generate}
SAMPLES = tuple(f"sample:{name}{end}" for name in FAMILIES for end in ("", "_held_out"))


def generate_task(sample: str, seed: object) -> Task:
    """`sample` is one of `SAMPLES`. No held-out task is ever drawn from the plain family."""
    require(sample in SAMPLES, f"There is no {sample}, only {', '.join(SAMPLES)}.")
    name = sample.removeprefix("sample:")
    family, draws = name.removesuffix("_held_out"), random.Random(f"{name} {seed}")
    return dataclasses.replace(FAMILIES[family](draws, name != family), name=f"{name}-{seed}")


def find_tasks(pattern: str) -> list[Task]:
    """Takes a task's folder, a folder with tasks at any depth, or a glob of either."""
    path = Path(pattern).expanduser()
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))
    found = (x.parent if x.name == MANIFEST else x for x in matches)
    unused: list[str] = []
    folders = dict.fromkeys(folder for each in found for folder in _task_folders(each, unused))
    require(
        folders,
        f"There is no task in {pattern}; name a folder with a {MANIFEST}, a folder of such "
        f"folders, or one of {', '.join(SAMPLES)}.",
    )
    tasks = {folder: read_task(folder) for folder in folders}
    # A glob such as ** also matches all that lies inside the tasks.
    unused = [x for x in dict.fromkeys(unused) if not any(y in tasks for y in Path(x).parents)]
    unused += [part for folder, task in tasks.items() for part in unused_parts(folder, task)]
    if unused:
        log.warning("Not used in %s: %s.", pattern, name_some(unused, 5))
    return [dataclasses.replace(task, name=name) for name, task in _named_apart(tasks)]


def _task_folders(path: Path, unused: list[str]) -> list[Path]:
    """Adds to `unused` the folders and links in which it finds no task."""
    if (path / MANIFEST).is_file():
        return [path]
    children = sorted(path.iterdir()) if path.is_dir() else []
    visible = (x for x in children if not (x.name.startswith(".") or is_clutter(Path(x.name))))
    below: list[str] = []
    folders = [folder for child in visible for folder in _task_folders(child, below)]
    if folders:
        unused += below
    elif path.is_dir() or not path.exists():
        unused.append(f"{path} (it has no {MANIFEST})")
    return folders


def _named_apart(tasks: dict[Path, Task]) -> Iterator[tuple[str, Task]]:
    """Tasks that share a name go by their paths, from the folder that holds them all."""
    counts = collections.Counter(task.name for task in tasks.values())
    top = os.path.commonpath([os.path.abspath(folder) for folder in tasks])
    for folder, task in tasks.items():
        yield (os.path.relpath(folder, top) if counts[task.name] > 1 else task.name), task


class TaskSet:
    """Its sources take turns. A family is endless, and folders are shuffled anew on each pass."""

    def __init__(self, patterns: Sequence[str]):
        require(patterns, "No tasks are named.")
        self._sources = [x if x.startswith("sample:") else find_tasks(x) for x in patterns]

    @property
    def digests(self) -> dict[str, str]:
        """The names of the tasks that are in folders, by their contents."""
        return {x.digest: x.name for own in self._sources if not isinstance(own, str) for x in own}

    def draw(self, seed: int, number: int) -> Task:
        turn, place = divmod(number, len(self._sources))
        if isinstance(source := self._sources[place], str):
            return generate_task(source, f"{seed}-{number}")
        passes, index = divmod(turn, len(source))
        return source[shuffled_order(f"{seed} {place} {passes}", len(source))[index]]

    def first(self, count: int) -> list[Task]:
        """Every folder, and the same `count` tasks of each family on every call."""
        return [
            task
            for x in self._sources
            for task in ([generate_task(x, n) for n in range(count)] if isinstance(x, str) else x)
        ]


@functools.lru_cache(64)
def shuffled_order(seed: str, count: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)
