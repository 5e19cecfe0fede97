"""Lets the tools that patch httpx see our requests: mocks, recorders and tracers.

pytest-httpx, vcrpy and OpenTelemetry patch `httpx.HTTPTransport`, and respx patches
`httpcore.ConnectionPool`. The engine uses neither, so a mocked test would reach the real server.
While either is patched, a hop goes through a stock transport and pool whose one "connection" is
the engine:

    hop -> HTTPTransport (patched) -> ConnectionPool (patched) -> header rules again -> engine

Whatever a tool adds or passes on is therefore still guarded, and what a mock answers is decoded
and counted like any body.
"""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any
from urllib.parse import urlsplit

import httpx

from safefetch.client.engine import Engine
from safefetch.client.exchange import Exchange
from safefetch.http1.responses import ResponseHead
from safefetch.net.runtimes import Runtime, run_blocking
from safefetch.rules.budget import Budget, Caps
from safefetch.rules.chain import Hop, Request, as_changed
from safefetch.rules.url import origin_url

_NONE: Mapping[str, Any] = {}
_NO_CAPS = Caps(budget_bytes=None, budget_seconds=None)
# By `Runtime.is_async`.
_METHODS = ("handle_request", "handle_async_request")
_POOLS = ("ConnectionPool", "AsyncConnectionPool")


class Patches:
    """The patches on one family, httpx or httpx2.

    With `is_decoded`, a mocked body is taken as it is, whatever its `Content-Encoding` says.
    """

    def __init__(self, family: ModuleType, is_decoded: bool = False) -> None:
        self.family, self.is_decoded = family, is_decoded
        self.core_name = family.__name__.replace("httpx", "httpcore")
        self.transports = (family.HTTPTransport, family.AsyncHTTPTransport)

    def send(
        self,
        engine: Engine,
        hop: Hop,
        runtime: Runtime,
        extensions: Mapping[str, Any] = _NONE,
        truncate: bool = False,
        as_typed: object = None,
    ) -> Coroutine[Any, Any, Exchange]:
        """`Engine.send`, through any patches. `as_typed` is the URL as the caller spelt it."""
        is_async = runtime.is_async
        pool = getattr(sys.modules.get(self.core_name), _POOLS[is_async], None)
        is_pool_patched = pool is not None and _is_patched(pool, _METHODS[is_async])
        if not (is_pool_patched or _is_patched(self.transports[is_async], _METHODS[is_async])):
            return engine.send(hop, runtime, extensions, truncate)
        connection = _EngineConnection(self, engine, hop, runtime, truncate)
        return connection.send_from_above(pool if is_pool_patched else None, extensions, as_typed)


HTTPX = Patches(httpx)


def _is_patched(kind: type, name: str) -> bool:
    """Told by the function's code, since a patch may be older than our import and copy names."""
    method = kind.__dict__.get(name)
    return type(method) is not FunctionType or method.__code__.co_qualname != (
        f"{kind.__name__}.{name}"
    )


class _EngineConnection:
    """The engine in the shape of an httpcore connection, for one hop."""

    def __init__(
        self, patches: Patches, engine: Engine, hop: Hop, runtime: Runtime, truncate: bool
    ) -> None:
        self._patches, self._engine, self._hop = patches, engine, hop
        self._runtime, self._truncate = runtime, truncate
        self._body: _RealBody | None = None
        self._failure: tuple[BaseException, BaseException | None] | None = None

    async def send_from_above(
        self, pool_class: Any, extensions: Mapping[str, Any], as_typed: object
    ) -> Exchange:
        # So that no mock can make a test pass with a URL that production would refuse.
        self._engine.route.check(self._hop.request.url)
        is_async = self._runtime.is_async
        transport = object.__new__(self._patches.transports[is_async])
        transport._pool = self  # private to httpx, but the tools themselves rely on it
        if pool_class is not None:
            transport._pool = pool_class()
            transport._pool.create_connection = lambda origin: self
        request = _family_request(self._patches.family, self._hop.request, extensions, as_typed)
        self._given_url = (request.url.raw_scheme, request.url.raw_host, request.url.port)
        self._given_target = request.url.raw_path
        try:
            answer = getattr(transport, _METHODS[is_async])(request)
            return await self._exchange_for(await answer if is_async else answer)
        except BaseException as error:
            if self._body is not None:
                await self._body.aclose()
            if self._failure is not None and error is self._failure[0]:
                error.__cause__ = self._failure[1]  # httpcore's pool erases it
            raise

    async def _exchange_for(self, response: Any) -> Exchange:
        hop, body = self._hop, self._body
        if body is not None:
            real = body.exchange
            is_same = response.extensions.get("network_stream") is real.extensions["network_stream"]
            if is_same and not body.was_read:
                return real
            await body.aclose()
            if is_same:  # a recorder has read it, and it was counted then
                hop = real.hop._replace(budget=Budget(_NO_CAPS, hop.request.url))
                hop.budget.started = real.hop.budget.started
        if self._patches.is_decoded and response.headers.pop("Content-Encoding", None):
            response.headers.pop("Content-Length", None)
        source = _MockedBody(response.stream, self._runtime.is_async)
        on_decision = self._engine.on_decision
        exchange = _ReplayedExchange(
            hop, _head_of(response), source, self._runtime, on_decision, self._truncate
        )
        exchange.was_truncated = body is not None and body.exchange.truncated
        exchange.extensions = {**exchange.extensions, **response.extensions}
        return exchange

    async def handle_async_request(self, request: Any) -> Any:
        """Send what the tools passed on. `request` and the result are httpcore's."""
        try:
            hop = as_changed(self._hop, self._read(request))
            real = await self._engine.send(hop, self._runtime, request.extensions, self._truncate)
        except BaseException as error:
            self._failure = error, error.__cause__
            raise
        self._body = _RealBody(real)
        return import_module(self._patches.core_name).Response(
            real.status, headers=real.headers, content=self._body, extensions=real.extensions
        )

    def handle_request(self, request: Any) -> Any:
        return run_blocking(self.handle_async_request(request))

    def _read(self, request: Any) -> Request:
        url, given = self._hop.request.url, request.url
        if (given.scheme, given.host, given.port) != self._given_url:
            moved = origin_url(given.scheme.decode(), given.host.decode(), given.origin.port)
            url = moved._replace(target=url.target)
        if given.target != self._given_target:
            url = url._replace(target=given.target.decode("ascii"))
        stream = request.stream
        body = b"".join(stream) if isinstance(stream, self._patches.family.ByteStream) else stream
        return Request(request.method.decode(), url, request.headers, body)

    # What a pool asks of its connection.

    def can_handle_request(self, origin: Any) -> bool:
        return True

    is_available = is_connected = lambda self: True
    is_closed = is_idle = has_expired = lambda self: False


class _RealBody:
    """The engine's body, as httpcore would hand it to the tools."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self.was_read = exchange, False

    def __iter__(self) -> Iterator[bytes]:
        self.was_read = True
        while piece := run_blocking(self.exchange.read()):
            yield piece

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self.was_read = True
        while piece := await self.exchange.read():
            yield piece

    def close(self) -> None:
        run_blocking(self.aclose())

    async def aclose(self) -> None:
        await self.exchange.aclose()


class _MockedBody:
    """A tool's body, as a `BodySource`."""

    def __init__(self, stream: Any, is_async: bool) -> None:
        self._stream, self._is_async = stream, is_async
        self._pieces: Any = aiter(stream) if is_async else iter(stream)

    async def read_body(self) -> bytes | None:
        piece: bytes | None
        piece = await anext(self._pieces, None) if self._is_async else next(self._pieces, None)
        return piece

    def release(self, may_reuse: bool = False) -> None:
        if not self._is_async:  # an async one cannot be closed without waiting
            self._stream.close()


class _ReplayedExchange(Exchange):
    was_truncated = False  # on its way to a recorder

    @property
    def truncated(self) -> bool:
        return self.was_truncated or super().truncated


def _family_request(
    family: ModuleType, request: Request, extensions: Mapping[str, Any], as_typed: object
) -> Any:
    url, body = request.url, request.body
    target = url.target
    # A mock for "https://a.test" does not match "https://a.test/", nor the other way round.
    with suppress(ValueError):
        typed = urlsplit(str(as_typed))
        if typed.netloc and not typed.path:
            target = target.removeprefix("/")
    if isinstance(body, bytes):
        body = family.ByteStream(body)
    elif not isinstance(body, family.SyncByteStream | family.AsyncByteStream):
        body = family.Request("POST", "/", content=body).stream
    options = {"headers": request.headers, "stream": body, "extensions": extensions}
    try:
        built = family.Request(request.method, url.origin + target, **options)
    except family.InvalidURL:  # httpx escapes more than a browser, and may pass its length limit
        built = family.Request(request.method, url.origin, **options)
    if isinstance(request.body, bytes):
        built.read()
    return built


def _head_of(response: Any) -> ResponseHead:
    lines = b"".join(b"\r\n%b: %b" % header for header in response.headers.raw)
    version, reason = response.http_version.encode(), response.reason_phrase.encode()
    head = ResponseHead(version, response.status_code, reason, lines)
    length = b"".join(head.values(b"content-length")[:1])
    head.length = int(length) if length.isdigit() else None
    head.is_chunked, head.keeps_alive = head.length is None, False
    head.content_encoding = b",".join(head.values(b"content-encoding")).lower()
    return head
