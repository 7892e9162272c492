"""Requests to an OpenAI-compatible API, which wait for a busy server and outlast its hiccups."""

import contextlib
import itertools
import json
import logging
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from k3jax.errors import UserError, require
from k3jax.extras import import_extra

log = logging.getLogger(__name__)

RETRY_SECONDS = (0.5, 1.0, 2.0, 4.0)  # The pauses after failures that may pass.
BUSY_SECONDS = 600.0  # How long a server may turn all our requests away.
CONNECT_SECONDS = 10.0
LONGEST_PAUSE = 60.0
_SERVED_AFTER_SECONDS = 5.0  # A request that has not been turned away by then was taken.
_OUT_OF_CREDIT = {"insufficient_quota", "exceeded_current_quota_error"}  # OpenAI's and Moonshot's.


class ApiFailure(UserError):
    """`status` is None if no answer came. `said` is the server's text, with its error code."""

    def __init__(self, url: str, status: int | None, said: str):
        super().__init__(
            f"The request to {url} failed ({said[:300]}); check that the server is up, that the "
            "URL ends as its API does, often in /v1, and the model's name and the key."
        )
        self.status, self.said = status, said


class ApiClient:
    """No key or account is sent but `api_key`: those in the environment may be another host's.

    The SDK's own retries are off. They count a busy server's refusals as failures, and ask again
    for a reply that is merely slow.
    """

    def __init__(self, url: str, api_key: str | None):
        require(
            url.startswith(("http://", "https://")),
            f"An endpoint must be a URL like http://localhost:8000/v1, not {url!r}.",
        )
        require(
            not api_key or re.fullmatch(r"[!-~]+( [!-~]+)*", api_key),
            f"The key for {url} has a line break, a stray space or a character beyond ASCII.",
        )
        self._openai, self._url, self._key = import_extra("openai", "agents"), url, api_key
        custom = re.findall(r"^\s*(\S+?)\s*:", os.environ.get("OPENAI_CUSTOM_HEADERS", ""), re.M)
        unsent = ["OpenAI-Organization", "OpenAI-Project", *custom]
        headers = {x: self._openai.omit for x in unsent if x.lower() != "authorization"}
        headers["Authorization"] = f"Bearer {api_key or 'none'}"
        self._sdk = self._openai.OpenAI(
            base_url=url, api_key=api_key or "none", max_retries=0, default_headers=headers
        )
        self._lock = threading.Lock()
        self._sent_at: list[float] = []  # Of the requests in flight.
        self._served_at = 0.0
        self._has_said_busy = False

    def models(self) -> Any:
        return self._request(self._sdk.models.list, seconds=30)

    def complete(self, request: dict[str, Any], seconds: float) -> Any:
        return self._request(self._sdk.chat.completions.create, seconds, **request)

    def _request(self, method: Callable[..., Any], seconds: float, **fields: Any) -> Any:
        timeout = self._openai.Timeout(seconds, connect=CONNECT_SECONDS)
        pauses, refusals, begun = iter(RETRY_SECONDS), itertools.count(), time.monotonic()
        while True:
            sent = time.monotonic()
            try:
                with self._in_flight(sent):
                    return method(**fields, timeout=timeout)
            except (self._openai.APIError, ValueError) as error:
                is_garbled = isinstance(error, json.JSONDecodeError)
                status, pause = getattr(error, "status_code", 200 if is_garbled else None), None
                if status == 429:
                    pause = self._pause_while_busy(error, begun, next(refusals))
                elif self._may_pass(error) and time.monotonic() - sent < seconds:
                    pause = next(pauses, None)
                if pause is None:  # Not chained, since a server may quote the key back.
                    said = ", ".join(map(str, filter(None, [error, getattr(error, "code", None)])))
                    raise ApiFailure(self._url, status, self._without_key(said)) from None
            time.sleep(pause * random.uniform(1, 1.25))

    @contextlib.contextmanager
    def _in_flight(self, sent: float) -> Iterator[None]:
        with self._lock:
            self._sent_at.append(sent)
        try:
            yield
            self._served_at = time.monotonic()
        finally:
            with self._lock:
                self._sent_at.remove(sent)

    def _may_pass(self, error: Exception) -> bool:
        status = getattr(error, "status_code", 0)
        is_passing = status in (408, 409) or (status >= 500 and status != 501)
        return is_passing or isinstance(error, self._openai.APIConnectionError)

    def _pause_while_busy(self, error: Any, begun: float, refusals: int) -> float | None:
        """A request waits its turn for as long as the server is seen to work on others of ours."""
        now = time.monotonic()
        with self._lock:
            if any(sent < now - _SERVED_AFTER_SECONDS for sent in self._sent_at):
                self._served_at = now
        is_hopeless = _OUT_OF_CREDIT & {str(error.code), str(error.type)}
        if is_hopeless or now - max(begun, self._served_at) > BUSY_SECONDS:
            return None
        if not self._has_said_busy:
            self._has_said_busy = True
            log.warning("%s is busy, so requests wait their turn.", self._url)
        with contextlib.suppress(ValueError):  # It may be missing, or a date.
            if (asked := float(error.response.headers.get("retry-after", ""))) > 0:
                return min(asked, LONGEST_PAUSE)
        return RETRY_SECONDS[min(refusals, len(RETRY_SECONDS) - 1)]

    def _without_key(self, text: str) -> str:
        """A key of a few letters is no secret, and would match words of the text."""
        return text.replace(self._key, "<key>") if self._key and len(self._key) >= 8 else text
