"""The server's side of the engine's driver: its health, and waking the requests that wait on it."""

import asyncio
import time
from collections.abc import Callable, Iterable

from k3jax.inference.driver import Driver
from k3jax.inference.engine import Engine
from k3jax.inference.generation import Generation
from k3jax.server.errors import ApiError

STUCK_SECONDS = 300.0


def _set_all(events: Iterable[asyncio.Event]) -> None:
    for event in events:
        event.set()


class Worker:
    def __init__(self, engine: Engine):
        self.engine, self._driver = engine, Driver(engine)
        self.failure: ApiError | None = None  # Why no request can go on.
        self._listeners: dict[Generation, asyncio.Event] = {}  # Only the HTTP thread changes this.
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def is_draining(self) -> bool:
        """After a signal to any process, requests in flight finish and new ones are refused."""
        return self._driver.was_signalled

    def check(self) -> None:
        """Raises unless a new request could be served."""
        if self.failure:
            raise ApiError(503, str(self.failure))
        if self.is_draining:
            raise ApiError(503, "The server is shutting down.")
        if time.monotonic() - self._driver.last_step > STUCK_SECONDS:
            raise ApiError(503, f"The engine has been stuck for over {STUCK_SECONDS:.0f} s.")

    def submit(self, generation: Generation, changed: asyncio.Event) -> None:
        """From the HTTP thread. `changed` is set whenever there is more to read, or a `failure`."""
        self._loop = asyncio.get_running_loop()
        self._listeners[generation] = changed
        self._driver.submit(generation)

    def release(self, generation: Generation) -> None:
        """From the HTTP thread. It is cancelled if it has not ended."""
        if self._listeners.pop(generation, None):
            self._driver.cancel(generation)

    def fail(self, failure: ApiError) -> None:
        self.failure = self.failure or failure
        self._wake(list(self._listeners))

    def run(self, is_over: Callable[[], bool], is_signalled: Callable[[], bool]) -> None:
        self._driver.run(self._wake, is_over, is_signalled)

    def _wake(self, generations: list[Generation]) -> None:
        """A whole step's events go to the HTTP thread in one call."""
        events = [event for each in generations if (event := self._listeners.get(each))]
        if events and self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(_set_all, events)
