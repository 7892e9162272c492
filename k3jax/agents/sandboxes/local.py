"""Sandboxes in bubblewrap. Each command gets a new one, so two folders are the whole state.

Once a command has run in them, the host never opens a path in those folders: reading, writing and
copying happen inside a sandbox too, where a link has nowhere to lead.
"""

import os
import shlex
import shutil
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path

from k3jax.agents.sandboxes import folders
from k3jax.agents.sandboxes.processes import Finished, run_bounded
from k3jax.agents.sandboxes.protocol import (
    LONGEST_COMMAND,
    MIB,
    FileError,
    Limits,
    Result,
    SandboxError,
    as_bytes,
    check_file_names,
)

COPY_SECONDS = 600
_STARTED = b"\x06"  # Printed first, so that bubblewrap's own failure is not taken for a command's.
_DISK_FULL = (": No space left on device", ": Disk quota exceeded")
_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8"}


def _confinement() -> list[str]:
    """The start of every command line."""
    if not (bwrap := shutil.which("bwrap")):
        raise SandboxError(
            "A model's commands run only in a sandbox, which needs Linux and bubblewrap; install "
            "it by `sudo apt-get install bubblewrap`."
        )
    start = [bwrap]
    if os.geteuid() == 0:  # The limit on processes does not bind root.
        if not (setpriv := shutil.which("setpriv")):
            raise SandboxError("As root, a sandbox needs setpriv; `apt-get install util-linux`.")
        user = folders.NOBODY
        start = [setpriv, f"--reuid={user}", f"--regid={user}", "--clear-groups", bwrap]
    start += ["--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--hostname", "sandbox"]
    for path in ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives"):
        if os.path.islink(path):
            start += ["--symlink", os.readlink(path), path]
        elif os.path.isdir(path):
            start += ["--ro-bind", path, path]
    return start + [x for pair in _ENVIRONMENT.items() for x in ("--setenv", *pair)]


def _identity() -> dict[str, str]:
    """Files of /etc without which `whoami`, and a server on localhost, would fail."""
    user, group = (os.geteuid(), os.getegid()) if os.geteuid() else (folders.NOBODY,) * 2
    return {
        "hosts": "127.0.0.1 localhost sandbox\n",
        "passwd": f"agent:x:{user}:{group}::/tmp:/bin/bash\n",
    }


class LocalBackend:
    """It runs two commands a core at most, so that their time limits stay fair under load."""

    def __init__(self) -> None:
        self._confinement = _confinement()
        self._turns = threading.Semaphore(2 * len(os.sched_getaffinity(0)))
        self._root, lock = folders.claim_root()
        self._clean_up = weakref.finalize(self, folders.release_root, self._root, lock)
        self._workable: set[Limits] = set()
        for name, text in _identity().items():
            (self._root / name).write_text(text)
            folders.hand_over(self._root / name)
            self._confinement += ["--ro-bind", str(self._root / name), f"/etc/{name}"]
        self.create({}, Limits()).close()

    def create(self, files: Mapping[str, bytes], limits: Limits) -> "LocalSandbox":
        check_file_names(files)
        folder = folders.new_folder(self._root)
        for name in ("workspace", "tmp"):
            (folder / name).mkdir()
        for name, data in files.items():
            path = folder / "workspace" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            path.chmod(0o755 if data.startswith(b"#!") else 0o644)
        folders.hand_over(*folder.rglob("*"))
        sandbox = LocalSandbox(self, folder, limits)
        if limits not in self._workable:  # Or every attempt would fail, as if by its own fault.
            if (probe := sandbox.run("true")).exit_code:
                sandbox.close()
                raise SandboxError(f"No command can run under {limits}; raise them. {probe.output}")
            self._workable.add(limits)
        return sandbox

    def restore(self, snapshot: str, limits: Limits) -> "LocalSandbox":
        if not (snapshot in os.listdir(self._root) and (self._root / snapshot).is_dir()):
            raise SandboxError(f"This backend has no snapshot {snapshot!r}.")
        return LocalSandbox(self, self.copy(self._root / snapshot), limits)

    def close(self) -> None:
        self._clean_up()

    def copy(self, source: Path) -> Path:
        target = folders.new_folder(self._root)
        mounts = ["--ro-bind", str(source), "/from", "--bind", str(target), "/to"]
        # The capability reaches only the sandbox's own files, some of which it may have locked.
        mounts += ["--cap-add", "CAP_DAC_OVERRIDE", "--proc", "/proc"]
        script = "exec cp -RP --preserve=mode,timestamps,links /from/. /to"
        done = self.confined(mounts, script, b"", b"", COPY_SECONDS, 1000)
        if done.exit_code:
            folders.delete(target)
            cause = (done.head + done.tail).decode(errors="replace").strip() or "it took too long"
            # Anything but a full disk is the agent's doing, and must not spare it a score.
            kind = SandboxError if cause.endswith(_DISK_FULL) else FileError
            raise kind(f"The workspace cannot be copied: {cause[-200:]}")
        return target

    def confined(
        self,
        mounts: list[str],
        script: str,
        argument: bytes,
        stdin: bytes,
        seconds: float,
        most: int,
    ) -> Finished:
        """Runs a bash script, which gets `argument` as $1."""
        shell: list[str | bytes] = ["bash", "-c", f"printf '\\6'; {script}", "bash", argument]
        arguments = [*self._confinement, *mounts, "--remount-ro", "/", *shell]
        with self._turns:
            done = run_bounded(arguments, stdin, seconds, most + len(_STARTED))
        if not done.head.startswith(_STARTED) and not done.timed_out:
            raise SandboxError(
                f"bubblewrap cannot start a sandbox ({done.head.decode(errors='replace').strip()})."
                " It needs user namespaces, which containers and AppArmor may forbid, and a TMPDIR "
                "that every user can enter. Allow those, or use a remote sandbox."
            )
        return done._replace(head=done.head.removeprefix(_STARTED))


class LocalSandbox:
    def __init__(self, backend: LocalBackend, folder: Path, limits: Limits):
        self._backend, self._folder, self._limits = backend, folder, limits
        self._state = "running"

    def run(self, command: str, stdin: bytes | str = b"") -> Result:
        done = self._execute(command, as_bytes(stdin), self._limits.output_bytes)
        gap = f"\n[{done.left_out:,} bytes left out]\n".encode() if done.left_out else b""
        output = (done.head + gap + done.tail).decode(errors="replace")
        exit_code = 124 if done.timed_out else done.exit_code  # As with coreutils' `timeout`.
        return Result(exit_code, output, done.timed_out, bool(done.left_out))

    def read(self, path: str) -> bytes:
        most = self._limits.file_mib * MIB
        script = '[ -f "$f" ] || { echo there is no such file; exit 1; }; cat < "$f"'
        done = self._on_file(path, script, b"", most)
        if done.left_out:
            raise FileError(f"{path}: it is larger than {self._limits.file_mib} MiB")
        return done.head + done.tail

    def write(self, path: str, data: bytes) -> None:
        if len(data) > self._limits.file_mib * MIB:
            raise FileError(f"{path}: it would be larger than {self._limits.file_mib} MiB")
        script = (
            '[ -f "$f" ] || [ ! -e "$f" ] || { echo it is not a plain file; exit 1; }; '
            'case $f in */*) mkdir -p -- "${f%/*}/" || exit; esac; cat > "$f"'
        )
        self._on_file(path, script, data, 2000)

    def pause(self) -> None:
        """Nothing runs between commands, so there is nothing to stop."""
        self._state = "closed" if self._state == "closed" else "paused"

    def resume(self) -> None:
        self._state = "closed" if self._state == "closed" else "running"

    def fork(self) -> "LocalSandbox":
        self._check()
        return LocalSandbox(self._backend, self._backend.copy(self._folder), self._limits)

    def snapshot(self) -> str:
        self._check()
        return self._backend.copy(self._folder).name

    def close(self) -> None:
        if self._state != "closed":
            self._state = "closed"
            folders.delete(self._folder)

    def _check(self) -> None:
        if self._state != "running":
            raise SandboxError(f"The sandbox is {self._state}.")

    def _on_file(self, path: str, script: str, stdin: bytes, most_bytes: int) -> Finished:
        done = self._execute(f"f={shlex.quote(str(path))}; {script}", stdin, most_bytes)
        if done.exit_code:
            cause = done.head[-200:].decode(errors="replace").strip().rpartition(": ")[2]
            raise FileError(f"{path}: {cause or 'it took too long'}")
        return done

    def _execute(self, command: str, stdin: bytes, most_bytes: int) -> Finished:
        self._check()
        text, limits = command.encode(errors="replace"), self._limits
        if b"\0" in text or len(text) > LONGEST_COMMAND:
            return Finished(126, b"A command must be under 128 KiB, with no NUL.\n", b"", 0, False)
        scratch = str(self._folder / "tmp")
        mounts = [
            *("--proc", "/proc", "--dev", "/dev", "--bind", scratch, "/dev/shm"),
            *("--remount-ro", "/dev", "--bind", scratch, "/tmp"),
            *("--bind", str(self._folder / "workspace"), "/workspace"),
        ]
        script = (
            # If memory runs out, the kernel then picks a sandbox and not the trainer.
            "echo 1000 2>/dev/null >/proc/self/oom_score_adj; "
            f"ulimit -c 0 -v {limits.memory_mib * 1024} -u {limits.processes + 1} "
            f'-f {limits.file_mib * 1024} && cd /workspace && exec bash -c -- "$1"'
        )
        return self._backend.confined(mounts, script, text, stdin, limits.seconds, most_bytes)
