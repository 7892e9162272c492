"""Puts off SIGTERM and Ctrl-C until the trainer has saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import numpy as np

from k3jax.parallel.hosts import from_every_host


@contextlib.contextmanager
def deferred_stop() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether a signal has come to any process of the job.

    The signal is acted on when the block is left. A second Ctrl-C acts at once. SIGTERM exits
    with the usual status, 143, so that a scheduler does not take a stopped job for a finished one.
    """
    received: list[int] = []

    def remember(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def has_come() -> bool:
        anywhere = from_every_host(np.array(max(received, default=0), np.int32)).max()
        if anywhere and anywhere not in received:
            received.append(int(anywhere))
        # One that came during the exchange waits for the next, so that all stop at the same step.
        return bool(anywhere)

    # Python lets only the main thread handle signals.
    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if main else ()
    previous = {number: signal.signal(number, remember) for number in numbers}
    try:
        yield has_come
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if signal.SIGTERM in received:
        raise SystemExit(128 + signal.SIGTERM)
    if received:
        raise KeyboardInterrupt
