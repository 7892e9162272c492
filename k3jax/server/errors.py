"""Errors as clients get them, in OpenAI's form or in Anthropic's."""

import logging
from typing import Any

from starlette.types import Scope

from k3jax.errors import UserError
from k3jax.inference.requests import ContextExceeded

_TYPES = {  # Moonshot's, and Anthropic's.
    401: ("invalid_authentication_error", "authentication_error"),
    403: ("permission_denied_error", "permission_error"),
    404: ("resource_not_found_error", "not_found_error"),
    408: ("invalid_request_error", "timeout_error"),
    413: ("invalid_request_error", "request_too_large"),
    429: ("engine_overloaded_error", "rate_limit_error"),
    500: ("server_error", "api_error"),
    503: ("server_error", "overloaded_error"),
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class ApiError(Exception):
    """A UserError that reaches the server becomes one of these, with a status of 400."""

    def __init__(self, status: int, message: str, overflow: ContextExceeded | None = None):
        super().__init__(message)
        self.status, self._overflow = status, overflow
        self._kinds = _TYPES.get(status, ("invalid_request_error",) * 2)

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, UserError):
            return cls(400, str(error), error if isinstance(error, ContextExceeded) else None)
        logging.getLogger(__name__).error("A request failed.", exc_info=error)
        return cls(500, "The server failed on this request; its log has the cause.")

    @property
    def body(self) -> dict[str, Any]:
        code = "context_length_exceeded" if self._overflow else None
        return {"error": {"type": self._kinds[0], "message": str(self), "code": code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        message = str(self)
        if full := self._overflow:  # Anthropic's clients compact their history at these words.
            sizes = f": {full.length} tokens > {full.context} maximum" if full.length else ""
            message = f"prompt is too long{sizes}. {message}"
        return {"type": "error", "error": {"type": self._kinds[1], "message": message}}

    def body_for(self, request: Scope) -> dict[str, Any]:
        """Anthropic's clients also call routes that the protocols share, such as /v1/models."""
        is_anthropic = request["path"].startswith("/v1/messages") or (
            request["method"] == "GET" and b"anthropic-version" in dict(request["headers"])
        )
        return self.anthropic_body if is_anthropic else self.body

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})
