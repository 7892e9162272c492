"""Runs a program under a deadline, and keeps a bounded part of what it prints."""

import os
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple

from k3jax.agents.sandboxes.folders import hand_over


class Finished(NamedTuple):
    exit_code: int
    head: bytes
    tail: bytes  # What came after `head`, or only its end.
    left_out: int  # The bytes between the two.
    timed_out: bool


def run_bounded(
    arguments: Sequence[str | bytes], stdin: bytes, seconds: float, most_bytes: int
) -> Finished:
    """It gets no environment and no terminal. At the deadline, its process group is killed."""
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
        hand_over(source.fileno(), writing)  # Or it could not open /dev/stdin and /dev/stderr.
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
