"""A loopback server with as much of the Hugging Face hub's API as its client uses to download."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

COMMIT = "c0ffee" * 6 + "0000"


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, path):
        commits = self.server.commits
        if "/owner/model" not in path:
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        commit = next((x for x in commits if x in path), [*commits][-1])
        files = commits[commit]
        if path.startswith("/api/"):
            facts = {
                "id": "owner/model",
                "sha": commit,
                "siblings": [
                    {"rfilename": k} | ({} if "1" in k else {"size": len(x)})  # As a mirror may.
                    for k, x in files.items()
                ],
            }
            tree = [{"type": "file", "path": k, "size": len(x), "oid": k} for k, x in files.items()]
            return 200, json.dumps(tree if "/tree/" in path else facts).encode(), {}
        name = path.partition("/resolve/")[2].partition("/")[2]
        if name not in files:
            return 404, b"", {"X-Error-Code": "EntryNotFound"}
        data, status = files[name], 200
        headers = {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": commit}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and self.server.knows_ranges:
            data, status = data[int(asked[1]) : int(asked[2] or len(data)) + 1], 206
        if self.command == "GET":
            self.server.sent.append((name, len(data)))
        return status, data, headers

    def do_GET(self):
        path = urllib.parse.urlsplit(self.path).path
        with self.server.lock:
            request = (self.command, path, self.headers.get("Range"))
            fault = None
            if "/owner/model" in path:  # Once in a process, the client asks something of its own.
                fault = self.server.fault(request)
                self.server.requests.append(request)
        status, data, headers = (fault, b"", {}) if isinstance(fault, int) else self.answer(path)
        if fault == "stall" and self.command == "HEAD":
            self.rfile.read()  # Until the client gives up.
        if fault == "drop" or (fault == "stall" and self.command == "HEAD"):
            return
        self.send_response(status)
        for header in (headers | {"Content-Length": len(data)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # The client may need only the start.
                self.wfile.write(data[: len(data) // 2] if fault in ("cut", "stall") else data)
            if fault == "stall":
                self.rfile.read()

    do_HEAD = do_GET


@contextlib.contextmanager
def fake_hub(folder):
    """Serves a folder as owner/model. Yields the server, with its `url`, `files` and `sent`.

    The last of its `commits` is the branch's. Its `fault` takes each of its `requests`, and may
    give a status to answer with, "drop" for no answer, or "cut" or "stall" for half a body.
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.sent = f"http://127.0.0.1:{server.server_port}", []
        server.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        server.commits, server.knows_ranges = {COMMIT: server.files}, True
        server.requests, server.fault, server.lock = [], lambda _: None, threading.Lock()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
