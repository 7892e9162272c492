"""Who may connect, and for how long they may say nothing."""

import asyncio
import ipaddress
import socket

from uvicorn.protocols.http.h11_impl import H11Protocol

from k3jax.errors import UserError, require
from k3jax.server.config import ServerConfig

SILENT_SECONDS = 60  # A client that neither sends nor reads for this long is dropped.


def bind(host: str, port: int, config: ServerConfig) -> socket.socket:
    """Takes the port before the weights are read. Clients are refused until `serve` listens."""
    require(0 <= port < 2**16, f"--port must be from 0 to 65535, not {port}.")
    # Only if the protocol is named does asyncio send each small chunk at once.
    kind = (
        socket.AF_INET6 if ":" in host else socket.AF_INET,
        socket.SOCK_STREAM,
        socket.IPPROTO_TCP,
    )
    try:
        address = socket.getaddrinfo(host or None, port, *kind, socket.AI_PASSIVE)[0][-1]
        require(
            config.api_keys or config.allow_no_key or ipaddress.ip_address(address[0]).is_loopback,
            f"With --host={host}, anyone who can reach this machine could use the model; set "
            "K3JAX_API_KEY, or give --allow_no_key if something else guards the port.",
        )
        listener = socket.socket(*kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}:{port} ({error.strerror}); give another --port or --host."
        ) from None
    return listener


class ImpatientProtocol(H11Protocol):
    """Closes a connection whose request's headers are late. Uvicorn would wait for ever."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time_headers()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_timer()

    def _time_headers(self) -> None:
        """A trickle of bytes does not start the time again."""
        if self.cycle is not None and not self.cycle.response_complete:
            self._stop_timer()
        elif not self._timer:
            self._timer = self.loop.call_later(SILENT_SECONDS, self.transport.close)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
