"""Puts off SIGTERM and Ctrl-C until the trainer has saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def deferred_stop() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether a signal has come, and acts on the signal on leaving.

    A second Ctrl-C acts at once. SIGTERM exits with the usual status, 143, so that a scheduler does
    not take a pre-empted job for a finished one.
    """
    received: list[int] = []

    def remember(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    # Python lets only the main thread handle signals.
    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if main else ()
    previous = {number: signal.signal(number, remember) for number in numbers}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if signal.SIGTERM in received:
        raise SystemExit(128 + signal.SIGTERM)
    if received:
        raise KeyboardInterrupt
