"""Files and folders, read forgivingly and written atomically."""

import contextlib
import json
import os
import shutil
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from k3jax.errors import UserError, require
from k3jax.locks import locked

LOCK = ".lock"


def is_remote(path: object) -> bool:
    return "://" in str(path)


def check_bucket(url: object) -> None:
    require(str(url).startswith("gs://"), f"{url} must be a local path or start with gs://.")


def as_path(source: str | os.PathLike[str]) -> Path:
    """A local path, or one in gs:// that has the same methods."""
    if not is_remote(source):
        return Path(source).expanduser()
    check_bucket(source)
    from k3jax.buckets import BucketPath  # Only now, since gcsfs is slow to import.

    return typing.cast(Path, BucketPath(source))


def is_there(path: Path) -> bool:
    """Unlike `Path.exists`, it never takes a failing disk or a refusal for absence."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def is_clutter(relative: Path) -> bool:
    """Whether it is what macOS, Windows or Python leave in a folder unasked."""
    names = (".DS_Store", "Thumbs.db", "__MACOSX", "__pycache__")
    return any(part in names or part.startswith("._") for part in relative.parts)


def parse_any_json(data: bytes, name: object) -> Any:
    """Takes UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        return json.loads(data)
    except ValueError as error:
        raise UserError(f"{name} is not valid JSON: {error}.") from None


def parse_json(data: bytes, name: object) -> dict[str, Any]:
    value = parse_any_json(data, name)
    require(isinstance(value, dict), f"{name} must hold a JSON object.")
    return value


def read_json(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"{path} is missing.")
    return parse_json(path.read_bytes(), path)


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def write_atomically(path: Path, data: bytes) -> None:
    """Whenever the process dies, `path` holds either all of the old or all of the new."""
    if is_remote(path):
        path.write_bytes(data)  # An object in a bucket appears whole or not at all.
        return
    temporary = path.with_name(f".{path.name}.tmp")
    with temporary.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def check_unused(folder: str | os.PathLike[str]) -> None:
    path = as_path(folder)
    for above in () if is_remote(path) else path.parents:
        require(not above.is_file(), f"{above} is a file, so it cannot hold the folder {folder}.")
    with readable(folder):
        is_used = path.is_file() or (
            is_there(path) and any(each.name != LOCK for each in path.iterdir())
        )
    require(not is_used, f"{folder} is there already and is not empty; delete it, or name another.")


@contextlib.contextmanager
def readable(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{name} cannot be read ({error}); check its name and your permissions."
        ) from error


@contextlib.contextmanager
def new_folder(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields where to write. On a disk that is beside `folder`, and takes its name at the end."""
    check_unused(folder)
    path, busy = as_path(folder), f"Another process is writing {folder}; wait for it."
    if is_remote(path):
        with locked(path / LOCK, busy) as check_lock:
            check_unused(folder)  # The lock's last holder may have filled it.
            yield path
            check_lock()
        return
    path = path.resolve()
    require(
        path != Path.cwd() and not path.is_mount(),
        f"{folder} cannot be replaced in one step; name a new folder inside it.",
    )
    partial, lock = (path.with_name(f".{path.name}.{end}") for end in ("partial", "lock"))
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(lock, busy):
        try:
            check_unused(folder)
            shutil.rmtree(partial, ignore_errors=True)  # Of a process that was killed.
            partial.mkdir()
            yield partial
            partial.replace(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            lock.unlink()


def check_version(manifest: dict[str, Any], supported: int, name: object) -> None:
    version = manifest.get("format_version")
    require(isinstance(version, int), f"{name} has no format_version, so k3jax did not write it.")
    require(
        typing.cast(int, version) <= supported,
        f"{name} has format version {version}, but this k3jax reads {supported}; upgrade k3jax.",
    )
