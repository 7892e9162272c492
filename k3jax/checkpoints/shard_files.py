"""safetensors files, read by ranges of bytes and written as a stream.

The library of that name maps a whole local file to read it, and holds a whole file to write it.
A host needs neither all of a 16 GB shard, nor room for one.
"""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from k3jax import hub
from k3jax.errors import UserError
from k3jax.files import is_remote

DTYPES = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F64": np.dtype(np.float64),
    "U8": np.dtype(np.uint8),
}
_LONGEST_HEADER = 100_000_000  # The format's own limit.


class Stored(NamedTuple):
    file: str
    dtype: str
    shape: tuple[int, ...]
    offset: int


class Files:
    """A model's files: on a disk, in gs:// or on the hub. The small ones are in `folder`."""

    def __init__(self, source: str | os.PathLike[str]):
        import fsspec  # Only now, since it is slow to import.

        self.name, self.folder = str(source), hub.small_files(source)
        self._system = fsspec.filesystem("gs" if is_remote(self.folder) else "file")
        self.is_local = not hub.is_id(source) and not is_remote(source)
        self._repository = hub.Repository(self.name) if hub.is_id(source) else None

    def has(self, file: str) -> bool:
        """Unlike `size`, it asks the hub nothing."""
        return file in self._repository.files if self._repository else self.size(file) is not None

    def size(self, file: str) -> int | None:
        """None if there is no such file."""
        with self._explained(file):
            try:
                return self._system.size(str(self.folder / file))
            except (FileNotFoundError, NotADirectoryError):
                pass
        return self._repository.size(file) if self._repository else None

    def read(self, file: str, start: int, stop: int) -> bytes:
        if self._repository and not (self.folder / file).is_file():
            return self._repository.read(file, start, stop)
        with self._explained(file):
            return self._system.cat_file(str(self.folder / file), start, stop)

    def download(self, sizes: dict[str, int]) -> None:
        """Brings a hub model's files into its cache, from where they are then read."""
        if self._repository:
            self._repository.download(sizes)

    @contextlib.contextmanager
    def _explained(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A bucket's client has no common error type.
            raise UserError(
                f"{self.folder / file} cannot be read ({error}); check that you can reach it."
            ) from error


def read_header(files: Files, file: str) -> tuple[dict[str, Stored], int]:
    """A file's tensors and its size, once it is known to be whole."""
    where, size = f"{files.name.rstrip('/')}/{file}", files.size(file)
    if size is None:
        raise UserError(f"{where} is missing; download it again.")
    lead = files.read(file, 0, min(size, 64))
    if lead.startswith(b"version https://git-lfs"):
        raise UserError(f"{where} is only a Git LFS pointer; run `git lfs pull` in its folder.")
    start, end, tensors = 8 + int.from_bytes(lead[:8], "little"), 0, {}
    try:
        if start > min(size, _LONGEST_HEADER):
            raise ValueError
        header = json.loads(files.read(file, 8, start))
        header.pop("__metadata__", None)
        for name, facts in header.items():
            (first, last), dtype, shape = facts["data_offsets"], facts["dtype"], facts["shape"]
            if dtype in DTYPES and last - first != math.prod(shape) * DTYPES[dtype].itemsize:
                raise ValueError
            tensors[name], end = Stored(file, dtype, tuple(shape), start + first), max(end, last)
    except UserError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(
            f"{where} is truncated or damaged: it has no valid header; download it again."
        ) from None
    if start + end != size:
        raise UserError(
            f"{where} is truncated or damaged: it has {size:,} bytes, not {start + end:,}; "
            "download it again."
        )
    return tensors, size


def read_rows(files: Files, tensor: Stored, start: int, stop: int) -> np.ndarray:
    """`tensor[start:stop]`."""
    dtype, row = DTYPES[tensor.dtype], tensor.shape[1:]
    first, last = (tensor.offset + n * math.prod(row) * dtype.itemsize for n in (start, stop))
    data = files.read(tensor.file, first, last)
    if len(data) != last - first:
        raise UserError(f"{tensor.file} of {files.name} changed as it was read; load it again.")
    return np.frombuffer(data, dtype).reshape(stop - start, *row)


@contextlib.contextmanager
def create_file(
    path: Path, layout: Mapping[str, tuple[str, tuple[int, ...]]]
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that takes the tensors, in the order of their dtypes and shapes here."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}  # transformers asks for this.
    end, awaited = 0, iter(layout.values())
    for name, (dtype, shape) in layout.items():
        start, end = end, end + math.prod(shape) * DTYPES[dtype].itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    def write(tensor: np.ndarray) -> None:
        dtype, shape = next(awaited)
        file.write(tensor.astype(DTYPES[dtype], copy=False).reshape(shape).tobytes())

    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        yield write
        if not is_remote(path):
            file.flush()
            os.fsync(file.fileno())
