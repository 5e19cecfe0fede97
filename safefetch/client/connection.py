"""An httpcore connection behind one set of coroutines, whether it is sync or async."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from contextlib import nullcontext, suppress
from typing import Any, cast

import h11
import httpcore
import httpx

from safefetch.client.backend import AsyncGuardedBackend, GuardedBackend
from safefetch.client.wire import Wire
from safefetch.errors import failure
from safefetch.net.route import Route
from safefetch.net.runtime import Runtime, TimeUp
from safefetch.rules.chain import Request
from safefetch.rules.text import printable
from safefetch.rules.url import Url

_PROTOCOL_ERRORS = (httpcore.RemoteProtocolError, httpcore.LocalProtocolError, h11.ProtocolError)
_HEAD_TOO_LARGE = 431
_MOST_CHUNKS_TO_DISCARD = 64
_NO_LOCK = nullcontext()


def _drop_state_lock(core: Any) -> None:
    """The pool lends a connection to one request at a time, so httpcore's lock guards nothing,
    and its two turns of the event loop are a tenth of a small fetch. These names are private
    to httpcore: if they change, only that time is lost."""
    inner = getattr(core, "_connection", None)
    if inner is not None:
        inner._state_lock = _NO_LOCK


class Connection:
    def __init__(self, route: Route, url: Url, runtime: Runtime) -> None:
        self.wire = Wire(route, url, runtime)
        self._is_async = runtime.is_async
        self._origin = origin = httpcore.Origin(url.scheme.encode(), url.name.encode(), url.port)
        self._core: Any
        if runtime.is_async:
            backend = AsyncGuardedBackend(self.wire)
            self._core = httpcore.AsyncHTTPConnection(
                origin, route.ssl_context, network_backend=backend
            )
        else:
            self._core = httpcore.HTTPConnection(
                origin, route.ssl_context, network_backend=GuardedBackend(self.wire)
            )

    async def send(
        self, request: Request, target: str, extensions: Mapping[str, Any]
    ) -> httpcore.Response:
        origin, body = self._origin, request.body
        is_awaited = self._is_async and not isinstance(body, bytes)
        url = httpcore.URL(
            scheme=origin.scheme, host=origin.host, port=origin.port, target=target.encode()
        )
        core_request = httpcore.Request(
            request.method.encode(),
            url,
            headers=request.headers,
            content=self._on_time(body) if is_awaited else body,
            extensions=dict(extensions),
        )
        try:
            if self._is_async:
                response = await self._core.handle_async_request(core_request)
                _drop_state_lock(self._core)
            else:
                response = self._core.handle_request(core_request)
        except _PROTOCOL_ERRORS as error:
            raise self._protocol_error(error) from None
        self._has_read_body = False
        self._body: Any = response.stream
        self._chunks: Any = aiter(self._body) if self._is_async else iter(self._body)
        return cast(httpcore.Response, response)

    async def next_chunk(self) -> bytes | None:
        """A piece of the body as received, or None at its end."""
        chunk: bytes | None
        try:
            chunk = await anext(self._chunks, None) if self._is_async else next(self._chunks, None)
        except _PROTOCOL_ERRORS as error:
            raise self._protocol_error(error) from None
        if chunk is None:
            self._has_read_body = True
        else:
            self.wire.body_bytes += len(chunk)
        return chunk

    async def end_response(self) -> bool:
        """Drop what has arrived of the body. Returns whether another request may follow."""
        if self.wire.stream is None:  # a mock answered
            return False
        if not self._has_read_body and not await self._discard_body():
            return False
        if self._is_async:
            await self._body.aclose()
        else:
            self._body.close()
        self._body = self._chunks = None  # an idle connection must not keep a request's body alive
        # Bytes that came after the response would be taken for the next one.
        return bool(self._core.is_idle()) and self.wire.framing.is_exactly_one_response(
            self.wire.body_bytes
        )

    def is_stale(self) -> bool:
        """An idle connection with anything to read has been closed, or has spoken out of turn."""
        return bool(self.wire.extra_info("is_readable"))

    def close(self) -> None:
        self.wire.close()

    async def _on_time(self, body: Any) -> AsyncIterator[bytes]:
        """An upload may itself be waiting on a server."""
        pieces, wire = aiter(body), self.wire
        try:
            while (
                piece := await wire.runtime.finish(anext(pieces, None), wire.budget.until())
            ) is not None:
                yield piece
        except TimeUp:
            raise wire.budget.out_of_time() from None

    async def _discard_body(self) -> bool:
        """Running httpcore's generators to their end, or into an error, leaves none suspended."""
        self.wire.may_wait = False
        with suppress(httpx.TransportError):
            for _ in range(_MOST_CHUNKS_TO_DISCARD):
                if await self.next_chunk() is None:
                    return True
        return False

    def _protocol_error(self, error: Exception) -> httpx.TransportError:
        shown = self.wire.url.shown
        if not isinstance(error, httpcore.RemoteProtocolError):
            # h11 quotes the header at fault, whose value may be a secret.
            what = str(error).partition(" b'")[0].partition(' b"')[0]
            return failure(httpx.LocalProtocolError, f"Bad request to {shown}: {printable(what)}")
        if error.args and getattr(error.args[0], "error_status_hint", None) == _HEAD_TOO_LARGE:
            return self.wire.budget.out_of_framing()
        # It quotes the server's bytes too, and they are no text for a model to read.
        what = str(error).partition("bytearray(")[0].partition(" b'")[0].partition(' b"')[0]
        message = f"Bad response from {shown}: {printable(what.rstrip(': '), limit=200)}"
        return failure(httpx.RemoteProtocolError, message)
