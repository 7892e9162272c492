"""Who may connect, and silent clients. The HTTP server runs here, with no engine behind it."""

import http.client
import socket
import threading
import types

import pytest

from k3jax.errors import UserError
from k3jax.server import connections
from k3jax.server.config import Served, ServerConfig
from k3jax.server.exchange import Service
from k3jax.server.lifetime import http_server

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def address():
    config = ServerConfig(long_prompt=16, short_budget=16, long_budget=16)
    worker = types.SimpleNamespace(engine=types.SimpleNamespace(replicas=[]), check=lambda: None)
    server = http_server(Service(worker, Served(("toy",), None, (), True, 16, config)))
    with pytest.MonkeyPatch.context() as patch, connections.bind("127.0.0.1", 0, config) as port:
        patch.setattr(connections, "SILENT_SECONDS", 0.2)
        port.listen()
        thread = threading.Thread(target=server.run, args=([port],), daemon=True)
        thread.start()
        yield port.getsockname()
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize(
    ("sent", "status"),
    [(b"", b""), (HEAD, b""), (HEAD + b"Content-Length: 9\r\n\r\n{", b"HTTP/1.1 408")],
)
def test_a_silent_client_is_dropped(address, sent, status):
    with socket.create_connection(address, timeout=30) as client, client.makefile("rb") as reply:
        client.sendall(sent)
        assert reply.read()[:12] == status


def test_so_is_one_that_stalls_in_its_second_request(address):
    client = http.client.HTTPConnection(*address, timeout=30)
    client.request("GET", "/health")
    assert b"ok" in client.getresponse().read()
    client.sock.sendall(HEAD)
    assert client.sock.recv(1) == b""
    client.close()


@pytest.mark.parametrize("host", ["0.0.0.0", ""])
def test_listening_beyond_loopback_takes_a_key_or_the_flag(monkeypatch, host):
    bound = []
    monkeypatch.setattr(socket.socket, "bind", lambda _, address: bound.append(address))
    with pytest.raises(UserError, match="--allow_no_key"):
        connections.bind(host, 0, ServerConfig())
    assert not bound
    for config in (ServerConfig(api_keys=("key",)), ServerConfig(allow_no_key=True)):
        connections.bind(host, 0, config).close()
    assert bound == [("0.0.0.0", 0)] * 2
