"""One HTTP request and its answer, with a bounded body and an eye on the client's leaving."""

from __future__ import annotations

import asyncio
import contextlib
import io
import json
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from safefetch.sandbox.remote_protocol import Code, Failure

# Room for the longest cell, after JSON has escaped its quotes and line ends.
MAX_JSON_BYTES = 24_000_000
# Load balancers close a connection that has been silent for a minute or so.
HEARTBEAT_SECONDS = 15.0
_BODY_PAUSE_SECONDS = 60
_SLICE_BYTES = 1 << 18


class Call:
    """Handlers write the answer themselves, so that they can hold a sandbox's turn meanwhile."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request = Request(scope, receive)
        self.has_answered = False
        self._send = send
        self._has_left = False
        self._cancel_scopes: list[anyio.CancelScope] = []
        self._watcher: asyncio.Task[None] | None = None

    def close(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()

    @contextlib.contextmanager
    def until_client_leaves(self) -> Iterator[None]:
        """Cancel the block, in any task, if the client hangs up after sending the body."""
        with anyio.CancelScope() as scope, contextlib.suppress(ClientDisconnect):
            self._cancel_scopes.append(scope)
            if self._has_left:
                scope.cancel()
            yield

    @property
    def query(self) -> dict[str, str]:
        # A file's name may hold bytes that are not UTF-8, which Starlette would replace.
        text = self.request.scope["query_string"].decode("latin-1")
        return dict(parse_qsl(text, keep_blank_values=True, errors="surrogateescape"))

    async def chunks(self, max_bytes: int, limit_name: str) -> AsyncIterator[bytes]:
        """The body as it arrives. One that is declared too large is refused unread."""
        too_large = Failure(Code.TOO_LARGE, f"the body is over {limit_name}, {max_bytes:,} bytes")
        if int(self.request.headers.get("content-length", 0)) > max_bytes:
            raise too_large
        stream = self.request.stream()
        while chunk := await self._next(stream):
            if (max_bytes := max_bytes - len(chunk)) < 0:
                raise too_large
            yield chunk
        self._watcher = asyncio.create_task(self._watch())

    async def body(self, max_bytes: int, limit_name: str) -> bytes:
        whole = io.BytesIO()  # which, unlike a list or a bytearray, gives bytes with no copy
        async for chunk in self.chunks(max_bytes, limit_name):
            whole.write(chunk)
        return whole.getvalue()

    async def fields(self, known: Collection[str] = ()) -> dict[str, Any]:
        """The body as a JSON object, which may be absent. A field is never silently ignored."""
        body = await self.body(MAX_JSON_BYTES, "the limit for JSON")
        try:
            fields = json.loads(body) if body.strip() else {}
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise ValueError("the body must be a JSON object")
        if fields.keys() - known:
            raise ValueError(
                f"the body has an unknown field; it takes {', '.join(known) or 'none'}"
            )
        return fields

    async def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self.has_answered = True
        # Files and output are a stranger's, so no browser or cache may make anything of them.
        fixed = {"x-content-type-options": "nosniff", "cache-control": "no-store"}
        pairs = [(name.encode(), value.encode()) for name, value in {**fixed, **headers}.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """In slices, so that a slow client holds up its handler rather than filling a buffer."""
        for start in range(0, len(data) or 1, _SLICE_BYTES):
            if start:
                await asyncio.sleep(0)  # sending need not yield, and others are waiting
            end = start + _SLICE_BYTES
            more = not last or end < len(data)
            await self._send(
                {"type": "http.response.body", "body": data[start:end], "more_body": more}
            )

    async def answer(self, data: bytes, media_type: str, status: int = 200, **headers: str) -> None:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        sized = {"content-type": media_type, "content-length": str(len(data))}
        await self.begin(status, sized | named)
        await self.write(data, last=True)

    async def answer_json(self, fields: object, status: int = 200, **headers: str) -> None:
        await self.answer(json_line(fields), "application/json", status, **headers)

    async def _next(self, stream: AsyncIterator[bytes]) -> bytes:
        try:
            async with asyncio.timeout(_BODY_PAUSE_SECONDS):
                return await anext(stream, b"")
        except TimeoutError:
            why = f"none of the body came for {_BODY_PAUSE_SECONDS} seconds"
            raise Failure(Code.BODY_TIMEOUT, why) from None

    async def _watch(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        self._has_left = True
        for scope in self._cancel_scopes:
            scope.cancel()


def json_line(fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"
