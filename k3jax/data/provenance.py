"""What a token store was made from. Files are known by their contents, wherever they lie."""

import concurrent.futures
import hashlib
from pathlib import Path
from typing import Any

from k3jax.data.kinds import holds_conversations, kind_of
from k3jax.errors import require
from k3jax.files import is_remote
from k3jax.text.tokenizer import Tokenizer

Source = dict[str, Any]  # The `source` of a store's manifest.


def stats_of(path: Path) -> list[Any]:
    stats = path.stat()
    return [str(path), stats.st_size, stats.st_mtime_ns]


def files_of(source: Source) -> list[Path]:
    return [Path(name) for name, *_ in source["files"]]


def file_contents(source: Source) -> list[list[str]]:
    """Each file's kind and checksum."""

    def contents(path: Path) -> list[str]:
        kind = kind_of(path, source["text_field"], source["encoding"])
        with path.open("rb") as file:
            return [kind, hashlib.file_digest(file, "sha256").hexdigest()]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        return list(pool.map(contents, files_of(source)))


def with_contents(outline: Source) -> Source:
    """All of it but `files` changes only when the tokens might."""
    return outline | {"contents": file_contents(outline)}


def outline_source(
    files: list[Path],
    text_field: str,
    tokenizer: Tokenizer,
    thinking: bool = True,
    encoding: str | None = None,
    preferences: bool = False,
) -> Source:
    """All but its `contents`, so it reads little."""
    source: Source = {"files": list(map(stats_of, files))}
    source |= {"text_field": text_field, "encoding": encoding, "tokenizer": tokenizer.fingerprint}
    if preferences:
        source["preferences"] = True
    if preferences or holds_conversations(files, text_field, encoding):
        template = hashlib.sha256((tokenizer.chat_template or "").encode()).hexdigest()
        return source | {"thinking": thinking, "template": template}
    return source


def is_same_source(one: Source | None, other: Source) -> bool:
    return one is not None and one | {"files": None} == other | {"files": None}


def has_contents(source: Source) -> bool:
    """The first stores recorded only their files' names, sizes and times."""
    return "contents" in source


def has_names_and_sizes(source: Source, files: list[Path]) -> bool:
    """Whether `files` have, among them, the name and the size of each file of `source`."""
    found = {(path.name, path.stat().st_size) for path in files}
    return all((Path(name).name, size) in found for name, size, _ in source["files"])


def check_unchanged(source: Source) -> None:
    """A file that is still being downloaded would give tokens that its checksum does not name."""
    for stats in (x for x in source["files"] if not is_remote(x[0])):
        require(
            stats_of(Path(stats[0])) == stats,
            f"{stats[0]} changed while it was being read; try again once it is whole.",
        )
