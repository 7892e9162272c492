"""Small files, read forgivingly and written atomically."""

import json
import os
import typing
from pathlib import Path
from typing import Any

from k3jax.errors import UserError, require


def is_remote(path: object) -> bool:
    return "://" in str(path)


def as_path(source: str | os.PathLike[str]) -> Path:
    """A local path, or one in gs:// that has the same methods."""
    if not is_remote(source):
        return Path(source).expanduser()
    require(str(source).startswith("gs://"), f"{source} must be a local path or start with gs://.")
    import fsspec  # Only now, since they are slow to import.
    from etils import epath

    # Other hosts write to the bucket too, so a remembered listing would be stale.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return typing.cast(Path, epath.Path(source))


def parse_json(data: bytes, name: object) -> dict[str, Any]:
    """Takes UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        value = json.loads(data)
    except ValueError as error:
        raise UserError(f"{name} is not valid JSON: {error}.") from None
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


def check_version(manifest: dict[str, Any], supported: int, name: object) -> None:
    version = manifest.get("format_version")
    require(isinstance(version, int), f"{name} has no format_version, so k3jax did not write it.")
    require(
        version == supported,
        f"{name} has format version {version}, but this k3jax reads {supported}; upgrade k3jax.",
    )
