"""Threads that do not keep the program from ending, as a pool's would after Ctrl-C."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future


def in_thread[T](function: Callable[[], T], turns: threading.Semaphore | None = None) -> Future[T]:
    """With `turns`, it waits for one before it begins."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            with turns or contextlib.nullcontext():
                future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
