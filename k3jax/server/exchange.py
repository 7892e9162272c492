"""One request's life, from its body's first byte to its response's last."""

import asyncio
import concurrent.futures
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from k3jax.server import connections
from k3jax.server.admission import Admission
from k3jax.server.answers import Answer
from k3jax.server.config import Served
from k3jax.server.errors import ApiError
from k3jax.server.fields import Json, parse_body
from k3jax.server.metrics import Metrics
from k3jax.server.worker import Worker

SMALL_BODY = 2**14  # In bytes.
MOST_LARGE_BODIES = 16  # Of the largest size, in memory at once.
CLIENT_LEFT = 499
HEARTBEAT_SECONDS = 10  # Agents give up on a stream that is silent, as it is in a long prefill.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """All in ASCII, since a client's text may hold a surrogate that UTF-8 cannot."""
    return Response(json.dumps(body), status, headers, "application/json")


def error_response(error: ApiError, request: Scope) -> Response:
    return json_response(error.body_for(request), error.status, error.headers)


class Service:
    """What all requests share."""

    def __init__(self, worker: Worker, served: Served):
        self.worker, self.served = worker, served
        self.admission = Admission(served.config)
        self.metrics = Metrics(worker.engine, self.admission)
        # Large bodies and grammars have threads of their own, so as not to hold up the others.
        self.quick_threads = concurrent.futures.ThreadPoolExecutor(4)
        self.slow_threads = concurrent.futures.ThreadPoolExecutor(2)
        self.body_bytes = 0


class Exchange(Response):
    """Reads the request, runs it and sends the reply, so that however it ends, all is freed."""

    def __init__(self, service: Service, route: Callable[[Json, Served], Answer | Json]):
        super().__init__()
        self._service, self._route, self._arrival = service, route, time.monotonic()
        self._is_large = False
        self._streamed: Answer | None = None  # Once its stream has begun.
        self._left: asyncio.Future[Message] | None = None  # Done once the client has gone.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def timely(message: Message) -> None:
            async with asyncio.timeout(connections.SILENT_SECONDS):
                await send(message)

        self._send, status = timely, 200
        try:
            try:
                response = await self._serve(scope, receive)
            except (ConnectionError, TimeoutError):
                raise
            except Exception as error:
                failure = ApiError.of(error)
                status, response = failure.status, error_response(failure, scope)
                if self._streamed:
                    response = None
                    await self._send_events(self._streamed.ending(failure), is_last=True)
            if response:
                await response(scope, receive, timely)
        except (ConnectionError, TimeoutError):
            status = CLIENT_LEFT
        finally:
            if self._left:
                self._left.cancel()
        self._service.metrics.responses.labels(status).inc()

    async def _serve(self, scope: Scope, receive: Receive) -> Response | None:
        service, worker = self._service, self._service.worker
        worker.check()
        served = service.served._replace(client=scope["state"]["client"])
        async with self._body(scope, receive) as data:
            left = self._left = asyncio.ensure_future(receive())  # Only a disconnect can come.
            answer = await self._in_thread(lambda: self._route(parse_body(data, served), served))
        if isinstance(answer, dict):
            return await self._in_thread(lambda: json_response(answer))
        with service.admission.hold(answer.requests) as requests:
            prepared = await self._in_thread(
                lambda: list(map(worker.engine.prepare, requests)), bool(requests[0].grammar)
            )
            answer.follow(prepared)
            changed = asyncio.Event()
            left.add_done_callback(lambda _: changed.set())
            try:
                for generation in prepared:
                    worker.submit(generation, changed)
                await self._follow(answer, changed, left)
            finally:
                for generation in prepared:
                    worker.release(generation)
                service.metrics.count_tokens(answer)
        if not answer.stream:
            return await self._in_thread(lambda: json_response(answer.whole()))
        await self._send_events(answer.ending(None), is_last=True)
        return None

    async def _follow(
        self, answer: Answer, changed: asyncio.Event, left: asyncio.Future[Message]
    ) -> None:
        worker, is_first = self._service.worker, True
        if answer.stream:
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            )
            self._streamed = answer
        beat_at = time.monotonic() + HEARTBEAT_SECONDS
        while not answer.is_done:
            if worker.failure:
                raise worker.failure
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await changed.wait()
            has_news = changed.is_set()
            changed.clear()
            if left.done():
                raise ConnectionError
            if is_first and has_news and not worker.failure:
                is_first = False
                self._service.metrics.first_token.observe(time.monotonic() - self._arrival)
            events = answer.advance()
            for choice in answer.choices:
                if choice.finish_reason:  # Perhaps by a stop string, which the engine does not see.
                    worker.release(choice.generation)
            if answer.stream and not events and time.monotonic() >= beat_at:
                events = answer.heartbeat()
            if events:
                await self._send_events(events)
                beat_at = time.monotonic() + HEARTBEAT_SECONDS

    async def _send_events(self, events: str, is_last: bool = False) -> None:
        data = events.encode()
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def _in_thread[T](self, function: Callable[[], T], is_costly: bool = False) -> T:
        """Work that is still queued when its client leaves is never done."""
        assert self._left
        is_slow = self._is_large or is_costly
        threads = self._service.slow_threads if is_slow else self._service.quick_threads
        work = asyncio.get_running_loop().run_in_executor(threads, function)
        either: list[asyncio.Future[Any]] = [work, self._left]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if work.cancel():
            raise ConnectionError
        return work.result()

    @contextlib.asynccontextmanager
    async def _body(self, scope: Scope, receive: Receive) -> AsyncIterator[bytes]:
        service, parts, size, has_more = self._service, [], 0, True
        most = service.served.most_body_bytes
        stated = int(dict(scope["headers"]).get(b"content-length", 0))
        try:
            while True:
                if max(stated, size) > most:
                    raise ApiError(413, f"The body is larger than the limit of {most:,} bytes.")
                self._is_large = size > SMALL_BODY
                if self._is_large and service.body_bytes > MOST_LARGE_BODIES * most:
                    raise ApiError(429, "The server is reading too many requests; try again soon.")
                if not has_more:
                    break
                try:
                    async with asyncio.timeout(connections.SILENT_SECONDS):
                        message = await receive()
                except TimeoutError:
                    raise ApiError(
                        408, "The rest of the body did not come; send it again."
                    ) from None
                if message["type"] == "http.disconnect":
                    raise ConnectionError
                parts.append(message.get("body", b""))
                size, has_more = size + len(parts[-1]), message.get("more_body", False)
                service.body_bytes += len(parts[-1])
            yield b"".join(parts)
        finally:
            service.body_bytes -= size
