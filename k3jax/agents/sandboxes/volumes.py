"""Where local sandboxes keep their files: each in a tmpfs, whose size the kernel enforces.

Any user may mount one in a user namespace. The mounts are out of the host's sight, and go when
this process does, however it ends.
"""

import io
import itertools
import os
import shutil
import subprocess
import tarfile
import time
import weakref
from collections.abc import Mapping
from typing import NamedTuple

from k3jax.agents.sandboxes.processes import NOBODY, run_bounded
from k3jax.agents.sandboxes.protocol import SandboxError, is_executable

ROOT = "/dev/shm"  # Every Linux has this folder, and none of the programs that are needed is in it.
COPY_SECONDS = 600
NEEDS_NAMESPACES = (
    "It needs user namespaces, which containers and AppArmor may forbid. Allow those, or use a "
    "remote sandbox."
)
_HOLD = f"""
mount -nt tmpfs -o mode=700 sandboxes {ROOT} && cd {ROOT} &&
printf %s "$1" >hosts && printf %s "$2" >passwd && echo ready && exec cat
"""
_MOUNT = 'mkdir "$1" && mount -nt tmpfs -o "$2" sandbox "$1" && exec tar -xpC "$1" --no-same-owner'


class Volume(NamedTuple):
    path: str  # In the namespace. It holds workspace/ and tmp/.
    initial_bytes: int  # What the task's own files take, which the limit leaves out.


def program(name: str, package: str) -> str:
    if not (path := shutil.which(name)):
        raise SandboxError(
            f"A model's commands run only in a sandbox, which needs Linux and {name}; install it "
            f"by `sudo apt-get install {package}`."
        )
    return path


class Volumes:
    """An idle process holds their namespace open.

    Attributes:
        enter: The start of a command line that runs in the namespace, as its root.
    """

    def __init__(self, hosts: str, passwd: str):
        """Takes the texts of two files that all sandboxes share, and puts them in `ROOT`."""
        setpriv, unshare, nsenter = (
            program(name, "util-linux") for name in ("setpriv", "unshare", "nsenter")
        )
        as_user = [setpriv]
        if os.geteuid() == 0:  # The limit on processes does not bind root.
            as_user += [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        namespace = [unshare, "--map-root-user", "--mount", "--propagation=slave"]
        holder = subprocess.Popen(
            [*as_user, *namespace, "sh", "-c", _HOLD, "sh", hosts, passwd],
            stdin=subprocess.PIPE,  # Once that closes, it ends.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={},
            start_new_session=True,
        )
        self._release = weakref.finalize(self, _end, holder)
        assert holder.stdout
        if (said := holder.stdout.readline().decode(errors="replace").strip()) != "ready":
            self.close()
            raise SandboxError(f"A sandbox cannot be started ({said}). {NEEDS_NAMESPACES}")
        self._enter = [*as_user, "--pdeathsig=KILL", nsenter, f"--target={holder.pid}"]
        self._enter += ["--user", "--mount", "--preserve-credentials"]
        self._numbers = itertools.count()

    @property
    def enter(self) -> list[str]:
        if not self._release.alive:  # The holder's id may be another process's by now.
            raise SandboxError("The sandboxes' backend is closed.")
        return self._enter

    def create(self, files: Mapping[str, bytes], initial_bytes: int, room: int) -> Volume:
        """It takes `room` more bytes, in one file for each page of them at most."""
        volume, size = Volume(f"{ROOT}/{next(self._numbers)}", initial_bytes), initial_bytes + room
        options = f"size={size},nr_inodes={size // 4096 + 3},mode=755,nosuid,nodev"
        self._run(_MOUNT, volume.path, options, stdin=_archive(files))
        return volume

    def delete(self, volume: Volume) -> None:
        if self._release.alive:
            self._run('umount -nl "$1" && exec rmdir "$1"', volume.path)

    def close(self) -> None:
        self._release()

    def _run(self, script: str, *arguments: str, stdin: bytes = b"") -> None:
        command = [*self.enter, "sh", "-c", script, "sh", *arguments]
        if (done := run_bounded(command, stdin, COPY_SECONDS, 1000)).exit_code:
            raise SandboxError(f"A sandbox's files cannot be set up or freed: {done.cause}")


def _end(holder: "subprocess.Popen[bytes]") -> None:
    holder.kill()
    holder.communicate()


def _archive(files: Mapping[str, bytes]) -> bytes:
    entries = {"workspace/": b"", "tmp/": b""} | {f"workspace/{k}": x for k, x in files.items()}
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, data in entries.items():
            entry, is_folder = tarfile.TarInfo(name), name.endswith("/")
            entry.type = tarfile.DIRTYPE if is_folder else tarfile.REGTYPE
            entry.mode = 0o755 if is_folder or is_executable(data) else 0o644
            # In the past, so that a cache that goes by whole seconds notices the first edit.
            entry.size, entry.mtime = len(data), int(time.time()) - 1
            archive.addfile(entry, io.BytesIO(data))
    return stream.getvalue()
