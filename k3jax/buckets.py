"""Paths in Cloud Storage, for which only "not found" means absent.

gcsfs answers False to `is_dir` and `is_file` whatever went wrong, and raises errors of several
unrelated types. Here every failure but "not found" raises an OSError.
"""

import logging
from pathlib import Path
from typing import Any

import gcsfs
from etils.epath import backend, gpath

# These log each failed request in full, before it is raised.
for _name in ("gcsfs", "fsspec.prefetcher"):
    logging.getLogger(_name).addFilter(lambda record: not record.exc_info)


class _StrictFileSystem(gcsfs.GCSFileSystem):
    async def _call(self, method: str, path: str, *names: Any, **options: Any) -> Any:
        try:
            return await super()._call(method, path, *names, **options)
        except (FileNotFoundError, FileExistsError):
            raise
        except Exception as error:
            if str(error).startswith("Forbidden"):  # gcsfs then tries what needs other permissions.
                raise
            cause = " ".join(str(error).split())[:200] or type(error).__name__
            place = f" for gs://{'/'.join(map(str, names))}" if names else ""
            raise OSError(
                f"Cloud Storage failed{place} ({cause}); check the network and your permissions, "
                "and try again."
            ) from error

    async def _kind(self, path: str) -> str | None:
        try:
            return (await self._info(path))["type"]
        except FileNotFoundError:
            return None

    async def _isdir(self, path: str) -> bool:
        return await self._kind(path) == "directory"

    async def _isfile(self, path: str) -> bool:
        return await self._kind(path) == "file"


class _Backend(backend._FileSystemSpecBackend):
    def fs(self, path: Any) -> _StrictFileSystem:
        # Other hosts write to the bucket too, so a remembered listing would be stale.
        return _StrictFileSystem(use_listings_cache=False, finalize_on_close=True)


class BucketPath(gpath.PosixGPath):
    """Orbax keeps a path's type, so its own look-ups are strict too."""

    @property
    def _backend(self) -> _Backend:
        return _Backend()

    def is_file(self) -> bool:
        return self._backend.fs(self).isfile(str(self))


def list_objects(url: str) -> dict[str, tuple[int, int]]:
    """The size and the generation of the object `url`, or of each below it, by their URLs."""
    found = _Backend().fs(url).find(url, detail=True)
    return {
        f"gs://{name}": (int(facts["size"]), int(facts["generation"]))
        for name, facts in found.items()
        if facts["type"] == "file" and not name.endswith("/")
    }


def fetch_object(url: str, path: Path) -> None:
    _Backend().fs(url).get_file(url, str(path))
