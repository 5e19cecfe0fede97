"""One connection's bytes, under the deadline and the framing bound of the request using it."""

from __future__ import annotations

import ssl
from collections.abc import Callable
from typing import Any

import httpx

from safefetch.errors import failure
from safefetch.net.faults import network_error, timeout_error
from safefetch.net.route import Route
from safefetch.net.runtime import Runtime, TimeUp
from safefetch.net.stream import BULK_READ_SIZE, READ_SIZE, Stream
from safefetch.net.tls import TlsStream
from safefetch.rules.budget import Budget
from safefetch.rules.framing import Framing, TooMuchFraming
from safefetch.rules.url import Url

_WRITE_SLICE = 64 * 1024
_WRITES_BETWEEN_CHECKPOINTS = 16


class Wire:
    def __init__(self, route: Route, url: Url, runtime: Runtime) -> None:
        self.route, self.url, self.runtime = route, url, runtime
        self.stream: Stream | None = None
        self.address: str | None = None

    def begin(self, budget: Budget, on_allow: Callable[[str | None], None]) -> None:
        """Bind the wire to a new request."""
        self.budget = budget
        self.may_wait = True
        self.framing = Framing()
        self.body_bytes = 0  # counted by whoever reads the body
        self._on_allow = on_allow
        if self.stream is not None:
            on_allow(self.address)

    async def connect(self, timeout: float | None) -> None:
        route, url, runtime, budget = self.route, self.url, self.runtime, self.budget
        until = budget.until(timeout)
        addresses = await route.locate(url, runtime, budget, until)
        try:
            if route.forwards(url):
                self.stream = await route.open_to_proxy(runtime, budget, until)
            else:
                self.stream, self.address = await route.open(url, addresses, runtime, budget, until)
        finally:
            self._on_allow(self.address or (addresses[0].text if addresses else None))

    async def start_tls(self, context: ssl.SSLContext, timeout: float | None) -> None:
        assert self.stream is not None
        until = self.budget.until(timeout)
        try:
            self.stream = secured = TlsStream(self.stream, context, self.url.name)
            await secured.handshake(until)
        except TimeUp:
            raise timeout_error(httpx.ConnectTimeout, "greeting", self.budget, until) from None
        except OSError as error:
            raise network_error(
                httpx.ConnectError, f"TLS with {self.url.shown} failed", error
            ) from error

    async def read(self, timeout: float | None) -> memoryview:
        """The view is borrowed. httpcore copies it into its parser before anything else runs."""
        assert self.stream is not None
        if not self.may_wait:
            raise failure(httpx.ReadError, "The response was closed.")
        until = self.budget.until(timeout)
        try:
            # Small until the body begins: the parser works through 1xx replies without a pause.
            data = await self.stream.borrow(until, BULK_READ_SIZE if self.body_bytes else READ_SIZE)
            self.framing.feed(data)
        except TimeUp:
            raise timeout_error(httpx.ReadTimeout, "reading from", self.budget, until) from None
        except TooMuchFraming:
            raise self.budget.out_of_framing() from None
        except OSError as error:
            what = f"Could not read from {self.url.shown}"
            raise network_error(httpx.ReadError, what, error) from error
        return data

    async def write(self, data: bytes, timeout: float | None) -> None:
        """`timeout` starts again for each slice, so it ends a stall but not a slow upload."""
        assert self.stream is not None
        for count, offset in enumerate(range(0, len(data), _WRITE_SLICE), 1):
            if count % _WRITES_BETWEEN_CHECKPOINTS == 0:
                await self.runtime.checkpoint()
            until = self.budget.until(timeout)
            try:
                await self.stream.write(data[offset : offset + _WRITE_SLICE], until)
            except TimeUp:
                raise timeout_error(httpx.WriteTimeout, "writing to", self.budget, until) from None

    def close(self) -> None:
        if self.stream is not None:
            self.stream.close()

    def extra_info(self, name: str) -> Any:
        if self.stream is None:
            return None
        match name:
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
