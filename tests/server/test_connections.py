"""Who may connect, and silent clients. The HTTP server runs here, with no engine behind it."""

import http.client
import itertools
import json
import socket
import threading
import types

import pytest

from k3jax.errors import UserError
from k3jax.server import connections, exchange
from k3jax.server.config import Served, ServerConfig
from k3jax.server.exchange import Service
from k3jax.server.lifetime import http_server
from tests.server.clients import HI
from tests.server.test_requests import BYTES

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"


class IdleWorker:
    """It takes requests, and never gives one a token."""

    failure = None
    check = submit = release = lambda *_: None
    engine = types.SimpleNamespace(
        prepare=lambda request: types.SimpleNamespace(
            **dict.fromkeys(("prompt_length", "cached_tokens", "drafted_tokens"), 0),
            **{"request": request, "ids": [], "finish_reason": None, "accepted_tokens": 0},
        )
    )


@pytest.fixture(scope="module")
def address():
    config = ServerConfig(long_prompt=999, short_budget=999, long_budget=999)
    server = http_server(Service(IdleWorker(), Served(("toy",), BYTES, (), True, 999, config)))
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


@pytest.mark.parametrize(
    ("route", "body", "events"),
    [
        ("messages", {"messages": HI}, ["ping"] * 3),
        ("responses", {"input": HI}, ["response.created", *["response.in_progress"] * 2]),
    ],
)
def test_an_agent_hears_that_it_should_go_on_waiting(address, monkeypatch, route, body, events):
    monkeypatch.setattr(exchange, "HEARTBEAT_SECONDS", 0.01)
    client = http.client.HTTPConnection(*address, timeout=30)
    client.request("POST", f"/v1/{route}", json.dumps(body | {"stream": True}))
    names = (x.split()[1].decode() for x in client.getresponse() if x.startswith(b"event: "))
    assert list(itertools.islice(names, 3)) == events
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
