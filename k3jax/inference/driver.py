"""The loop that steps an engine on behalf of other threads. The server and RL both use it.

Every process of a job runs this loop. Requests arrive only at the first, which tells the others
what was submitted and what was cancelled. Their schedulers then decide alike, so nothing else need
be sent. While the engine is busy, an order takes effect a step after it was sent, on all of them.
"""

import collections
import itertools
import queue
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

from k3jax.inference.engine import Engine
from k3jax.inference.generation import Generation
from k3jax.parallel.hosts import is_first_host
from k3jax.parallel.messages import Channel, Delivery

IDLE_SECONDS = 0.2  # With nothing to do, the loop still looks for a signal this often.


class _Order(NamedTuple):
    ticket: int  # The name of one generation, which is the same on every process.
    generation: Generation | None  # What to submit, or None to cancel the ticket's.


class Driver:
    """Any thread may call `submit`, `cancel` and `wake`. They take effect inside `run`.

    Attributes:
        was_signalled: Whether `is_signalled` has held, on any process.
        last_step: When the loop last went round, by `time.monotonic`.
    """

    def __init__(self, engine: Engine):
        self.engine, self.channel = engine, Channel()
        self.was_signalled = False
        self.last_step = time.monotonic()
        self._orders: queue.SimpleQueue[_Order | None] = queue.SimpleQueue()
        self._posted = collections.deque[_Order]()  # Those that are on their way to all processes.
        self._tickets = itertools.count()
        # These are weak: the engine holds a generation until it ends, and nothing else need.
        self._ticket_of = weakref.WeakKeyDictionary[Generation, int]()
        self._submitted = weakref.WeakValueDictionary[int, Generation]()

    def submit(self, generation: Generation) -> None:
        """Takes the result of `engine.prepare`."""
        ticket = self._ticket_of[generation] = next(self._tickets)
        self._orders.put(_Order(ticket, generation))

    def cancel(self, generation: Generation) -> None:
        """Does nothing to one that has ended."""
        if not generation.finish_reason:
            self._orders.put(_Order(self._ticket_of[generation], None))

    def wake(self) -> None:
        """Makes an idle loop ask `is_over` at once."""
        self._orders.put(None)

    def run(
        self,
        on_progress: Callable[[list[Generation]], None],
        is_over: Callable[[], bool],
        is_signalled: Callable[[], bool] = lambda: False,
    ) -> None:
        """Steps the engine. Unfinished generations stay in it, and go on at the next call.

        Args:
            on_progress: Gets, after each step, the generations that have a new token or have ended.
            is_over: Is asked only on the first process. All return once it holds.
            is_signalled: Is asked on every process, and sets `was_signalled` on all of them.
        """
        while True:
            self.last_step = time.monotonic()
            is_idle = not (self.engine.is_busy or self._posted)
            orders = self._take_orders(wait=is_idle) if is_first_host() else []
            requests = [(ticket, each.request if each else None) for ticket, each in orders]
            self._posted += orders
            flags = is_signalled(), is_first_host() and is_over()
            deliveries = self.channel.post(requests or None, flags)
            if not self.engine.is_busy:  # There is no step for a wait to hold up.
                deliveries += self.channel.flush()
            if self._receive(deliveries):
                self._receive(self.channel.flush())
                return
            on_progress(self.engine.step())

    def cancel_all(self) -> None:
        """Drops all that was submitted. Every process calls this, and never during `run`."""
        self._take_orders(wait=False)
        for generation in list(self._submitted.values()):
            self.engine.cancel(generation)

    def _take_orders(self, wait: bool) -> list[_Order]:
        try:
            orders = [self._orders.get(wait, IDLE_SECONDS)]
        except queue.Empty:
            return []
        orders += [self._orders.get() for _ in range(self._orders.qsize())]
        return [order for order in orders if order is not None]

    def _receive(self, deliveries: list[Delivery]) -> bool:
        """Carries out their orders, and returns whether the loop is to end."""
        for requests, (was_signalled, _) in deliveries:
            self.was_signalled |= was_signalled
            for ticket, request in requests or ():
                if is_first_host():
                    self._carry_out(self._posted.popleft())
                else:
                    self._carry_out(
                        _Order(ticket, self.engine.prepare(request) if request else None)
                    )
        return any(delivery.flags[1] for delivery in deliveries)

    def _carry_out(self, order: _Order) -> None:
        if order.generation:
            self._submitted[order.ticket] = self.engine.submit(order.generation)
        elif generation := self._submitted.pop(order.ticket, None):
            self.engine.cancel(generation)
