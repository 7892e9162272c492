"""Sandboxes in bubblewrap. Each command gets a new one, so a volume's files are the whole state.

The host never opens a path in a volume: reading, writing and copying happen inside a sandbox too,
where a link has nowhere to lead.
"""

import os
import shlex
import threading
import uuid
from collections.abc import Mapping

from k3jax.agents.sandboxes.memory import WATCH_MEMORY
from k3jax.agents.sandboxes.processes import NOBODY, Finished, run_bounded
from k3jax.agents.sandboxes.protocol import (
    LONGEST_COMMAND,
    MIB,
    FileError,
    Limits,
    Result,
    SandboxError,
    as_bytes,
    bytes_on_disk,
    check_file_names,
)
from k3jax.agents.sandboxes.volumes import (
    COPY_SECONDS,
    NEEDS_NAMESPACES,
    ROOT,
    Volume,
    Volumes,
    program,
)

_STARTED = b"\x06"  # Printed first, so that bubblewrap's own failure is not taken for a command's.
_PROBE = "printf -v text %1000000s"  # Few programs start in less memory than this takes.
_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8"}
# It starts bubblewrap as the first process of a PID namespace, in which the watcher sees only the
# command's processes. They are in another below it, so they cannot see the watcher.
_SUPERVISOR = f"""{WATCH_MEMORY}
# bubblewrap takes both. In a third, a command could mount a tmpfs of any size.
echo 2 >/proc/sys/user/max_user_namespaces || exit
{{ watch_memory "$1" " /proc/1 /proc/$BASHPID "; kill -KILL -1; }} &
exec "${{@:2}}"
"""


def _confinement(user: int, group: int) -> list[str]:
    """bubblewrap, with the flags that every command has."""
    flags = [program("bwrap", "bubblewrap"), "--new-session"]
    flags += [f"--unshare-{kind}" for kind in ("user", "pid", "net", "uts", "cgroup-try")]
    flags += ["--uid", str(user), "--gid", str(group), "--cap-drop", "ALL"]
    flags += ["--hostname", "sandbox", "--proc", "/proc"]
    for path in ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives"):
        if os.path.islink(path):
            flags += ["--symlink", os.readlink(path), path]
        elif os.path.isdir(path):
            flags += ["--ro-bind", path, path]
    for name in ("hosts", "passwd"):
        flags += ["--ro-bind", f"{ROOT}/{name}", f"/etc/{name}"]
    return flags + [x for pair in _ENVIRONMENT.items() for x in ("--setenv", *pair)]


class LocalBackend:
    """It runs two commands a core at most, so that their time limits stay fair under load."""

    def __init__(self) -> None:
        user, group = (os.geteuid(), os.getegid()) if os.geteuid() else (NOBODY, NOBODY)
        self._confinement = _confinement(user, group)
        self._namespaces = [program("unshare", "util-linux"), "--map-root-user", "--pid"]
        # The watcher shares the command's IPC namespace, to count its segments.
        self._namespaces += ["--fork", "--kill-child", "--mount-proc", "--ipc"]
        self._turns = threading.Semaphore(2 * len(os.sched_getaffinity(0)))
        self.volumes = Volumes(  # Without these, `whoami` and a server on localhost would fail.
            hosts="127.0.0.1 localhost sandbox\n",
            passwd=f"agent:x:{user}:{group}::/tmp:/bin/bash\n",
        )
        self.snapshots: dict[str, Volume] = {}
        self._workable: set[Limits] = set()
        self.create({}, Limits()).close()

    def create(self, files: Mapping[str, bytes], limits: Limits) -> "LocalSandbox":
        check_file_names(files)
        volume = self.volumes.create(files, bytes_on_disk(files), limits.disk_bytes)
        sandbox = LocalSandbox(self, volume, limits)
        if limits not in self._workable:  # Or every attempt would fail, as if by its own fault.
            if (probe := sandbox.run(_PROBE)).exit_code:
                sandbox.close()
                raise SandboxError(f"No command can run under {limits}; raise them. {probe.output}")
            self._workable.add(limits)
        return sandbox

    def restore(self, snapshot: str, limits: Limits) -> "LocalSandbox":
        if snapshot not in self.snapshots:
            raise SandboxError(f"This backend has no snapshot {snapshot!r}.")
        return LocalSandbox(self, self.copy(self.snapshots[snapshot], limits), limits)

    def close(self) -> None:
        self.volumes.close()

    def copy(self, source: Volume, limits: Limits) -> Volume:
        target = self.volumes.create({}, source.initial_bytes, limits.disk_bytes)
        mounts = ["--ro-bind", source.path, "/from", "--bind", target.path, "/to"]
        # The capability reaches only the sandbox's own files, some of which it may have locked.
        mounts += ["--cap-add", "CAP_DAC_OVERRIDE"]
        script = "exec cp -RP --preserve=mode,timestamps,links /from/. /to"
        done = self.confined(mounts, script, b"", b"", Limits(seconds=COPY_SECONDS), 1000)
        if done.exit_code:
            self.volumes.delete(target)
            # What cp refuses is the agent's doing, and must not spare it a score.
            kind = FileError if done.exit_code == 1 else SandboxError
            raise kind(f"The workspace cannot be copied: {done.cause}")
        return target

    def confined(
        self,
        mounts: list[str],
        script: str,
        argument: bytes,
        stdin: bytes,
        limits: Limits,
        most: int,
    ) -> Finished:
        """Runs a bash script, which gets `argument` as $1."""
        arguments: list[str | bytes] = [
            *(*self.volumes.enter, *self._namespaces),
            *("bash", "-c", _SUPERVISOR, "supervisor", str(limits.memory_mib)),
            *(*self._confinement, *mounts, "--remount-ro", "/"),
            *("bash", "-c", f"printf '\\6'; {script}", "bash", argument),
        ]
        with self._turns:
            done = run_bounded(arguments, stdin, limits.seconds, most + len(_STARTED))
        if not done.head.startswith(_STARTED) and not done.timed_out:
            raise SandboxError(
                f"bubblewrap cannot start a sandbox ({done.cause}). {NEEDS_NAMESPACES}"
            )
        return done._replace(head=done.head.removeprefix(_STARTED))


class LocalSandbox:
    def __init__(self, backend: LocalBackend, volume: Volume, limits: Limits):
        self._backend, self._volume, self._limits = backend, volume, limits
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
        copy = self._backend.copy(self._volume, self._limits)
        return LocalSandbox(self._backend, copy, self._limits)

    def snapshot(self) -> str:
        self._check()
        copy, name = self._backend.copy(self._volume, self._limits), uuid.uuid4().hex
        self._backend.snapshots[name] = copy
        return name

    def close(self) -> None:
        if self._state != "closed":
            self._state = "closed"
            self._backend.volumes.delete(self._volume)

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
        scratch = f"{self._volume.path}/tmp"
        mounts = [
            *("--dev", "/dev", "--bind", scratch, "/dev/shm"),
            *("--remount-ro", "/dev", "--bind", scratch, "/tmp"),
            *("--bind", f"{self._volume.path}/workspace", "/workspace"),
        ]
        script = (
            # If memory runs out, the kernel then picks a sandbox and not the trainer.
            "echo 1000 2>/dev/null >/proc/self/oom_score_adj; "
            f"ulimit {limits.ulimits} -u {limits.processes + 1} "
            '&& cd /workspace && exec bash -c -- "$1"'
        )
        return self._backend.confined(mounts, script, text, stdin, limits, most_bytes)
