"""Values from the first process to all the others. The rules of `hosts.py` hold here too."""

import pickle
from typing import cast

import jax
import numpy as np

from k3jax.parallel.hosts import from_every_host, from_first_host, is_first_host

FRAME_BYTES = 2**16  # Fixed, so that no message needs a new program.


class Channel:
    """Making one compiles all that it will need."""

    def __init__(self) -> None:
        self.share("warm-up")

    def share[T](self, value: T, flags: tuple[bool, bool] = (False, False)) -> tuple[T, list[bool]]:
        """Returns the first process's `value`, and whether each of the `flags` is set on any.

        Pickles pass only between this job's own processes, over their devices' links.
        """
        if jax.process_count() == 1:
            return value, list(flags)
        data = pickle.dumps(value) if is_first_host() and value is not None else b""
        headers = from_every_host(np.array([len(data), *flags], np.int32))
        frames = []
        for start in range(0, headers[0, 0], FRAME_BYTES):
            frame = data[start : start + FRAME_BYTES].ljust(FRAME_BYTES)
            frames.append(from_first_host(np.frombuffer(frame, np.int32)).tobytes())
        shared = pickle.loads(b"".join(frames)) if frames else None
        return cast(T, shared), headers[:, 1:].any(0).tolist()
