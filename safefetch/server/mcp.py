"""The MCP server, and its life over stdio. `daemon` serves the same one over HTTP."""

from __future__ import annotations

import secrets
from importlib.metadata import version
from typing import TYPE_CHECKING, Unpack

from mcp.server.mcpserver import MCPServer

from safefetch.reader.document import PAGE_CHARS
from safefetch.reader.reading import ReadOptions
from safefetch.server.fetch_tool import add_fetch_tool

if TYPE_CHECKING:
    from safefetch.server.pool import PoolSettings


def build_server(page_chars: int = PAGE_CHARS, **options: Unpack[ReadOptions]) -> MCPServer:
    """An MCP server whose `fetch` tool reads with `options`. It leaves logging as it is."""
    server = MCPServer(
        "safefetch", version=version("httpx-safefetch"), log_level=None, subscriptions=False
    )
    add_fetch_tool(server, page_chars, **options)
    return server


async def serve_stdio_with_python(server: MCPServer, settings: PoolSettings, chars: int) -> None:
    """Add `run_python`, and serve until the client closes standard input."""
    from safefetch.server.ids import Ids
    from safefetch.server.pool import SandboxPool
    from safefetch.server.python_tool import add_tool_for_one_user

    async with SandboxPool(settings, Ids(secrets.token_hex())).running() as pool:
        add_tool_for_one_user(server, pool, chars)
        await server.run_stdio_async()
