"""MCP's config file, names, results and failures, with a real server in this process."""

import base64
import json
import re
import socket
import threading
import time
import types

import anyio
import pytest
import uvicorn
from mcp import MCPError
from mcp import types as wire
from mcp.server import MCPServer

from k3jax.agents import mcp_servers
from k3jax.agents.mcp_config import read_entries
from k3jax.agents.mcp_results import LONGEST_RESULT
from k3jax.agents.mcp_servers import McpServers, ToolNames
from k3jax.errors import UserError

KEY = {"Authorization": "Bearer ${MCP_KEY}"}


def make_server():
    server = MCPServer("odd", log_level="CRITICAL")

    @server.tool()
    def echo(result: dict) -> wire.CallToolResult:
        return wire.CallToolResult.model_validate({"content": []} | result)

    @server.tool()
    async def fail(code: int) -> str:
        await anyio.sleep(0 if code else 60)
        raise MCPError(code, "No.")

    server.tool("db.read")(lambda: "dotted")
    server.tool("db_read")(lambda: "plain")
    return server


@pytest.fixture(scope="module")
def host():
    """It serves streamable HTTP to those who have its key, and answers 502 while it `is_down`."""
    state, app = types.SimpleNamespace(is_down=False), make_server().streamable_http_app()

    async def guarded(scope, receive, send):
        has_key = (b"authorization", b"Bearer open") in scope.get("headers", ())
        if scope["type"] != "http" or (has_key and not state.is_down):
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 502 if has_key else 401})
        await send({"type": "http.response.body"})

    server = uvicorn.Server(uvicorn.Config(guarded, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        state.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        yield state
        server.should_exit = True
        thread.join()


@pytest.fixture
def listing(tmp_path, monkeypatch):
    monkeypatch.setenv("MCP_KEY", "open")

    def write(servers, **others):
        (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers, **others}))
        return tmp_path / "mcp.json"

    return write


@pytest.fixture
def call(host, listing):
    with McpServers(listing({"24h-ferries": {"url": host.url, "headers": KEY}})) as servers:
        tools = {x.name.removeprefix("_24h-ferries__"): x for x in servers.tools()}
        yield lambda name, **arguments: tools[name](json.dumps(arguments))


def test_headers_are_sent(host, listing, call):
    assert call("db_read") == "plain"
    with pytest.raises(UserError, match="cannot be used"):
        McpServers(listing({"a": {"url": host.url}}))


def test_every_kind_of_result_reaches_the_model(call):
    def text(said):
        return {"type": "text", "text": said}

    def shown(*content, **others):
        return call("echo", result={"content": content, **others})

    def resource(**fields):
        return {"type": "resource", "resource": {"uri": "file:///a", **fields}}

    blob = base64.b64encode("é,1".encode()).decode()
    assert shown(text("Here:"), resource(text="one")) == "Here:\n[file:///a]\none"
    assert shown(resource(blob=blob, mimeType="text/csv")) == "[file:///a]\né,1"
    assert "image/png, which cannot" in shown(
        {"type": "image", "data": "", "mimeType": "image/png"}
    )
    link = {"type": "resource_link", "uri": "db://rows/7", "name": "Row", "description": "Last."}
    assert shown(link) == "[Row](db://rows/7) Last."
    rows = {"rows": [{"city": 'Å "s"', "open": True}]}
    assert json.loads(shown(structuredContent=rows)) == rows
    assert shown(text(json.dumps(rows)), structuredContent=rows) == json.dumps(rows)
    assert json.loads(shown(text("One row."), structuredContent=rows).split("\n")[1]) == rows
    assert shown(text("x" * 70_000)) == "x" * 70_000
    cut = shown(text("a" + "x" * (LONGEST_RESULT + 1000) + "z"))
    assert re.fullmatch(r"ax+\n\[1,002 characters left out\]\nx+z", cut)


def test_tools_whose_names_would_clash_are_both_offered(host, listing):
    with McpServers(listing({"s": {"url": host.url, "headers": KEY}})) as servers:
        found = {x.name: x("{}") for x in servers.tools() if "db" in x.name}
    assert found.pop("s__db_read") == "plain" and list(found.values()) == ["dotted"]


def test_names_are_valid_unique_and_lasting():
    words = ["a", "a_", "_a", "a.", "a__a", "24h", "-", "", "é", "日本", "x" * 70, "x" * 71]
    pairs, names = [(server, tool) for server in words for tool in words], ToolNames()
    early, given = names.of(pairs[::-3]), names.of(pairs)
    assert early == given[::-3] and len(set(given)) == len(pairs) and given[0] == "a__a"
    assert all(re.fullmatch("[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in given)


def test_a_bad_call_is_the_models_and_a_servers_failure_is_not(host, call):
    assert call("fail", code=wire.INVALID_PARAMS) == "Error: No."
    assert call("fail", code="one").startswith("Error:")
    assert call("fail", code="\ud83d").startswith("Error:")
    assert call("fail", code=json.loads("[" * 300 + "]" * 300)).startswith("Error:")
    with pytest.raises(UserError, match="has failed"):
        call("fail", code=wire.INTERNAL_ERROR)
    host.is_down = True
    try:
        with pytest.raises(UserError, match="has failed"):
            call("db_read")
    finally:
        host.is_down = False
    assert call("db_read") == "plain"


def test_a_call_that_times_out_is_the_servers_failure(host, listing, monkeypatch):
    monkeypatch.setattr(mcp_servers, "CALL_SECONDS", 2)
    with McpServers(listing({"s": {"url": host.url, "headers": KEY}})) as servers:
        (fail,) = (x for x in servers.tools() if x.name == "s__fail")
        with pytest.raises(UserError, match="has failed"):
            fail('{"code": 0}')


def test_each_key_is_used_or_named(listing, caplog):
    servers = {
        "a": {"type": "stdio", "command": "x", "args": [], "env": {"K": "${env:MCP_KEY}"}},
        "b": {"type": "sse", "url": "${UNSET_URL:-u}", "autoApprove": ["all"]},
        "c": {"type": "streamableHttp", "url": "u", "disabled": False},
        "d": {"command": "x", "disabled": True},
    }
    entries = read_entries(listing(servers, theme="dark"))
    assert {name: (x.transport, x.options) for name, x in entries.items()} == {
        "a": ("stdio", {"command": "x", "env": {"K": "open"}}),
        "b": ("sse", {"url": "u"}),
        "c": ("http", {"url": "u"}),
    }
    assert caplog.messages[0].endswith(": theme, b.autoApprove, d, which is disabled.")


@pytest.mark.parametrize(
    ("servers", "said"),
    [
        ([], "must be like"),
        ({"a": {}}, "a command or a url"),
        ({"a": {"command": "no-such"}}, "cannot be used"),
        ({"a": {"command": "true"}}, "cannot be used"),
        ({"a": {"command": "true", "arg": ["x"]}}, "has arg, but"),
        ({"a": {"command": "true", "excludeTools": ["rm"]}}, "has excludeTools"),
        ({"a": {"command": "true", "headers": KEY}}, "has headers"),
        ({"a": {"command": "true", "args": "x y"}}, "a list of strings"),
        ({"a": {"command": "true", "type": "ws"}}, "the type ws"),
        ({"a": {"command": "true", "env": {"K": "${UNSET_KEY}"}}}, "variable UNSET_KEY"),
        ({"a": {"command": "true", "disabled": True}}, "is disabled"),
    ],
)
def test_a_faulty_file_is_explained(listing, servers, said):
    with pytest.raises(UserError, match=said):
        McpServers(listing(servers))
