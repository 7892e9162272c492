"""Runs a program under a deadline, and keeps a bounded part of what it prints."""

import os
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple

from k3jax.agents.sandboxes.protocol import SandboxError

NOBODY = 65534  # Whom root's sandboxes run as.


class Finished(NamedTuple):
    exit_code: int
    head: bytes
    tail: bytes  # What came after `head`, or only its end.
    left_out: int  # The bytes between the two.
    timed_out: bool

    @property
    def cause(self) -> str:
        """Why it failed, as far as it said."""
        said = (self.head + self.tail).decode(errors="replace").strip()[-200:]
        return said or ("it took too long" if self.timed_out else f"exit code {self.exit_code}")


def run_bounded(
    arguments: Sequence[str | bytes], stdin: bytes, seconds: float, most_bytes: int
) -> Finished:
    """It gets no environment and no terminal. At the deadline, its process group is killed."""
    try:
        return _run(arguments, stdin, seconds, most_bytes)
    except OSError as error:
        raise SandboxError(
            f"The host cannot start a sandbox's command ({error}); run fewer episodes at once."
        ) from error


def _run(
    arguments: Sequence[str | bytes], stdin: bytes, seconds: float, most_bytes: int
) -> Finished:
    deadline, half = time.monotonic() + seconds, most_bytes // 2
    head, tail, total = bytearray(), bytearray(), 0
    reading, writing = os.pipe()
    with (
        open(reading, "rb", buffering=0) as output,
        open(writing, "wb") as sink,
        tempfile.TemporaryFile() as source,
        selectors.DefaultSelector() as selector,
    ):
        source.write(stdin)
        source.seek(0)
        if os.geteuid() == 0:  # Or it could not open /dev/stdin and /dev/stderr.
            os.chown(source.fileno(), NOBODY, NOBODY)
            os.chown(writing, NOBODY, NOBODY)
        with subprocess.Popen(
            arguments, stdin=source, stdout=sink, stderr=sink, env={}, start_new_session=True
        ) as process:
            has_ended = False
            try:
                sink.close()
                selector.register(output, selectors.EVENT_READ)
                while (left := deadline - time.monotonic()) > 0 and selector.select(left):
                    if not (block := output.read(2**16)):
                        has_ended = True
                        break
                    room, total = most_bytes - half - len(head), total + len(block)
                    head += block[:room]
                    tail += block[room:]
                    del tail[: max(len(tail) - half, 0)]
            finally:
                if not has_ended:
                    os.killpg(process.pid, signal.SIGKILL)
    left_out = total - len(head) - len(tail)
    return Finished(process.returncode, bytes(head), bytes(tail), left_out, not has_ended)
