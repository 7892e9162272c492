"""Finds the files that a path or a glob names, and counts those that are not data."""

import atexit
import functools
import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from k3jax.data import synthetic, synthetic_pictures
from k3jax.data.kinds import has_usable_record, holds_conversations, is_named_as_data, kind_of
from k3jax.data.tally import Tally
from k3jax.errors import require
from k3jax.files import is_clutter, is_remote
from k3jax.text_files import NotTextError

SAMPLE = "sample:shakespeare"
_SYNTHETIC: dict[str, Callable[[], str]] = {
    "sample:chat": synthetic.json_lines,
    "sample:chat_held_out": functools.partial(synthetic.json_lines, held_out=True),
    "sample:pictures": synthetic_pictures.json_lines,
    "sample:parity": synthetic.parity_lines,
}
SAMPLES = (SAMPLE, *_SYNTHETIC)
_CORPUS = Path(__file__).parent / "corpus"
_IN_RUNS = (
    *("run.json", "metrics.jsonl", "train.log", "groups.jsonl", "scripted.jsonl", "typical.json"),
    *("checkpoints", "tensorboard", "tokenizer", "tokens", "frozen", "origin"),
    *("compiled", "warm_up", "reference"),
)
_OURS = "Left out # file(s) or folder(s) of k3jax's own runs and token stores"
REPEATED = "Left out # repeat(s) of a file or folder that is read already"


def find_files(
    pattern: str, text_field: str = "text", encoding: str | None = None, tally: Tally | None = None
) -> list[Path]:
    """Takes a file, a folder, a glob or a sample. The order is always the same.

    What a folder or a glob has besides data goes into `tally`. A file that is named is never left
    out, and so is refused when it is read.
    """
    require(
        not is_remote(pattern),
        f"{pattern} is not a token store, and raw files must be local; copy them here, or run "
        "`k3jax prepare` first.",
    )
    if pattern in SAMPLES:
        return list(_sample(pattern))
    path, tally = Path(pattern).expanduser(), tally or Tally()
    if path.is_file():  # Before globbing, since a real name may hold brackets.
        return [path.absolute()]
    if path.is_dir():
        found = _walk(path.absolute(), tally, set())
    else:
        require(not path.exists(), f"{pattern} is a pipe or a device; save its data to a file.")
        found = _glob(path, tally)
    files = without_repeats(sorted(x for x in found if _is_regular_file(x, tally)), tally)
    files = [x for x in files if is_named_as_data(x) or _is_data(x, text_field, encoding, tally)]
    if holds_conversations(files, text_field, encoding):
        files = [x for x in files if not _is_stray_text(x, text_field, encoding, tally)]
    reasons = "".join(f" {line}." for line in tally.lines())
    require(files or not (reasons or path.is_dir()), f"There is no data in {pattern}.{reasons}")
    require(files, f"No file matches {pattern}; check the path, from {Path.cwd()}.")
    return files


def without_repeats(files: Iterable[Path], tally: Tally) -> list[Path]:
    """Links, and patterns that overlap, lead to one file by several names."""
    first: dict[Path, Path] = {}
    for path in files:
        if (real := path.resolve()) in first:
            tally.add(REPEATED, path)
        else:
            first[real] = path
    return list(first.values())


@functools.cache
def _sample(name: str) -> list[Path]:
    if name == SAMPLE:
        return sorted(_CORPUS.glob("*.txt"))
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (folder / "synthetic.jsonl").write_text(_SYNTHETIC[name]())
    return [folder / "synthetic.jsonl"]


def _is_manifest(path: Path) -> bool:
    return path.is_file() and b'"format_version"' in path.read_bytes()


def _is_ours(path: Path) -> bool:
    """Whether k3jax wrote this. A run folder or a token store may lie among the data."""
    in_run = path.name in _IN_RUNS and _is_manifest(path.parent / "run.json")
    return in_run or _is_manifest(path / "store.json")


def _walk(folder: Path, tally: Tally, seen: set[Path]) -> Iterator[Path]:
    """Follows links. Unlike `rglob`, it raises an error for a folder that cannot be listed."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or is_clutter(Path(path.name)):
            tally.add("Left out # hidden or system file(s) or folder(s)", path)
        elif _is_ours(path):
            tally.add(_OURS, path)
        elif not path.is_dir():
            yield path
        elif path.resolve() in seen or folder.resolve().is_relative_to(path.resolve()):
            tally.add(REPEATED, path)  # A link to a folder above would lead round in a circle.
        else:
            yield from _walk(path, tally, seen)


def _glob(pattern: Path, tally: Tally) -> Iterator[Path]:
    for above in pattern.parents:  # `glob` takes a folder that it cannot list for an empty one.
        for folder in glob.glob(f"{above}/", recursive=True) if glob.has_magic(str(above)) else ():
            os.scandir(folder).close()
    matches = sorted({Path(x).absolute() for x in glob.glob(str(pattern), recursive=True)})
    entered = {parent for path in matches for parent in path.parents}
    is_ours = functools.cache(_is_ours)
    for path in matches:
        if any(map(is_ours, (path, *path.parents))):
            tally.add(_OURS, path)
        elif not path.is_dir():
            yield path
        elif path not in entered:
            tally.add("Left out # folder(s) that the glob does not go into, as ** would", path)


def _is_regular_file(path: Path, tally: Tally) -> bool:
    if not path.exists():
        tally.add("Left out # link(s) that lead nowhere", path)
    elif not path.is_file():
        tally.add("Left out # pipe(s) or device(s)", path)
    return path.is_file()


def _is_data(path: Path, text_field: str, encoding: str | None, tally: Tally) -> bool:
    try:
        kind = kind_of(path, text_field, encoding)
    except NotTextError:
        tally.add("Left out # file(s) that are not text, such as images or archives", path)
        return False
    if kind == "json" and not has_usable_record(path, text_field, encoding):
        fields = f"{text_field!r} or a conversation"
        tally.add(f"Left out # JSON file(s) that do not begin with a record with {fields}", path)
        return False
    return True


def _is_stray_text(path: Path, text_field: str, encoding: str | None, tally: Tally) -> bool:
    """Such as the README of a set of conversations."""
    is_stray = not is_named_as_data(path) and kind_of(path, text_field, encoding) == "text"
    if is_stray:
        tally.add("Left out # text file(s) among conversations", path)
    return is_stray
