"""Enough of E2B's API and of envd, its daemon in each sandbox, for the real SDK to drive.

A sandbox is a folder, and each command runs in bubblewrap.
"""

import base64
import contextlib
import dataclasses
import itertools
import json
import struct
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

KEY = "key-for-tests"
BWRAP = """bwrap --ro-bind /usr /usr --symlink usr/bin /bin --symlink usr/lib /lib
    --symlink usr/lib64 /lib64 --proc /proc --dev /dev --unshare-all --die-with-parent
    --new-session --clearenv --setenv PATH /usr/bin --cap-drop ALL"""
# Bubblewrap would kill what a command leaves behind, which a virtual machine does not.
LINGER = '"$@"; s=$?; while set -- /proc/[0-9]*; (($# > 2)); do sleep 0.01; done; exit $s'


class Request(NamedTuple):
    method: str
    path: str
    body: bytes


@dataclasses.dataclass
class Box:
    folder: Path
    pauses_on_timeout: bool
    paused: bool = False


class Refusal(Exception):
    """Holds an HTTP status and a message."""


def frame(message, flags=0):
    """The envelope of the Connect protocol's streams."""
    data = json.dumps(message).encode()
    return struct.pack(">BI", flags, len(data)) + data


class Service(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.boxes = {}
        self.snapshots = {}
        self.failures = {}  # The end of a path, and the status with which it fails.
        self.hidden = []  # Programs that the template lacks.
        self.forks_fail = False
        self.root, self.counter = root, itertools.count()
        for folder in ("tmp", "var/tmp"):
            (root / "base" / folder).mkdir(parents=True)

    def expire(self):
        """Ends the lease of every running sandbox."""
        for name, box in list(self.boxes.items()):
            if box.pauses_on_timeout:
                box.paused = True
            elif not box.paused:
                del self.boxes[name]

    def copy(self, folder):
        target = self.root / f"id{next(self.counter)}"
        subprocess.run(["cp", "-a", folder, target], check=True)
        return target

    def start(self, source, pauses_on_timeout):
        folder = self.copy(source)
        self.boxes[folder.name] = Box(folder, pauses_on_timeout)
        return self.describe(folder.name)

    def describe(self, name):
        return {
            "sandboxID": name,
            "templateID": "base",
            "clientID": "client",
            "envdVersion": "0.6.4",
            "envdAccessToken": f"token-{name}",
        }

    def box(self, name, paused_too=False):
        if name not in self.boxes:
            raise Refusal(404, f"sandbox {name} was not found")
        if self.boxes[name].paused and not paused_too:
            raise Refusal(409, f"sandbox {name} is paused")
        return self.boxes[name]

    def api(self, method, path, body):
        match method, *map(unquote, path.strip("/").split("/")):
            case "POST", "v2", "sandboxes":
                source = {"base": self.root / "base", **self.snapshots}.get(body["templateID"])
                if source is None:
                    raise Refusal(404, "no such template")
                return 201, self.start(source, body.get("autoPause", False))
            case "POST", "v2", "sandboxes", name, "connect":
                self.box(name, paused_too=True).paused = False
                return 200, self.describe(name)
            case "POST", "sandboxes", name, "pause":
                self.box(name).paused = True
                return 204, b""
            case "POST", "sandboxes", name, "fork":
                box = self.box(name)
                if self.forks_fail:
                    return 201, [{"error": {"code": 500, "message": "no room"}}]
                return 201, [{"sandbox": self.start(box.folder, box.pauses_on_timeout)}]
            case "POST", "sandboxes", name, "snapshots":
                folder = self.copy(self.box(name).folder)
                self.snapshots[f"{folder.name}:default"] = folder
                return 201, {"snapshotID": f"{folder.name}:default", "names": []}
            case "DELETE", "sandboxes", name if name in self.boxes:
                del self.boxes[name]
                return 204, b""
            case "DELETE", "templates", name if name in self.snapshots:
                del self.snapshots[name]
                return 204, b""
        raise Refusal(404, f"{path} was not found")

    def upload(self, box, path, data):
        # This write is unconfined, so it makes only a new file, in a folder that cannot be a link.
        if path.parent != PurePosixPath("/tmp"):
            raise Refusal(400, "only /tmp takes uploads")
        with (box.folder / "tmp" / path.name).open("xb") as file:
            file.write(data)
        return [{"name": path.name, "type": "file", "path": str(path)}]

    def execute(self, box, process, seconds):
        command = BWRAP.split()
        for folder in ("tmp", "var/tmp"):
            command += ["--bind", box.folder / folder, f"/{folder}"]
        for program in self.hidden:
            command += ["--ro-bind", "/dev/null", f"/usr/bin/{program}"]
        command += ["--remount-ro", "/", "--chdir", "/", "bash", "-c", LINGER, "envd"]
        command += [process["cmd"], *process["args"]]
        done = subprocess.run(command, input=b"", capture_output=True, timeout=seconds)
        events = [
            {"start": {"pid": 1}},
            {"data": {"stdout": base64.b64encode(done.stdout).decode()}},
            {"data": {"stderr": base64.b64encode(done.stderr).decode()}},
            {"end": {"exitCode": done.returncode, "exited": True}},
        ]
        return b"".join(frame({"event": event}) for event in events) + frame({}, flags=2)


class Handler(BaseHTTPRequestHandler):
    def body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def answer(self, url, body):
        service, key = self.server, self.headers["X-API-Key"]
        for ending, status in service.failures.items():
            if url.path.endswith(ending):
                raise Refusal(status, "out of order")
        if url.path not in ("/files", "/process.Process/Start"):
            if key != KEY:
                raise Refusal(401, f"{key} is not a key")  # Careless, as a real service may be.
            return service.api(self.command, url.path, json.loads(body or "{}"))
        name = self.headers["E2b-Sandbox-Id"]
        if self.headers["X-Access-Token"] != f"token-{name}":
            raise Refusal(401, "wrong access token")
        box = service.box(name)
        if url.path == "/files":
            return 200, service.upload(box, PurePosixPath(parse_qs(url.query)["path"][0]), body)
        seconds = int(self.headers["Connect-Timeout-Ms"]) / 1000
        return 200, service.execute(box, json.loads(body[5:])["process"], seconds)

    def serve(self):
        url, body = urlsplit(self.path), self.body()
        self.server.requests.append(Request(self.command, url.path, body))
        try:
            status, reply = self.answer(url, body)
        except Refusal as refusal:
            status, message = refusal.args
            reply = {"code": status, "message": message}
        kind = "application/connect+json"
        if not isinstance(reply, bytes):
            kind, reply = "application/json", json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_DELETE = serve

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running():
    with tempfile.TemporaryDirectory() as root, Service(Path(root)) as service:
        thread = threading.Thread(target=service.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield service
        finally:
            service.shutdown()
            thread.join()
