"""Stand-ins for a model: a script in this process, and an OpenAI-compatible server on loopback."""

import contextlib
import copy
import http.server
import json
import threading
import types

from k3jax.agents.episodes import run_episode
from k3jax.agents.harness import draw_harness
from k3jax.agents.policy import ContextFull
from k3jax.agents.scripted import Script
from k3jax.agents.tasks import Task
from k3jax.agents.verifiers import Verifier

HAS_OK = Verifier("def verify(sandbox):\n    return sandbox.read('ok') == b'ok\\n'\n")


def shell(command):
    return "shell", {"command": command}


class Watched(Script):
    """It keeps each prompt, and counts a character of content as a token."""

    def __init__(self, turns, context=2**30):
        super().__init__(turns)
        self.context, self.prompts = context, []

    def count(self, conversation, sampling):
        return sum(len(x.get("content") or "") for x in conversation.messages)

    def reply(self, conversation, sampling, max_tokens):
        if self.count(conversation, sampling) >= self.context:
            raise ContextFull
        self.prompts.append(copy.deepcopy(conversation))
        return super().reply(conversation, sampling, max_tokens)


def play(backend, turns, harness="tools=shell", task=None, mcp=None, **fields):
    policy = turns if isinstance(turns, Script) else Script(turns)
    task = task or Task(**{"name": "ok", "objective": "Write ok to ok.", "hidden": HAS_OK} | fields)
    return run_episode(task, draw_harness([harness], 0), policy, backend, mcp=mcp)


def results(trajectory):
    """What its tools returned, in its first conversation."""
    return [x["content"] for x in trajectory.conversations[0].messages if x["role"] == "tool"]


def calling(name, arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"content": None, "tool_calls": [{"id": "c", "type": "function", "function": function}]}


@contextlib.contextmanager
def endpoint(answer, models=("mock",), owner="someone", usage=None, card=None, listing=200):
    """`answer` maps a request to a text, a message, or a status with an error's text or fields.

    A message may hold its `finish_reason`.
    """
    seen = types.SimpleNamespace(requests=[], keys=set(), headers=set())

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            cards = [{"id": name, "object": "model", "owned_by": owner} for name in models]
            body = {"object": "list", "data": [x | (card or {}) for x in cards]}
            self.send(listing if self.path == "/v1/models" else 404, body)

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            seen.requests.append(request)
            reply = answer(request)
            if isinstance(reply, tuple):
                error = reply[1] if isinstance(reply[1], dict) else {"message": reply[1]}
                return self.send(reply[0], {"error": error})
            message = {"role": "assistant"} | (
                {"content": reply} if isinstance(reply, str) else reply
            )
            reason = message.pop("finish_reason", "stop")
            choice = {"index": 0, "message": message, "finish_reason": reason}
            counts = usage or {"prompt_tokens": 100, "completion_tokens": 7, "total_tokens": 107}
            self.send(200, {"object": "chat.completion", "choices": [choice], "usage": counts})

        def send(self, status, body):
            seen.keys.add(self.headers["authorization"])
            seen.headers.update(self.headers.values())
            data = json.dumps(body).encode()
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(data)))
            self.send_header("retry-after", "0.01")
            with contextlib.suppress(ConnectionError):  # The client may have given up.
                self.end_headers()
                self.wfile.write(data)

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        seen.url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield seen
        finally:
            server.shutdown()
