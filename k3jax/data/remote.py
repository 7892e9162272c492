"""Raw files in gs:// or on the Hugging Face hub, which are copied here a few at a time to be read.

A file is known as in a store's `source`: by its URL, its size and its version.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from k3jax import hub
from k3jax.data.kinds import is_named_as_data
from k3jax.data.provenance import stats_of
from k3jax.data.tally import Tally
from k3jax.errors import UserError, require
from k3jax.files import is_clutter, is_remote

_HUB = re.compile(r"hf://((?:datasets/)?[\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")
_COPIES = "_k3jax_copies"
_NOT_DATA = (
    "Left out # remote file(s) that are hidden, or not named like .txt, .jsonl or .parquet (a glob "
    "such as *.json takes others)"
)


def find_remote(pattern: str, tally: Tally) -> list[list[Any]]:
    """Takes a file, a folder or a glob. Only names can say which of a folder's files are data."""
    from fsspec.utils import glob_translate  # Only now, since it is slow to import.

    wanted, found = _list(pattern.rstrip("/"))
    if wanted in found:
        return [_stats(wanted, *found[wanted])]
    is_glob, files = bool(re.search(r"[*?[]", wanted)), []
    matches = re.compile(glob_translate(wanted if is_glob else f"{wanted}/**"))
    root = re.split(r"[*?[]", wanted + "/")[0].rpartition("/")[0]
    for url in sorted(filter(matches.fullmatch, found), key=lambda x: x.split("/")):
        below = Path(url.removeprefix(root + "/"))
        is_hidden = is_clutter(below) or any(part.startswith(".") for part in below.parts)
        is_asked_for = is_glob and PurePosixPath(wanted).suffix
        if (is_asked_for or is_named_as_data(below)) and not is_hidden:
            files.append(_stats(url, *found[url]))
        else:
            tally.add(_NOT_DATA, url)
    reasons = "".join(f" {line}." for line in tally.lines())
    require(
        files, f"No data file matches {pattern}; check it, or name the files by a glob.{reasons}"
    )
    return files


def _stats(url: str, size: int | None, version: int) -> list[Any]:
    if size is None and (match := _HUB.fullmatch(url)):
        size = hub.file_size(*match.groups())
    return [url, size, version]


def _list(pattern: str) -> tuple[str, Mapping[str, tuple[int | None, int]]]:
    """The pattern, with a revision as its commit, and at least the files that it could match."""
    if match := _HUB.fullmatch(pattern):
        commit, sizes = hub.list_files(match[1], match[2] or "main")
        root = f"hf://{match[1]}@{commit}"
        found = {f"{root}/{name}": (size, 0) for name, size in sizes.items()}
        return f"{root}/{match[3] or ''}".rstrip("/"), found
    require(
        pattern.startswith("gs://"),
        f"{pattern} must be local, start with gs://, or be like hf://datasets/owner/name/folder.",
    )
    from k3jax import buckets  # Only now, since gcsfs is slow to import.

    return pattern, buckets.list_objects(re.sub(r"/[^/]*[*?[].*", "", pattern))


def _copy(stats: list[Any], folder: Path) -> Path:
    url, size, version = stats
    path = folder / url.replace("://", "/", 1)
    require(path.resolve().is_relative_to(folder), f"{url} has .. in its name; rename it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if match := _HUB.fullmatch(url):
        hub.fetch_file(match[1], match[2], match[3], folder / f"hf/{match[1]}@{match[2]}")
        is_same = True  # A commit never changes.
    else:
        from k3jax import buckets

        buckets.fetch_object(url, path)
        is_same = buckets.list_objects(url).get(url) == (size, version)
    require(
        is_same and path.stat().st_size == size,
        f"{url} changed while it was being read; try again once it is whole.",
    )
    return path


@contextlib.contextmanager
def local_copies(files: list[list[Any]]) -> Iterator[list[list[Any]]]:
    """The same files, but with the remote ones in a temporary folder. Errors name their URLs."""
    if not any(is_remote(name) for name, *_ in files):
        yield files
        return
    with tempfile.TemporaryDirectory(suffix=_COPIES) as name:
        folder = Path(name).resolve()
        try:
            yield [stats_of(_copy(x, folder)) if is_remote(x[0]) else x for x in files]
        except UserError as error:
            raise UserError(with_urls(str(error))) from None


def with_urls(text: str) -> str:
    """Puts each file's URL where `text` names a copy of it."""
    copies = re.escape(str(Path(tempfile.gettempdir()).resolve()))
    return re.sub(rf"{copies}/\w+{_COPIES}/(gs|hf)/", r"\1://", text)
