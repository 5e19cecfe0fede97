"""The transports, apart from whether they extend httpx's classes or httpx2's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Unpack

import httpx

from safefetch.adapters.guard import Guard, TransportOptions
from safefetch.adapters.httpx_chain import HttpxChains, Step, read_url
from safefetch.adapters.httpx_response import TransportResponse
from safefetch.client.exchange import Exchange
from safefetch.client.patches import Patches
from safefetch.errors import Reason
from safefetch.net.runtimes import BLOCKING, Runtime, current_async_runtime, run_blocking
from safefetch.rules.chain import Request
from safefetch.settings import documented


class Family(NamedTuple):
    """httpx's classes or httpx2's, which do not mix."""

    patches: Patches
    response: type[TransportResponse]
    sync_body: Callable[[Exchange], Any]
    async_body: Callable[[Exchange], Any]
    translated: Callable[[httpx.RequestError], Exception]


class Transport:
    """What the sync and async transports share."""

    _family: ClassVar[Family]

    @documented(TransportOptions, send_credentials=True)
    def __init__(self, **options: Unpack[TransportOptions]) -> None:
        """Make a transport. An unknown keyword raises `TypeError`."""
        self._guard = Guard(options)
        self._chains = HttpxChains(self._guard.rules, isinstance(self, AsyncTransport))

    def _begin(self, request: Any) -> Step:
        """Check a request against the rules of its chain."""
        try:
            return self._chains.begin(request, self._read(request))
        except httpx.RequestError as error:
            self._guard.report(error)
            raise self._family.translated(error) from error.__cause__

    async def _send(self, request: Any, runtime: Runtime) -> Any:
        family, step = self._family, self._begin(request)
        try:
            exchange = await family.patches.send(
                self._guard.engine, step.hop, runtime, request.extensions, False, request.url
            )
        except BaseException as error:
            self._chains.failed(step)
            if not isinstance(error, httpx.RequestError):
                raise
            self._guard.report(error)
            raise family.translated(error) from error.__cause__
        body = (family.async_body if runtime.is_async else family.sync_body)(exchange)
        return family.response.of(exchange, self._chains.answered(step, request, exchange), body)

    def _read(self, request: Any) -> Request:
        url = read_url(request.url)
        server_name = request.extensions.get("sni_hostname")
        if server_name is not None and server_name not in (url.host, url.name):
            why = "the sni_hostname extension would change the name that TLS verifies."
            raise url.refusal(Reason.UNSAFE_REQUEST, why)
        stream = request.stream
        body = (
            b"".join(stream)
            if isinstance(stream, self._family.patches.family.ByteStream)
            else stream
        )
        return Request(request.method, url, request.headers.raw, body)


class SyncTransport(Transport):
    def handle_request(self, request: Any) -> Any:
        """Send one request through the guard. Raises `Blocked` or one of httpx's errors."""
        return run_blocking(self._send(request, BLOCKING))

    def close(self) -> None:
        """Close the idle connections. The transport can still be used."""
        self._guard.pool.close_idle()


class AsyncTransport(Transport):
    async def handle_async_request(self, request: Any) -> Any:
        """Send one request through the guard. Raises `Blocked` or one of httpx's errors."""
        return await self._send(request, current_async_runtime())

    async def aclose(self) -> None:
        """Close the idle connections. The transport can still be used."""
        self._guard.pool.close_idle()


class _AboveWrapper:
    """Stands between one of our clients and the caller's `wrap_transport`.

    It sees every hop, so it applies the chain's rules before the wrapper can hide one. What the
    wrapper is never given, it cannot leak.
    """

    def __init__(self, guarded: Transport, wrapper: Any) -> None:
        self._guarded, self._wrapper = guarded, wrapper

    def _before(self, request: Any) -> Step:
        step = self._guarded._begin(request)
        if step.hop.has_left:
            request.headers = type(request.headers)(step.hop.request.headers)
        return step

    def _after(self, step: Step, response: Any) -> Any:
        if response.has_redirect_location:
            self._guarded._chains.answered_above(step)
        return response


class AboveSyncWrapper(_AboveWrapper, httpx.BaseTransport):
    def handle_request(self, request: Any) -> Any:
        return self._after(self._before(request), self._wrapper.handle_request(request))

    def __enter__(self) -> AboveSyncWrapper:
        self._wrapper.__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        try:
            self._wrapper.__exit__(*details)
        finally:
            self._guarded._guard.pool.close_idle()

    def close(self) -> None:
        try:
            self._wrapper.close()
        finally:
            self._guarded._guard.pool.close_idle()  # a wrapper may not pass it on


class AboveAsyncWrapper(_AboveWrapper, httpx.AsyncBaseTransport):
    async def handle_async_request(self, request: Any) -> Any:
        return self._after(self._before(request), await self._wrapper.handle_async_request(request))

    async def __aenter__(self) -> AboveAsyncWrapper:
        await self._wrapper.__aenter__()
        return self

    async def __aexit__(self, *details: Any) -> None:
        try:
            await self._wrapper.__aexit__(*details)
        finally:
            self._guarded._guard.pool.close_idle()

    async def aclose(self) -> None:
        try:
            await self._wrapper.aclose()
        finally:
            self._guarded._guard.pool.close_idle()
