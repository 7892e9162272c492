"""Sandboxes from a service with E2B's API, such as AgentENV. Its template needs bash and coreutils.

The SDK is given every address, so neither its default hosts nor E2B_* variables choose one.
"""

import base64
import contextlib
import math
import os
import re
import shlex
import threading
import uuid
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from k3jax.agents.sandboxes.memory import WATCH_MEMORY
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
    is_executable,
)
from k3jax.errors import require
from k3jax.extras import import_extra

WORKSPACE = "/var/tmp/workspace"  # On disk, and open to whichever user the template has.
LEASE_SECONDS = 3600
GRACE_SECONDS = 60

# Prints the output as base64, since the SDK would decode it as text.
SUPERVISOR = (
    WATCH_MEMORY
    + r"""
workspace=$1 input=$2 seconds=$3 ulimits=$4 output_bytes=$5 memory_mib=$6 disk_kib=$7 command=$8
exec <"$input"
[[ $input == /dev/null ]] || rm -f "$input"
is_full() { set -- $(du -skc "$workspace" /tmp /dev/shm 2>/dev/null); ((${@: -2:1} > disk_kib)); }
watch_disk() {
  until sleep 0.1 >/dev/null && is_full; do :; done 2>/dev/null
  printf '\n[killed: its files took more than the limit on disk]\n'
}
was_full=
is_full && was_full=1 ulimits+=" -f 0"  # It may then read and delete, but not write.
group_of() { read -rd '' stat <"$1/stat"; set -- ${stat##*) }; group=$3; }
group_of /proc/$$
ours=$group seen=" $(echo /proc/[0-9]*) "
set -o pipefail
{
  timeout --verbose --signal=KILL "$seconds" bash -c \
    'exec 2>&1; mkdir -p "$1" && cd "$1" && ulimit $2 && exec bash -c -- "$3"' \
    bash "$workspace" "$ulimits" "$command" <&0 &
  job=$! watchers=
  { watch_memory "$memory_mib" "$seen/proc/$BASHPID "; kill -KILL -- -$job; } 2>/dev/null &
  watchers+=" $!"
  if [[ ! $was_full ]]; then
    { watch_disk; kill -KILL -- -$job; } 2>/dev/null &
    watchers+=" $!"
  fi
  wait $job
  status=$? found=1
  { kill $watchers; wait; } 2>/dev/null
  # Killing the command's process group would miss daemons, so whatever is new goes.
  while ((found)); do
    found=0
    for process in /proc/[0-9]*; do
      [[ $seen == *" $process "* ]] && continue
      seen+="$process " found=1
      group_of "$process"
      [[ $group == "$ours" ]] || kill -KILL "${process#/proc/}"
    done
  done 2>/dev/null
  exit "$status"
} | { head -c "$output_bytes" | base64 -w0; cat >/dev/null; }  # Drained, to spare it SIGPIPE.
"""
)
SUPERVISOR_PROCESSES = 9  # They count against the same user's limit.


class RemoteBackend:
    """`url` serves the API. `sandbox_url` serves commands and files, if that is another address."""

    def __init__(
        self,
        url: str,
        template: str = "base",
        api_key: str | None = None,
        sandbox_url: str | None = None,
    ):
        self.e2b = import_extra("e2b", "agents")
        self._url, self._template = url, template
        self._key = api_key or os.environ.get("E2B_API_KEY", "")
        sandbox_url = sandbox_url or url
        for address in (url, sandbox_url):
            require(
                re.fullmatch(r"https?://[^\s/:]\S*", address or ""),
                f"The sandbox service's URL is {address!r}; give one that starts with http:// or "
                "https://, such as http://127.0.0.1:8000.",
            )
        require(
            re.fullmatch(r"[!-~]+", self._key),
            "The sandbox service's key is missing or malformed; set E2B_API_KEY to it, without "
            "spaces. Any word will do for a service that checks no key.",
        )
        self._sdk = self.e2b.E2B(
            api_url=url, sandbox_url=sandbox_url, api_key=self._key, debug=False
        ).Sandbox
        self.lock = threading.Lock()
        self.sandboxes: set[RemoteSandbox] = set()
        self.snapshots: dict[str, int] = {}  # With the `initial_bytes` of each.

    def create(self, files: Mapping[str, bytes], limits: Limits) -> "RemoteSandbox":
        check_file_names(files)
        sandbox = self.restore(self._template, limits)  # To the service, both are templates.
        sandbox.initial_bytes = bytes_on_disk(files)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(sandbox.close)
            sandbox.check_template()
            for path, data in files.items():
                sandbox.place(path, data)
            on_failure.pop_all()
        return sandbox

    def restore(self, snapshot: str, limits: Limits) -> "RemoteSandbox":
        require(snapshot, "The name of the template or snapshot is empty; give one that exists.")
        with self.trying_to(f"start a sandbox from {snapshot!r}"):
            box = self._sdk.create(
                snapshot,
                timeout=_lease(limits),
                allow_internet_access=False,
                lifecycle={"on_timeout": "pause"},  # The default would kill it mid-episode.
            )
        return RemoteSandbox(self, box, limits, self.snapshots.get(snapshot, 0))

    def close(self) -> None:
        # The stack goes on past a failure, and runs backwards: sandboxes before their snapshots.
        with contextlib.ExitStack() as stack, self.lock:
            for snapshot in self.snapshots:
                stack.callback(self._delete, snapshot)
            for sandbox in self.sandboxes:
                stack.callback(sandbox.close)

    def _delete(self, snapshot: str) -> None:
        with self.trying_to("delete a snapshot"):
            self._sdk.delete_snapshot(snapshot)
        with self.lock:
            self.snapshots.pop(snapshot, None)

    @contextlib.contextmanager
    def trying_to(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The SDK's errors share no narrower base.
            mend = "Check that it runs there and has that template or sandbox, and read its log."
            if isinstance(error, self.e2b.AuthenticationException):
                mend = "Set E2B_API_KEY to a key that it accepts."
            # A service may quote the key back, so the original is not chained either.
            cause = f"{type(error).__name__}: {error}".replace(self._key, "<key>")
            raise SandboxError(
                f"The sandbox service at {self._url} could not {action} ({cause}). {mend}"
            ) from None


class RemoteSandbox:
    """Files move through commands, which have a time limit and no more rights than the user."""

    def __init__(self, backend: RemoteBackend, box: Any, limits: Limits, initial_bytes: int):
        self._backend, self._box, self._limits = backend, box, limits
        self.initial_bytes = initial_bytes  # Of the task's own files, which the limit leaves out.
        self._paused = self._closed = False
        with backend.lock:
            backend.sandboxes.add(self)

    def run(self, command: str, stdin: bytes | str = b"") -> Result:
        most = self._limits.output_bytes
        code, output, timed_out = self._execute(command, as_bytes(stdin), self._limits)
        return Result(code, output[:most].decode(errors="replace"), timed_out, len(output) > most)

    def read(self, path: str) -> bytes:
        most = self._limits.file_mib * MIB
        script = f"""size=$(stat -Lc %s -- "$path") || exit
            ((size <= {most})) || {{ echo 'it is over {self._limits.file_mib} MiB'; exit 1; }}
            cat <"$path" """
        return self._transfer("read", path, script)

    def write(self, path: str, data: bytes) -> None:
        if len(data) > self._limits.file_mib * MIB:
            raise FileError(f"Cannot write {path!r}: it is over {self._limits.file_mib} MiB")
        self._transfer("write", path, _writing(path), data)

    def place(self, path: str, data: bytes) -> None:
        """Writes one of the task's own files or empty folders, whatever its size."""
        script = _writing(path) + ' && chmod +x -- "$path"' * is_executable(data)
        self._transfer("write", path, 'mkdir -p -- "$path"' if path.endswith("/") else script, data)

    def pause(self) -> None:
        with self._awake("pause a sandbox"):
            self._box.pause()
        self._paused = True

    def resume(self) -> None:
        with self._awake("resume a sandbox", paused_too=True):
            self._paused = False

    def fork(self) -> "RemoteSandbox":
        with self._awake("fork a sandbox"):
            (box,) = self._box.fork(timeout=_lease(self._limits), count=1)
            if isinstance(box, Exception):
                raise box
        return RemoteSandbox(self._backend, box, self._limits, self.initial_bytes)

    def snapshot(self) -> str:
        with self._awake("take a snapshot"):
            snapshot = self._box.create_snapshot().snapshot_id
        with self._backend.lock:
            self._backend.snapshots[snapshot] = self.initial_bytes
        return snapshot

    def close(self) -> None:
        if not self._closed:
            with self._backend.trying_to("kill a sandbox"):
                self._box.kill()
            self._closed = True
            with self._backend.lock:
                self._backend.sandboxes.discard(self)

    def check_template(self) -> None:
        """Otherwise a missing tool would look like a failure of every command."""
        if self._execute("echo ready", b"", Limits()) != (0, b"ready\n", False):
            raise SandboxError(
                "The sandbox's template cannot run commands; use one with bash, coreutils 8.29 or "
                f"later, and a user who may make {WORKSPACE}."
            )

    @contextlib.contextmanager
    def _awake(self, action: str, paused_too: bool = False) -> Iterator[None]:
        if self._closed:
            raise SandboxError("The sandbox is closed; create or restore another.")
        if self._paused and not paused_too:
            raise SandboxError("The sandbox is paused; resume it first.")
        with self._backend.trying_to(action):
            # Renews the lease, and resumes a sandbox whose lease ran out.
            self._box.connect(timeout=_lease(self._limits))
            yield

    def _transfer(self, verb: str, path: str, script: str, data: bytes = b"") -> bytes:
        file_mib = max(self._limits.file_mib, math.ceil(len(data) / MIB))
        limits = Limits(seconds=GRACE_SECONDS, file_mib=file_mib, output_bytes=file_mib * MIB)
        guard = "[[ -f $path || ! -e $path ]] || { echo 'it is not a regular file'; exit 1; }"
        code, output, timed_out = self._execute(
            f"path={shlex.quote(str(path))}\n{guard}\n{script}", data, limits
        )
        if timed_out:  # A regular file of a bounded size is slow only if the service is.
            raise SandboxError(f"The sandbox service took too long to {verb} {path!r}.")
        if code or len(output) > limits.output_bytes:
            cause = output[-200:].decode(errors="replace").strip()
            raise FileError(f"Cannot {verb} {path!r}: {cause}")
        return output

    def _execute(self, command: str, stdin: bytes, limits: Limits) -> tuple[int, bytes, bool]:
        """The exit code, the output to one byte past its limit, and whether time ran out."""
        with self._awake("run a command"):
            if re.search("[\0\ud800-\udfff]", command) or len(command.encode()) > LONGEST_COMMAND:
                rule = f"A command must be UTF-8 with no NUL, and {LONGEST_COMMAND} bytes at most."
                return 126, rule.encode(), False
            source = "/dev/null"
            if stdin:  # As a file, since sending blocks on a command that does not read.
                source = f"/tmp/stdin-{uuid.uuid4().hex}"
                self._box.files.write(source, stdin, use_octet_stream=True)
            ulimits = f"{limits.ulimits} -u {limits.processes + SUPERVISOR_PROCESSES}"
            arguments = [WORKSPACE, source, limits.seconds, ulimits, limits.output_bytes + 1]
            arguments += [limits.memory_mib, (self.initial_bytes + self._limits.disk_bytes) // 1024]
            try:
                done = self._box.commands.run(
                    command,
                    shell=["/bin/bash", "-c", SUPERVISOR, "supervisor", *map(str, arguments)],
                    timeout=limits.seconds + GRACE_SECONDS,
                )
            except self._backend.e2b.CommandExitException as failed:
                done = failed
            # Only `timeout` writes this stream, so no exit code can pass for a timeout.
            return done.exit_code, base64.b64decode(done.stdout), "timeout: " in done.stderr


def _writing(path: str) -> str:
    return f'mkdir -p -- {shlex.quote(str(PurePosixPath(path).parent))} && cat >"$path"'


def _lease(limits: Limits) -> int:
    return max(LEASE_SECONDS, math.ceil(limits.seconds) + 2 * GRACE_SECONDS)
