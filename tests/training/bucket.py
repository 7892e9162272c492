"""A loopback server with as much of Cloud Storage's JSON API as gcsfs and TensorStore use."""

import contextlib
import email
import http.server
import itertools
import json
import re
import threading
import urllib.parse


class Objects(dict):
    """Each one's bytes and generation. `faults` has the status of each call that is to fail."""

    def __init__(self):
        self.calls, self.faults = [], {}


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):  # gcsfs hangs up on the loser of two look-ups.
            super().handle()

    def handle_any(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = urllib.parse.unquote(url.path.partition("/o/")[2])
        with self.server.lock:
            calls, faults = self.server.objects.calls, self.server.objects.faults
            calls.append(f"{self.command} {urllib.parse.unquote(self.path)}")
            if status := faults.get(len(calls) - 1):
                reply = (status, {"error": {"code": status, "message": "A made-up failure"}})
            elif url.path.startswith("/upload"):
                reply = self.upload(body)
            elif name:
                reply = self.refusal(name) or self.read_or_delete(name)
            else:
                reply = (200, self.listing() if url.path.rstrip("/").endswith("/o") else {})
        status, content, headers = (*reply, {})[:3]
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        if content:
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = handle_any

    def describe(self, name):
        data, generation = self.server.objects[name]
        facts = {"kind": "storage#object", "bucket": "bucket", "name": name, "size": str(len(data))}
        return facts | {"generation": generation, "updated": "2026-01-01T00:00:00.000Z"}

    def refusal(self, name):
        generation = self.server.objects.get(name, (b"", "0"))[1]
        if generation == "0" and self.command != "POST":
            return 404, {"error": {"code": 404, "message": "No such object"}}
        if self.query.get("ifGenerationMatch", generation) != generation:
            return 412, {}
        return (304, b"") if self.query.get("ifGenerationNotMatch") == generation else None

    def read_or_delete(self, name):
        data, generation = self.server.objects[name]
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b""
        if self.query.get("alt") != "media":
            return 200, self.describe(name)
        headers = {"x-goog-generation": generation}
        if not (asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, headers
        start = int(asked[1]) if asked[1] else len(data) - int(asked[2])
        part = data[start : int(asked[2]) + 1 if all(asked.groups()) else None]
        return (
            206,
            part,
            headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"},
        )

    def listing(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        low, high = self.query.get("startOffset", ""), self.query.get("endOffset", "\uffff")
        for name in sorted(self.server.objects):
            if name.startswith(prefix) and low <= name < high:
                first, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and "delimiter" in self.query:
                    folders.add(f"{prefix}{first}/")
                else:
                    items.append(self.describe(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def upload(self, body):
        kind, name = self.query["uploadType"], self.query.get("name")
        if kind == "resumable":  # Its one part then comes as a plain upload.
            query = urllib.parse.urlencode(
                {"uploadType": "media", "name": json.loads(body)["name"]}
            )
            return 200, b"", {"Location": f"{self.server.url}/upload/o?{query}"}
        if kind == "multipart":
            head = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
            facts, body = (
                x.get_payload(decode=True)
                for x in email.message_from_bytes(head + body).get_payload()
            )
            name = json.loads(facts)["name"]
        if refusal := self.refusal(name):
            return refusal
        self.server.objects[name] = (body, str(next(self.server.generations)))
        return 200, self.describe(name)


def clients_of(host):
    """An environment in which Cloud Storage's clients reach `host` and nothing else."""
    return {
        **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{host}"),
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"), host),
        "GOOGLE_APPLICATION_CREDENTIALS": "no-such-file.json",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "FSSPEC_GCS_TOKEN": "anon",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }


@contextlib.contextmanager
def bucket():
    """Yields the objects of gs://bucket, and the environment for its clients."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        host = f"127.0.0.1:{server.server_port}"
        server.url, server.objects = f"http://{host}", Objects()
        server.lock, server.generations = threading.Lock(), itertools.count(1)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.objects, clients_of(host)
        server.shutdown()
