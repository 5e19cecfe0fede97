"""The network backend bound to httpcore's own classes and errors, blocking and async."""

from __future__ import annotations

import ssl
import time
from collections.abc import Awaitable
from functools import partial
from typing import Any, NoReturn, TypeVar, Unpack

import anyio
import httpcore
import httpx

from safefetch.decisions import OnDecision, report_allow, report_refusal
from safefetch.errors import Blocked, Reason, restated
from safefetch.net.backend import Backend, NetworkStream
from safefetch.net.dial import Route
from safefetch.net.runtimes import BLOCKING, Runtime, current_async_runtime, run_blocking
from safefetch.net.stream import READ_SIZE
from safefetch.rules.budget import Budget, Caps
from safefetch.rules.url import origin_url
from safefetch.settings import DestinationOptions, SocketOptions, check_names, documented

T = TypeVar("T")

_NO_DEADLINE = Caps(budget_seconds=None)  # a connection outlives its requests


class _BaseBackend:
    @documented(DestinationOptions)
    def __init__(self, **settings: Unpack[DestinationOptions]) -> None:
        """Hold the settings for every connection.

        Raises:
            TypeError: A keyword is unknown. Budgets are among those, as they belong to requests.
        """
        check_names(settings, DestinationOptions)
        self._route = Route.from_settings(settings)
        self._on_decision = settings.get("on_decision")

    async def _connect(self, runtime: Runtime, host: str, port: int, *rest: Any) -> _AsyncStream:
        # httpcore does not say which scheme it means. The stream checks that once it shows.
        allowed = self._route.policy.allow_schemes
        is_http = "https" not in allowed or (port == 80 and "http" in allowed)

        async def connect() -> NetworkStream:
            budget = Budget(_NO_DEADLINE, origin_url("http" if is_http else "https", host, port))
            on_allow = partial(report_allow, self._on_decision)
            backend = Backend(self._route, runtime, budget, on_allow)
            return await backend.connect_tcp(host, port, *rest)

        stream = await _as_httpcore(connect(), self._on_decision)
        return _AsyncStream(stream, self._route, self._on_decision)

    def _refuse_unix_socket(self) -> NoReturn:
        refusal = Blocked("Refused a Unix socket: it has no address to judge.", Reason.SCHEME)
        report_refusal(self._on_decision, refusal)
        raise refusal


class SafeBackend(_BaseBackend, httpcore.NetworkBackend):
    """For `httpcore.ConnectionPool(network_backend=...)`: it resolves, judges and pins.

    A refusal is `Blocked`, and other failures are httpcore's errors. It sees connections, not
    requests, so it has no budgets and no header rules. Give a proxy to it, never to the pool.
    """

    def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: SocketOptions | None = None,
    ) -> httpcore.NetworkStream:
        """Connect to a judged address of `host`. `timeout` covers the lookup too."""
        connecting = self._connect(BLOCKING, host, port, timeout, local_address, socket_options)
        return _BlockingStream(run_blocking(connecting))

    def connect_unix_socket(self, *_: Any, **__: Any) -> NoReturn:
        """Always raises `Blocked`."""
        self._refuse_unix_socket()

    def sleep(self, seconds: float) -> None:
        """Between the pool's retries."""
        time.sleep(seconds)


class AsyncSafeBackend(_BaseBackend, httpcore.AsyncNetworkBackend):
    """`SafeBackend` for `httpcore.AsyncConnectionPool`, under asyncio or trio."""

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: SocketOptions | None = None,
    ) -> httpcore.AsyncNetworkStream:
        """Connect to a judged address of `host`. `timeout` covers the lookup too."""
        runtime = current_async_runtime()
        return await self._connect(runtime, host, port, timeout, local_address, socket_options)

    async def connect_unix_socket(self, *_: Any, **__: Any) -> NoReturn:
        """Always raises `Blocked`."""
        self._refuse_unix_socket()

    async def sleep(self, seconds: float) -> None:
        """Between the pool's retries."""
        await anyio.sleep(seconds)


class _AsyncStream(httpcore.AsyncNetworkStream):
    def __init__(self, stream: NetworkStream, route: Route, on_decision: OnDecision | None) -> None:
        self._stream, self._route, self._on_decision = stream, route, on_decision
        self._scheme = "http"
        self._unread = b""

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> _AsyncStream:
        url, self._scheme = self._stream.budget.url, "https"
        self._check_scheme()
        if (server_hostname or url.name).lower() not in (url.host, url.name):
            self._refuse(Reason.UNSAFE_REQUEST, "TLS would name another host than was judged.")
        await _as_httpcore(self._stream.start_tls(ssl_context, url.name, timeout))
        return self

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        data = self._unread or await _as_httpcore(self._stream.read(READ_SIZE, timeout))
        self._unread = data[max_bytes:]
        return data[:max_bytes]

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._check_scheme()
        await _as_httpcore(self._stream.write(buffer, timeout))

    async def aclose(self) -> None:
        self._stream.close()

    def get_extra_info(self, info: str) -> Any:
        return (info == "is_readable" and bool(self._unread)) or self._stream.get_extra_info(info)

    def _check_scheme(self) -> None:
        if self._scheme not in self._route.policy.allow_schemes:
            self._refuse(Reason.SCHEME, f"{self._scheme} is not in allow_schemes.")

    def _refuse(self, reason: Reason, why: str) -> NoReturn:
        self._stream.close()
        refusal = self._stream.budget.url._replace(scheme=self._scheme).refusal(reason, why)
        report_refusal(self._on_decision, refusal)
        raise refusal


class _BlockingStream(httpcore.NetworkStream):
    def __init__(self, stream: _AsyncStream) -> None:
        self._stream = stream

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> _BlockingStream:
        run_blocking(self._stream.start_tls(ssl_context, server_hostname, timeout))
        return self

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return run_blocking(self._stream.read(max_bytes, timeout))

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        run_blocking(self._stream.write(buffer, timeout))

    def close(self) -> None:
        run_blocking(self._stream.aclose())

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)


async def _as_httpcore(step: Awaitable[T], on_decision: OnDecision | None = None) -> T:
    """A refusal stays what it is: httpcore would retry its own kind of error, and reword it."""
    try:
        return await step
    except Blocked as refusal:
        report_refusal(on_decision, refusal)
        raise
    except httpx.TransportError as error:
        raise restated(getattr(httpcore, type(error).__name__), error) from error
