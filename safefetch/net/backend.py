"""`dial` in the shape of an httpcore network backend. Every client connection is opened here.

These are httpcore's async interfaces over any runtime. `safefetch.httpcore` binds them to
httpcore's classes and errors, so that the rest of safefetch need not import it.
"""

from __future__ import annotations

import ssl
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import httpx

from safefetch.errors import Phase, failure
from safefetch.net.dial import Route, dial, network_error
from safefetch.net.runtimes import Runtime, TimeUp
from safefetch.net.stream import Stream
from safefetch.net.tls import TlsStream, handshake_hint
from safefetch.rules.budget import Budget
from safefetch.rules.url import Url, origin_url
from safefetch.settings import SocketOptions

_WRITE_SLICE = 64 * 1024
_BYTES_BETWEEN_CHECKPOINTS = 16 * _WRITE_SLICE


class Backend:
    """Opens connections for one scheme, within one request's budget."""

    def __init__(
        self,
        route: Route,
        runtime: Runtime,
        budget: Budget,
        on_allow: Callable[[Url, str | None], object],
        whole: bool = False,
    ) -> None:
        self._route, self._runtime, self._budget = route, runtime, budget
        self._on_allow, self._whole = on_allow, whole

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: SocketOptions | None = None,
    ) -> NetworkStream:
        route, runtime, budget = self._route, self._runtime, self._budget
        url = budget.url
        if (host, port) != (url.host, url.port):
            url = origin_url(url.scheme, host, port)
        if local_address or socket_options:
            route = copy(route)
            route.socket_settings = (local_address, tuple(socket_options or ()))
        until, on_allow = budget.until(Phase.LOOKUP, timeout), partial(self._on_allow, url)
        stream = await dial(
            route, url, runtime, budget, until, whole=self._whole, on_allow=on_allow
        )
        if stream.early_data:  # it would be taken for the response
            stream.close()
            message = "Data came through the proxy's tunnel before any was sent."
            raise failure(httpx.ConnectError, message, phase=Phase.CONNECT, permanent=True)
        return NetworkStream(stream, runtime, budget)


class NetworkStream:
    """A connection whose waits end at the deadline, and whose errors are httpx's, with a phase."""

    def __init__(self, stream: Stream, runtime: Runtime, budget: Budget) -> None:
        self.stream, self.runtime = stream, runtime
        self.budget = budget  # of the request that is using it

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> NetworkStream:
        try:
            until = self.budget.until(Phase.TLS, timeout)
            self.stream = secured = TlsStream(self.stream, ssl_context, server_hostname)
            await secured.handshake(until)
        except BaseException as error:
            self.close()
            if isinstance(error, TimeUp):
                raise self.budget.out_of_time(Phase.TLS, until) from None
            if isinstance(error, OSError):
                what = f"TLS with {self.budget.url.shown} failed"
                raise network_error(Phase.TLS, what, error, handshake_hint(error)) from error
            raise
        return self

    async def read(self, size: int, timeout: float | None = None) -> bytes:
        """Reads about `size` bytes at most: TLS may finish a record that it had begun."""
        until = self.budget.until(Phase.RECEIVE, timeout)
        try:
            return (await self.stream.borrow(until, size)).tobytes()
        except TimeUp:
            raise self.budget.out_of_time(Phase.RECEIVE, until) from None
        except OSError as error:
            what = f"Could not read from {self.budget.url.shown}"
            raise network_error(Phase.RECEIVE, what, error) from error

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        """`timeout` starts again for each slice, so it ends a stall but not a slow upload."""
        for offset in range(0, len(buffer), _WRITE_SLICE):
            if offset and offset % _BYTES_BETWEEN_CHECKPOINTS == 0:
                await self.runtime.checkpoint()
            until = self.budget.until(Phase.SEND, timeout)
            try:
                await self.stream.write(buffer[offset : offset + _WRITE_SLICE], until)
            except TimeUp:
                raise self.budget.out_of_time(Phase.SEND, until) from None
            except OSError as error:
                what = f"Could not write to {self.budget.url.shown}"
                raise network_error(Phase.SEND, what, error) from error

    def close(self) -> None:
        self.stream.close()
        # A response or error that is kept refers to this, and TLS has buffers of up to 300 kB.
        while isinstance(self.stream, TlsStream):
            self.stream = self.stream.inner

    def get_extra_info(self, info: str) -> Any:
        match info:
            case "ssl_object" if isinstance(self.stream, TlsStream):
                return self.stream.session
            case "is_readable":
                return self.stream.has_input()
            case "socket":
                return self.stream.socket
            case "client_addr":
                return self.stream.socket.getsockname()
            case "server_addr":
                return self.stream.socket.getpeername()
        return None
