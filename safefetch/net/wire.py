"""One connection's bytes, under the deadline and the framing bound of the request using it."""

from __future__ import annotations

import re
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
from safefetch.rules.budget import FRAMING_PER_CHUNK, MAX_FRAMING_BYTES, Budget
from safefetch.rules.url import Url

_BLANK_LINE = re.compile(rb"\n\r?\n")


class Wire:
    """Bytes that follow a response would be taken for the next one, and httpcore does not say
    whether its parser holds any. So the wire works that out: see `ended_cleanly`."""

    def __init__(self, route: Route, url: Url, runtime: Runtime) -> None:
        self.route, self.url, self.runtime = route, url, runtime
        self.stream: Stream | None = None
        self.address: str | None = None

    def begin(self, budget: Budget, on_allow: Callable[[str | None], None]) -> None:
        """Bind the wire to a new request."""
        self.budget = budget
        self.may_wait = True
        self.received = 0
        self._on_allow = on_allow
        self._body_bytes = self._body_chunks = self._head_bytes = 0
        self._head_tail = self._held_back = b""
        self._last_was_one_byte = False
        if self.stream is not None:
            on_allow(self.address)

    def count_body(self, size: int) -> None:
        self._body_bytes += size
        self._body_chunks += 1

    @property
    def ended_cleanly(self) -> bool:
        """Whether the finished response took up exactly the bytes that were received.

        Either the sizes add up, or the parser had to ask for the very last byte.
        """
        return not self._held_back and (
            self._last_was_one_byte or self.received == self._head_bytes + self._body_bytes
        )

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
        if self._held_back:
            data, self._held_back = memoryview(self._held_back), b""
        else:
            data = await self._receive(timeout)
            # A chunked or bodiless response ends with a blank line; make the parser ask for it.
            if len(data) > 1 and (b"\n" + data[-3:]).endswith((b"\n\r\n", b"\n\n")):
                data, self._held_back = data[:-1], bytes(data[-1:])
        self._last_was_one_byte = len(data) == 1
        return data

    async def write(self, data: bytes, timeout: float | None) -> None:
        assert self.stream is not None
        until = self.budget.until(timeout)
        try:
            await self.stream.write(data, until)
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

    async def _receive(self, timeout: float | None) -> memoryview:
        assert self.stream is not None
        if not self.may_wait:
            raise failure(httpx.ReadError, "The response was closed.")
        framing = self.received - self._body_bytes - self._body_chunks * FRAMING_PER_CHUNK
        if framing > MAX_FRAMING_BYTES:
            raise self.budget.out_of_framing()
        until = self.budget.until(timeout)
        try:
            # Small until the body begins: the parser works through a read without a pause.
            data = await self.stream.borrow(
                until, BULK_READ_SIZE if self._body_bytes else READ_SIZE
            )
        except TimeUp:
            raise timeout_error(httpx.ReadTimeout, "reading from", self.budget, until) from None
        except OSError as error:
            raise network_error(
                httpx.ReadError, f"Could not read from {self.url.shown}", error
            ) from error
        if not self._head_bytes:
            self._find_end_of_head(data)
        self.received += len(data)
        return data

    def _find_end_of_head(self, data: memoryview) -> None:
        searched = self._head_tail + data if self._head_tail else data
        if blank_line := _BLANK_LINE.search(searched):
            self._head_bytes = self.received - len(self._head_tail) + blank_line.end()
        else:
            self._head_tail = bytes(searched[-2:])
