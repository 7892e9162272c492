"""Errors as clients get them."""

from typing import Any

_TYPES = {
    401: "invalid_authentication_error",
    403: "permission_denied_error",
    404: "resource_not_found_error",
    429: "engine_overloaded_error",
    500: "server_error",
    503: "server_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class ApiError(Exception):
    """A UserError that reaches the server becomes one of these, with a status of 400."""

    def __init__(self, status: int, message: str, code: str | None = None):
        super().__init__(message)
        self.status, self.code = status, code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"type": kind, "message": str(self), "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})
