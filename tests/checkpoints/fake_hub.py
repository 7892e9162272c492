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
        files = self.server.files
        if "/owner/model" not in path:
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        if path.startswith("/api/"):
            facts = {
                "id": "owner/model",
                "sha": COMMIT,
                "siblings": [{"rfilename": x} for x in files],
            }
            tree = [{"type": "file", "path": k, "size": len(x), "oid": k} for k, x in files.items()]
            return 200, json.dumps(tree if "/tree/" in path else facts).encode(), {}
        name = path.rpartition("/")[2]
        if name not in files:
            return 404, b"", {"X-Error-Code": "EntryNotFound"}
        data, status = files[name], 200
        headers = {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": COMMIT}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            data, status = data[int(asked[1]) : int(asked[2]) + 1], 206
        if self.command == "GET":
            self.server.sent.append((name, len(data)))
        return status, data, headers

    def do_GET(self):
        status, data, headers = self.answer(urllib.parse.urlsplit(self.path).path)
        self.send_response(status)
        for header in (headers | {"Content-Length": len(data)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET


@contextlib.contextmanager
def fake_hub(folder):
    """Serves a folder as owner/model. Yields the server, with its `url`, `files` and `sent`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.sent = f"http://127.0.0.1:{server.server_port}", []
        server.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
