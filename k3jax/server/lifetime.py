"""Starts and stops the server. The engine has the main thread, and HTTP another."""

import logging
import math
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

import uvicorn

from k3jax.inference.driver import IDLE_SECONDS
from k3jax.server.app import make_app
from k3jax.server.config import Served
from k3jax.server.connections import ImpatientProtocol
from k3jax.server.errors import ApiError
from k3jax.server.exchange import Service
from k3jax.server.worker import Worker

_LAST_WORDS_SECONDS = 2  # For the errors of requests that outlast the drain to be sent.


def http_server(service: Service) -> uvicorn.Server:
    options = uvicorn.Config(
        make_app(service),
        http=ImpatientProtocol,
        log_level="warning",
        lifespan="off",
        # Longer than clients keep an idle connection, or they may send into one that is closing.
        timeout_keep_alive=75,
    )
    return uvicorn.Server(options)


def serve(
    worker: Worker, served: Served, listener: socket.socket | None, on_ready: Callable[[], None]
) -> bool:
    """Returns, after a signal, whether the engine was still alive. Only one process listens."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    # Each of the engine's calls to a device gives up the GIL, and must not wait long for it again.
    sys.setswitchinterval(0.001)
    http, thread, deadline = None, None, math.inf
    if listener:
        service = Service(worker, served)
        http = http_server(service)
        listener.listen(http.config.backlog)
        thread = threading.Thread(target=http.run, args=([listener],), daemon=True)
        thread.start()
        on_ready()

    def is_over() -> bool:
        nonlocal deadline
        assert http and thread
        if worker.is_draining and not http.should_exit:
            print("Finishing the requests in flight. Another signal stops at once.", flush=True)
            http.should_exit, deadline = True, time.monotonic() + served.config.drain_seconds
        return not thread.is_alive() or len(signals) > 1 or time.monotonic() > deadline

    is_alive = True
    try:
        worker.run(is_over, is_signalled=lambda: bool(signals))
    except Exception:
        logging.getLogger(__name__).exception("The engine has died. Restart the server.")
        worker.fail(ApiError(500, "The engine has died; the server's log has the cause."))
        is_alive = False
        while listener and not signals:  # So that /health can say so.
            time.sleep(IDLE_SECONDS)
    worker.fail(ApiError(503, "The server shut down before this request had finished."))
    if http and thread:
        http.should_exit = True
        thread.join(_LAST_WORDS_SECONDS)
        # Or Python would work through their queues before it exits.
        for pool in (service.quick_threads, service.slow_threads):
            pool.shutdown(wait=False, cancel_futures=True)
    return is_alive
