"""Lets only one process at a time write a token store.

The writer puts its name into the unfinished manifest by compare-and-swap, which is atomic in a
bucket too, and replaces the manifest only while its name is there. On a disk it also holds a lock.
"""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorstore as ts

from k3jax.errors import require
from k3jax.files import LOCK, is_remote, json_bytes, parse_json
from k3jax.locks import locked

MANIFEST = "store.json"


class Claim:
    """One process's right to write the store in `folder`."""

    def __init__(self, folder: ts.KvStore, location: str, unfinished: dict[str, Any]):
        self._folder, self._location = folder, location
        writer = f"process {os.getpid()} on {socket.gethostname()} ({secrets.token_hex(4)})"
        self._ours = unfinished | {"writer": writer}

    def take(self) -> None:
        found = self._folder.read(MANIFEST).result()
        manifest = parse_json(found.value, self._location) if found.state == "value" else {}
        require(
            not manifest.get("complete"),
            f"Another process has written the token store {self._location}; use a new folder.",
        )
        # On a disk we hold the lock, so the writer that is named is dead. A bucket cannot tell.
        require(
            not (is_remote(self._location) and "writer" in manifest),
            f"Another process is writing {self._location}: {manifest.get('writer')}. Wait for it, "
            "or if it was killed, delete the folder.",
        )
        self._swap(self._ours, found.stamp.generation)

    def check(self) -> None:
        """Raises an error if the store was deleted, or taken over, since it was claimed."""
        self._generation_of(self._ours)

    def release(self, manifest: dict[str, Any]) -> None:
        self._swap(manifest, self._generation_of(self._ours))

    def _swap(self, manifest: dict[str, Any], generation: bytes) -> None:
        self._folder.write(MANIFEST, json_bytes(manifest), if_equal=generation).result()
        # The write's own result cannot tell a rival from its first try, whose answer was lost.
        self._generation_of(manifest)

    def _generation_of(self, manifest: dict[str, Any]) -> bytes:
        found = self._folder.read(MANIFEST).result()
        require(
            found.value == json_bytes(manifest),
            f"Another process is writing {self._location}, or has deleted it; use a new folder.",
        )
        return found.stamp.generation


def _locked(location: str) -> contextlib.AbstractContextManager[Any]:
    path = Path(location).expanduser().resolve()
    path.mkdir(parents=True, exist_ok=True)
    busy = f"Another process is writing {location}; wait for it, or use a new folder."
    return locked(path / LOCK, busy)


@contextlib.contextmanager
def claimed(folder: ts.KvStore, location: str, unfinished: dict[str, Any]) -> Iterator[Claim]:
    """After an error, the store is left `unfinished`, for anyone to begin again."""
    claim = Claim(folder, location, unfinished)
    with contextlib.nullcontext() if is_remote(location) else _locked(location):
        try:
            claim.take()
            yield claim
        except BaseException:
            with contextlib.suppress(ValueError):  # It is not ours, or the storage still fails.
                claim.release(unfinished)
            raise
