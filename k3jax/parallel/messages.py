"""Bytes from the first process to all the others. The rules of `hosts.py` hold here too."""

import pickle

import jax
import numpy as np

from k3jax.parallel.hosts import from_every_host, from_first_host, is_first_host

FRAME_BYTES = 2**16  # Fixed, so that no message needs a new program.


class Channel:
    """Making one compiles all that it will need."""

    def __init__(self) -> None:
        self.has_peers = jax.process_count() > 1
        if self.has_peers:
            self.share(b"\0", [False, False])

    def share(self, data: bytes, flags: list[bool]) -> tuple[bytes, list[bool]]:
        """Returns the first process's `data`, and whether each of two `flags` is set on any."""
        headers = from_every_host(np.array([len(data), *flags], np.int32))
        length, frames = int(headers[0, 0]), []
        for start in range(0, length, FRAME_BYTES):
            frame = data[start : start + FRAME_BYTES].ljust(FRAME_BYTES)
            frames.append(from_first_host(np.frombuffer(frame, np.int32)).tobytes())
        return b"".join(frames)[:length], headers[:, 1:].any(0).tolist()

    def from_first[T](self, value: T) -> T:
        """Pickles pass only between this job's own processes, over their devices' links."""
        if not self.has_peers:
            return value
        data = pickle.dumps(value) if is_first_host() else b""
        return pickle.loads(self.share(data, [False, False])[0])
