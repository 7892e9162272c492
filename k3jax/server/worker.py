"""The loop that steps the engine, and its line to the thread that speaks HTTP.

Every process of a job runs this loop. The first tells the others what has arrived and what was
cancelled, and since their schedulers then decide alike, nothing else need be sent.
"""

import asyncio
import itertools
import queue
import time
from collections.abc import Callable, Iterable
from typing import Any

from k3jax.inference.engine import Engine
from k3jax.inference.generation import Generation
from k3jax.parallel.hosts import is_first_host
from k3jax.parallel.messages import Channel
from k3jax.server.errors import ApiError

IDLE_SECONDS = 0.2  # Between two looks for a signal.
STUCK_SECONDS = 300.0


def _set_all(events: Iterable[asyncio.Event]) -> None:
    for event in events:
        event.set()


class Worker:
    def __init__(self, engine: Engine):
        self.engine = engine
        self.failure: ApiError | None = None  # Why no request can go on.
        self.is_draining = False
        self._channel = Channel()
        self._orders: queue.SimpleQueue[tuple[int, Generation | None]] = queue.SimpleQueue()
        self._numbers = itertools.count()
        self._listeners: dict[Generation, tuple[int, asyncio.Event]] = {}  # HTTP's thread's.
        self._running: dict[int, Generation] = {}  # The loop's.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._last_step = time.monotonic()

    def check(self) -> None:
        """Raises unless a new request could be served."""
        if self.failure:
            raise ApiError(503, str(self.failure))
        if self.is_draining:
            raise ApiError(503, "The server is shutting down.")
        if time.monotonic() - self._last_step > STUCK_SECONDS:
            raise ApiError(503, f"The engine has been stuck for over {STUCK_SECONDS:.0f} s.")

    def submit(self, generation: Generation, changed: asyncio.Event) -> None:
        """From HTTP's thread. `changed` is set whenever there is more to read, or a `failure`."""
        self._loop, number = asyncio.get_running_loop(), next(self._numbers)
        self._listeners[generation] = number, changed
        self._orders.put((number, generation))

    def release(self, generation: Generation) -> None:
        """From HTTP's thread. It is cancelled if it has not ended."""
        if listener := self._listeners.pop(generation, None):
            self._orders.put((listener[0], None))

    def fail(self, failure: ApiError) -> None:
        self.failure = self.failure or failure
        self._wake(list(self._listeners))

    def run(self, is_signalled: Callable[[], bool], is_over: Callable[[], bool]) -> None:
        """Steps until the first process `is_over`. A signal to any process starts the drain."""
        while True:
            self._last_step = time.monotonic()
            orders = self._take_orders() if is_first_host() else []
            requests = [(number, each and each.request) for number, each in orders]
            flags = is_signalled(), is_first_host() and is_over()
            # On most steps nothing has come, and None costs no transfer.
            shared, (was_signalled, has_ended) = self._channel.share(requests or None, flags)
            self.is_draining |= was_signalled
            if has_ended:
                return
            if not is_first_host():
                orders = [(number, x and self.engine.prepare(x)) for number, x in shared or ()]
            for number, generation in orders:
                if generation:
                    self._running[number] = self.engine.submit(generation)
                else:
                    self.engine.cancel(self._running.pop(number))
            self._wake(self.engine.step())

    def _take_orders(self) -> list[Any]:
        try:
            orders = [self._orders.get(not self.engine.is_busy, IDLE_SECONDS)]
        except queue.Empty:
            return []
        return orders + [self._orders.get() for _ in range(self._orders.qsize())]

    def _wake(self, generations: list[Generation]) -> None:
        events = [found[1] for each in generations if (found := self._listeners.get(each))]
        if events and self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(_set_all, events)
