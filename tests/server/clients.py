"""What the tests of the server share."""

import http.client
import json
import time
from pathlib import Path

KEY, OTHER_KEY, BLOCK = "open sesame", "swordfish", 16
FLAGS = ("--dtype=float32", f"--hash_block_size={BLOCK}", "--slots=4", "--prefill_chunk=48")
FLAGS += (
    "--context=16384",
    "--long_prompt=4096",
    "--long_budget=20000",
    "--default_max_tokens=300",
    "--speculate=ngram",  # Which must change no reply.
)
SCRIPTED = Path(__file__).with_name("scripted_serve.py")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
HI = [{"role": "user", "content": "Hi"}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
ENDLESS = {"prompt": [1], "max_tokens": 16_000, "ignore_eos": True, "temperature": 0}
ENDLESS |= {"logit_bias": {"300": -100}}


def tool(name="weather", **more):
    return {"type": "function", "function": {"name": name, "parameters": CITY} | more}


def script(*turns):
    """A user's text, after which `scripted_serve.py` gives these replies in turn."""
    return f"Script: {json.dumps(turns)}"


def turn(content="", reasoning="", **calls):
    made = [{"function": {"name": name, "arguments": x}} for name, x in calls.items()]
    return {"content": content, "reasoning_content": reasoning, "tool_calls": made}


def chat(client, messages=HI, extra_body=None, **options):
    options = {"temperature": 0, "logit_bias": {"300": -100}} | options
    return client.chat.completions.create(
        model="toy", messages=messages, extra_body=extra_body, **options
    )


def send(server, path, body=None, **headers):
    """Returns the open connection."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)
    data = json.dumps(body) if isinstance(body, dict) else body
    headers = {"Authorization": f"Bearer {KEY}"} | headers
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def call(server, path, body=None, **headers):
    connection = send(server, path, body, **headers)
    try:
        response = connection.getresponse()
        return response.status, json.loads(response.read())
    finally:
        connection.close()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
