"""smg or nginx in front of real servers on loopback, set up as docs/fleet.md says."""

import contextlib
import json
import socket
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.serving.servers import Server, running

FILES = Path(__file__).parents[2] / "docs/fleet"
SMG = Path(sys.executable).with_name("smg")
BY_PREFIX = "--policy cache_aware --cache-threshold 0.02 --worker-warmup-secs 0"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def report(router: Server, path: str, key: str = "") -> Any:
    headers = {"Authorization": f"Bearer {key}"}
    with urllib.request.urlopen(urllib.request.Request(router.url + path, None, headers)) as reply:
        return json.load(reply)


def _polled(router: Server, path: str, key: str = "") -> Iterator[Any]:
    """What a router says as it starts."""
    deadline = time.monotonic() + 120
    while router.process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            yield report(router, path, key)
        time.sleep(0.1)
    raise RuntimeError(f"The router did not start:\n{router.output()}")


@contextlib.contextmanager
def smg(servers: Sequence[Server], flags: str, key: str = "") -> Iterator[Server]:
    port, host = free_port(), "127.0.0.1"
    command = [SMG, "launch", *flags.split(), "--disable-tokenizer-autoload"]
    command += ["--host", host, "--port", port, "--worker-urls", *(x.url for x in servers)]
    command += ["--prometheus-host", host, "--prometheus-port", free_port()]
    with running([*command, *(["--api-key", key] if key else [])]) as router:
        router.url = f"http://{host}:{port}"
        for said in _polled(router, "/workers", key):
            if sum(worker["is_healthy"] for worker in said["workers"]) == len(servers):
                break
        yield router


@contextlib.contextmanager
def nginx(servers: Sequence[Server]) -> Iterator[Server]:
    """For three servers. It runs as one process, so that killing it leaves no worker behind."""
    config, address = (FILES / "nginx.conf").read_text(), f"127.0.0.1:{free_port()}"
    for port, server in zip((8001, 8002, 8003), servers, strict=True):
        config = config.replace(f"127.0.0.1:{port};", f"{server.url.removeprefix('http://')};")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(config.replace("127.0.0.1:30000", address))
        command = ["nginx", "-p", folder, "-c", "nginx.conf", "-g", "master_process off;"]
        with running(command) as router:
            router.url = f"http://{address}"
            next(_polled(router, "/health"))
            yield router
