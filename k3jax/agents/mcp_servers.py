"""Tools from MCP servers, through the official SDK. The servers run outside any sandbox."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import sys
import threading
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from k3jax.agents.mcp_config import ServerEntry, read_entries
from k3jax.agents.mcp_results import result_text
from k3jax.agents.tools import Tool, ToolError
from k3jax.errors import UserError
from k3jax.extras import import_extra

if TYPE_CHECKING:
    from mcp import Client

log = logging.getLogger(__name__)

CALL_SECONDS = 120
LONGEST_NAME = 64  # OpenAI's limit.
_INVALID = re.compile("[^A-Za-z0-9_-]")
# JSON-RPC's codes for a closed connection, a time-out, and a parse, request or internal error.
# Any other error is an answer to what the model asked.
_SERVERS_FAULTS = (-32000, -32001, -32700, -32600, -32603)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__


@contextlib.asynccontextmanager
async def _connected(entry: ServerEntry) -> AsyncIterator[Any]:
    mcp, options = import_extra("mcp", "agents"), entry.options
    async with contextlib.AsyncExitStack() as held:
        if entry.transport == "stdio":
            # The SDK's default for its log is sys.stderr, which in a notebook is no real file.
            way = mcp.stdio_client(mcp.StdioServerParameters(**options), errlog=sys.__stderr__)
        elif entry.transport == "sse":
            way = import_extra("mcp.client.sse", "agents").sse_client(**options)
        else:
            http = import_extra("httpx2", "agents").AsyncClient(
                headers=options.get("headers"), timeout=CALL_SECONDS
            )
            way = import_extra("mcp.client.streamable_http", "agents").streamable_http_client(
                options["url"],
                http_client=await held.enter_async_context(http),
                keep_open_on_network_error=True,  # Or one request's failure would end them all.
            )
        async with mcp.Client(way, read_timeout_seconds=CALL_SECONDS, cache=None) as client:
            yield client


class _Server:
    """A connection, which is made anew when the server no longer answers on it."""

    def __init__(self, name: str, entry: ServerEntry, portal: Any):
        self._name, self._entry, self._portal = name, entry, portal
        self._lock, self._held = threading.Lock(), contextlib.ExitStack()
        self._client: Client | None = None
        self.listed: list[Any] = []  # Its tools, as last read.

    def connect(self) -> None:
        connection = self._portal.wrap_async_context_manager(_connected(self._entry))
        self._client = self._held.enter_context(connection)
        self._list(self._client)

    def call(self, tool: str, arguments: dict[str, Any]) -> Any:
        """A call that fails is not made again, since it may have had its effect."""
        client = self._live_client()
        try:
            result = self._portal.call(client.call_tool, tool, arguments)
        except import_extra("mcp", "agents").MCPError as error:
            if error.code in _SERVERS_FAULTS:
                raise
            self._list(client)  # If it still answers, the fault was the call's.
            raise ToolError(_cause(error)) from error
        self._live_client()  # The call may have added tools.
        return result

    def close(self) -> None:
        with contextlib.suppress(Exception):  # A server that died has been reported already.
            self._held.close()

    def _live_client(self) -> Any:
        client = self._client
        try:
            self._list(client)
        except Exception as error:
            with self._lock:
                if self._client is client:  # Or another episode has been quicker.
                    log.warning("Restarting the MCP server %s (%s).", self._name, _cause(error))
                    self.close()
                    self.connect()
        return self._client

    def _list(self, client: Any) -> None:
        tools, cursor = [], None
        while True:
            page = self._portal.call(functools.partial(client.list_tools, cursor=cursor))
            tools += page.tools
            if not (cursor := page.next_cursor):
                self.listed = tools
                return


class ToolNames:
    """Gives each tool a name that every API takes, which is its own for good."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._names: dict[tuple[str, str], str] = {}

    def of(self, tools: list[tuple[str, str]]) -> list[str]:
        """Takes pairs of a server and a tool. Those whose names are valid as they are go first."""
        with self._lock:
            new = [pair for pair in dict.fromkeys(tools) if pair not in self._names]
            for pair in sorted(new, key=lambda x: [bool(_INVALID.search(part)) for part in x]):
                name = whole = re.sub("^(?=[0-9-])", "_", _INVALID.sub("_", "__".join(pair)))
                while len(name) > LONGEST_NAME or name in self._names.values():
                    digest = hashlib.sha256(json.dumps([*pair, name]).encode()).hexdigest()[:8]
                    # The end is the tool's own name, which says more than the server's.
                    kept = whole if len(whole) <= 55 else f"{whole[:15]}_{whole[-39:]}"
                    name = f"{kept}_{digest}"
                self._names[pair] = name
            return [self._names[pair] for pair in tools]


class McpServers:
    """Connects to the servers of a JSON file with `mcpServers`. All episodes share them."""

    def __init__(self, path: str | os.PathLike[str]):
        entries = read_entries(Path(path).expanduser())
        import_extra("mcp", "agents")
        self._names, self._held = ToolNames(), contextlib.ExitStack()
        blocking = import_extra("anyio.from_thread", "agents").start_blocking_portal()
        portal = self._held.enter_context(blocking)
        self._servers = {name: _Server(name, entry, portal) for name, entry in entries.items()}
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            for name, server in self._servers.items():
                self._held.callback(server.close)
                try:
                    server.connect()
                except Exception as error:  # The SDK's transports have no common error type.
                    raise UserError(
                        f"The MCP server {name} cannot be used ({_cause(error)}); check it in "
                        f"{path}."
                    ) from error
            on_failure.pop_all()

    def tools(self) -> list[Tool]:
        """Each is named SERVER__TOOL. A server's list is read again after each call to it."""
        found = [(name, x) for name, server in self._servers.items() for x in server.listed]
        names = self._names.of([(server, x.name) for server, x in found])
        tools = []
        for name, (server, each) in zip(names, found, strict=True):
            call = functools.partial(self._call, server, each.name)
            tools.append(Tool(name, each.description or "", each.input_schema, call))
        return tools

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, server: str, name: str, arguments: dict[str, Any]) -> str:
        try:  # What cannot be sent is the model's fault, and must not pass for the server's.
            core = import_extra("pydantic_core", "agents")
            core.from_json(core.to_json({"params": {"arguments": arguments}}))
        except ValueError:
            raise ToolError("the arguments are nested too deeply, or are not Unicode.") from None
        try:
            result = self._servers[server].call(name, arguments)
            text = result_text(result)
        except ToolError:
            raise
        except Exception as error:
            raise UserError(f"The MCP server {server} has failed ({_cause(error)}).") from error
        if result.is_error:
            raise ToolError(text)
        return text
