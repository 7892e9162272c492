"""Tools from MCP servers, through the official SDK. The servers run outside any sandbox."""

import contextlib
import functools
import os
import re
import sys
from pathlib import Path
from typing import Any, Self

from k3jax.agents.tools import Tool, ToolError
from k3jax.errors import UserError, require
from k3jax.extras import import_extra
from k3jax.files import read_json

CALL_SECONDS = 120
LONGEST_RESULT = 65_536


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__


class McpServers:
    """Connects to the servers of a JSON file with `mcpServers`. All episodes share them."""

    def __init__(self, path: str | os.PathLike[str]):
        self._mcp = import_extra("mcp", "agents")
        listed = read_json(Path(path).expanduser()).get("mcpServers")
        if not (listed and isinstance(listed, dict)):
            raise UserError(
                f'{path} must be like {{"mcpServers": {{"NAME": {{"command": ...}}}}}}.'
            )
        self._clients: dict[str, Any] = {}
        self._tools: dict[str, list[Tool]] = {}
        self._held = contextlib.ExitStack()
        portal = import_extra("anyio.from_thread", "agents").start_blocking_portal()
        self._portal = self._held.enter_context(portal)
        try:
            for name, entry in listed.items():
                self._connect(name, entry, path)
        except BaseException:
            self.close()
            raise

    def tools(self) -> list[Tool]:
        """Each is named SERVER__TOOL. A server's list is read again after each call to it."""
        return [tool for tools in self._tools.values() for tool in tools]

    def close(self) -> None:
        with contextlib.suppress(Exception):  # A server that died has been reported already.
            self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self, name: str, entry: Any, path: object) -> None:
        require(
            isinstance(entry, dict) and bool(entry.get("command")) != bool(entry.get("url")),
            f"{path}: the server {name} needs either a command or a url.",
        )
        require(not entry.get("headers"), f"{path}: headers cannot be sent to {name}; use a proxy.")
        try:
            options = {key: entry[key] for key in ("command", "args", "env", "cwd") if key in entry}
            # The SDK's default for its log is sys.stderr, which in a notebook is no real file.
            server = entry.get("url") or self._mcp.stdio_client(
                self._mcp.StdioServerParameters(**options), errlog=sys.__stderr__
            )
            client = self._mcp.Client(server, read_timeout_seconds=CALL_SECONDS, cache=None)
            connection = self._portal.wrap_async_context_manager(client)
            self._clients[name] = self._held.enter_context(connection)
            self._list(name)
        except Exception as error:  # The SDK's transports have no common error type.
            raise UserError(
                f"The MCP server {name} cannot be used ({_cause(error)}); check it in {path}."
            ) from error

    def _list(self, server: str) -> None:
        tools, cursor = [], None
        while True:
            ask = functools.partial(self._clients[server].list_tools, cursor=cursor)
            page = self._portal.call(ask)
            for each in page.tools:
                name = re.sub(r"[^A-Za-z0-9_-]", "_", f"{server}__{each.name}")
                call = functools.partial(self._call, server, each.name)
                tools.append(Tool(name, each.description or "", each.input_schema, call))
            if not (cursor := page.next_cursor):
                self._tools[server] = tools
                return

    def _call(self, server: str, name: str, arguments: dict[str, Any]) -> str:
        try:
            try:
                result = self._portal.call(self._clients[server].call_tool, name, arguments)
            except (self._mcp.MCPError, ValueError) as error:
                self._list(server)  # If it still answers, the fault was the call's.
                raise ToolError(_cause(error)) from error
            self._list(server)
        except ToolError:
            raise
        except Exception as error:
            raise UserError(f"The MCP server {server} has failed ({_cause(error)}).") from error
        parts = (getattr(part, "text", f"[{part.type} left out]") for part in result.content)
        text = "\n".join(parts)[:LONGEST_RESULT]
        if result.is_error:
            raise ToolError(text)
        return text
