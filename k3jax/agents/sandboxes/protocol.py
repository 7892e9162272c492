"""What every sandbox does. Paths are relative to its workspace, where commands start."""

import dataclasses
import mmap
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple, Protocol

from k3jax.errors import UserError, require
from k3jax.settings import PositiveFloat, PositiveInt, check_types

MIB = 2**20
LONGEST_COMMAND = 2**17 - 1  # Linux's limit for one argument.
MOST_SECONDS = 7 * 24 * 3600


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """`disk_mib` is a sandbox's, and the others are each command's."""

    seconds: PositiveFloat = 30.0
    memory_mib: PositiveInt = 2048  # Of all its processes together.
    processes: PositiveInt = 64  # With their threads.
    file_mib: PositiveInt = 64
    output_bytes: PositiveInt = 16_384
    disk_mib: PositiveInt | None = None  # Of all files, beyond the task's own. See `disk_bytes`.

    def __post_init__(self) -> None:
        check_types(self, "limits.")
        require(self.seconds <= MOST_SECONDS, f"limits.seconds must be {MOST_SECONDS} at most.")

    @property
    def disk_bytes(self) -> int:
        return (self.disk_mib or max(256, 4 * self.file_mib)) * MIB

    @property
    def ulimits(self) -> str:
        """Flags of bash's `ulimit` that bound each process, but for the count of them.

        Address space is left free, since Java, Node and Go reserve far more than they use.
        """
        return f"-c 0 -d {self.memory_mib * 1024} -f {self.file_mib * 1024}"


class Result(NamedTuple):
    exit_code: int
    output: str  # Both streams. What is not UTF-8 is replaced.
    timed_out: bool = False
    truncated: bool = False


class FileError(Exception):
    """The workspace as it stands cannot be read, written or copied. The host is not at fault."""


class SandboxError(UserError):
    """The sandbox itself has failed, whatever ran in it."""


class Sandbox(Protocol):
    """One thread at a time may use it. While it is paused, only `resume` and `close` work."""

    def run(self, command: str, stdin: bytes | str = b"") -> Result:
        """Runs a bash command. Nothing that it starts outlives it."""

    def read(self, path: str) -> bytes:
        """Raises FileError."""

    def write(self, path: str, data: bytes) -> None:
        """Makes the folders above it too. Raises FileError."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def fork(self) -> "Sandbox":
        """A copy, which shares nothing with this one from now on. Raises FileError."""

    def snapshot(self) -> str:
        """Saves its state, for `Backend.restore`."""

    def close(self) -> None:
        """Frees it. A second call does nothing."""


class Backend(Protocol):
    """Any thread may use it."""

    def create(self, files: Mapping[str, bytes], limits: Limits) -> Sandbox:
        """Scripts and programs are made executable. A name that ends in / is an empty folder."""

    def restore(self, snapshot: str, limits: Limits) -> Sandbox: ...

    def close(self) -> None:
        """Frees every sandbox and snapshot that is left."""


def as_bytes(data: bytes | str) -> bytes:
    return data.encode(errors="replace") if isinstance(data, str) else data


def is_executable(data: bytes) -> bool:
    return data.startswith((b"#!", b"\x7fELF"))


def bytes_on_disk(files: Mapping[str, bytes]) -> int:
    """At most what they take: a page more for each file, and for each folder above it."""
    folders = {folder for name in files for folder in PurePosixPath(name).parents}
    return sum(map(len, files.values())) + mmap.PAGESIZE * (len(files) + len(folders))


def check_file_names(files: Mapping[str, bytes]) -> None:
    for name in files:
        path = PurePosixPath(name)
        require(
            path.parts and not path.is_absolute() and ".." not in path.parts and "\0" not in name,
            f"An initial file must lie inside the workspace, but one is named {name!r}.",
        )
