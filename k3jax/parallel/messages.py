"""Values from the first process to all the others. The rules of `hosts.py` hold here too.

Pickles pass only between this job's own processes, over their devices' links.
"""

import pickle
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array

from k3jax.parallel.hosts import finish_from_every_host, is_first_host, start_from_every_host

# The sizes are fixed, so that no message needs a new program. Every round has a small frame.
SMALL_FRAME, LARGE_FRAME = 2**13, 2**17
_HEADER = 3  # Words: the message's length, and two flags.


class Delivery(NamedTuple):
    value: Any  # The first process's.
    flags: list[bool]  # Whether each was set on any process.


class Channel:
    """Every process calls `post` once a round, and gets the same deliveries in the same rounds.

    A transfer runs on the devices, behind the work that they have. So it is launched in one round
    and read in the next, and waits for nothing that was launched after it. What does not fit the
    small frame follows in large ones, a round later. Making a channel compiles all that it needs.
    """

    def __init__(self) -> None:
        self._small: tuple[Array, bytes] | None = None  # On its way, and the whole of its message.
        self._large: tuple[bytes, list[Array], list[bool]] | None = None  # After their start.
        self.share(bytes(SMALL_FRAME))

    def post(self, value: Any, flags: tuple[bool, bool] = (False, False)) -> list[Delivery]:
        """Returns what has arrived, in the order it was posted. In one process, that is `value`."""
        if jax.process_count() == 1:
            return [Delivery(value, list(flags))]
        arrived = self._advance()
        data = pickle.dumps(value) if is_first_host() and value is not None else b""
        header = np.array([len(data), *flags], np.int32)
        frame = np.concatenate([header, _words(data[:SMALL_FRAME], SMALL_FRAME)])
        self._small = start_from_every_host(frame), data
        return arrived

    def flush(self) -> list[Delivery]:
        """Waits for all that is on its way."""
        return self._advance() + self._advance()

    def share[T](self, value: T) -> T:
        """Returns the first process's `value`. Nothing else may be on its way."""
        [delivery] = self.post(value) + self.flush()
        return cast(T, delivery.value)

    def _advance(self) -> list[Delivery]:
        arrived = []
        if self._large:
            (start, frames, flags), self._large = self._large, None
            rest = b"".join(finish_from_every_host(frame)[0].tobytes() for frame in frames)
            arrived.append(Delivery(pickle.loads(start + rest), flags))
        if self._small:
            (gathered, data), self._small = self._small, None
            every = finish_from_every_host(gathered)
            length, start = every[0, 0], every[0, _HEADER:].tobytes()
            flags = every[:, 1:_HEADER].any(0).tolist()
            pieces = (data[i : i + LARGE_FRAME] for i in range(SMALL_FRAME, length, LARGE_FRAME))
            if frames := [start_from_every_host(_words(x, LARGE_FRAME)) for x in pieces]:
                self._large = start, frames, flags
            else:
                arrived.append(Delivery(pickle.loads(start) if length else None, flags))
        return arrived


def _words(data: bytes, size: int) -> np.ndarray:
    return np.frombuffer(data.ljust(size), np.int32)
