"""MCP over HTTP: what lies between a request to /mcp and the SDK's session manager.

Answers are plain JSON, never an event stream. The SDK's own client refuses an event of over 1 MiB,
so one large plot would lose the whole result, and the id of its sandbox with it. What a stream
would have given is done here: signs of life during a long call, and noticing a client's leaving.
"""

from __future__ import annotations

import asyncio
import contextlib

import anyio
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.streamable_http_manager import DEFAULT_SESSION_IDLE_TIMEOUT
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import MutableHeaders
from starlette.types import Message

from safefetch.server.call import HEARTBEAT_SECONDS, MAX_JSON_BYTES, Call
from safefetch.server.ids import Ids

SESSION_HEADER = "mcp-session-id"
_CALL = "safefetch.call"


class McpEndpoint:
    """Answers only inside `running`."""

    def __init__(self, server: MCPServer, ids: Ids, idle_seconds: float) -> None:
        server.streamable_http_app(  # called for the session manager that it makes
            json_response=True,
            max_request_body_size=MAX_JSON_BYTES,
            session_idle_timeout=max(DEFAULT_SESSION_IDLE_TIMEOUT, idle_seconds),
            # A page that rebinds its name to us lacks the token, and our names are not known here.
            transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
        )
        self._manager, self._ids = server.session_manager, ids

    def running(self) -> contextlib.AbstractAsyncContextManager[None]:
        return self._manager.run()

    async def answer(self, call: Call) -> None:
        unread = [await call.body(MAX_JSON_BYTES, "the limit for JSON")]
        scope = {**call.request.scope, _CALL: call}
        if parsed := self._ids.parse(call.request.headers.get(SESSION_HEADER, "")):
            MutableHeaders(scope=scope)[SESSION_HEADER] = parsed.secret
        answer: list[Message] = []

        async def receive() -> Message:
            if not unread:
                await anyio.sleep_forever()  # `call` watches for the client's leaving
            return {"type": "http.request", "body": unread.pop()}

        async def keep(message: Message) -> None:
            answer.append(message)

        heartbeat = asyncio.create_task(_show_life(call))
        try:
            await self._manager.handle_request(scope, receive, keep)
        finally:
            heartbeat.cancel()
        start, *parts = answer
        if not call.has_answered:
            headers = MutableHeaders(scope=start)
            if secret := headers.get(SESSION_HEADER):
                headers[SESSION_HEADER] = self._ids.label(secret)
            await call.begin(start["status"], headers)
        await call.write(b"".join(part.get("body", b"") for part in parts), last=True)


def call_behind(context: Context) -> Call:
    """The request that a tool is answering."""
    request = context.request_context.request
    assert request is not None
    call: Call = request.scope[_CALL]
    return call


async def _show_life(call: Call) -> None:
    """JSON may begin with white space. Only a tool takes this long, and its status is 200."""
    await asyncio.sleep(HEARTBEAT_SECONDS)
    await call.begin(200, {"content-type": "application/json", "x-accel-buffering": "no"})
    while True:
        await call.write(b"\n")
        await asyncio.sleep(HEARTBEAT_SECONDS)
