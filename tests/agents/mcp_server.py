"""A real MCP server, which gains a tool when it is asked to."""

import os

from mcp.server import MCPServer

server = MCPServer("sums")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def unlock() -> str:
    """Offer multiplication."""

    @server.tool()
    def multiply(a: int, b: int) -> int:
        """Multiply two numbers."""
        return a * b

    return "Unlocked."


@server.tool()
def die() -> str:
    """End this server."""
    os._exit(1)


if __name__ == "__main__":
    server.run()
