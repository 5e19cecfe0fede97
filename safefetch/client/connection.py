"""One HTTP/1.1 connection: it is opened, sends a request, and reads the response's bytes."""

from __future__ import annotations

import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

import httpx

from safefetch.client.trace import Trace
from safefetch.errors import Phase, drop_locals, failure
from safefetch.http1.framing import BadMessage, TooMuchFraming
from safefetch.http1.responses import ResponseHead, ResponseParser
from safefetch.http1.writing import RequestWriter
from safefetch.net.backend import Backend, NetworkStream
from safefetch.net.runtimes import TimeUp
from safefetch.net.stream import BULK_READ_SIZE, READ_SIZE
from safefetch.rules.budget import Budget
from safefetch.rules.chain import Body
from safefetch.rules.url import Url

# Less than a bulk read, since the parser works through 1xx replies and chunks without a pause.
_FIRST_READ_SIZE = 128 * 1024

Timeouts = Mapping[str, float | None]
"""httpx's, by step: pool, connect, write and read."""


async def open_connection(
    backend: Backend, url: Url, context: ssl.SSLContext, timeouts: Timeouts, trace: Trace | None
) -> Connection:
    timeout = timeouts.get("connect")
    if trace:
        await trace.start("connection.connect_tcp", host=url.host, port=url.port, timeout=timeout)
    stream = await backend.connect_tcp(url.host, url.port, timeout)
    try:
        if trace:
            await trace.complete(stream)
        if url.scheme == "https":
            context.set_alpn_protocols(["http/1.1"])  # some servers hang up on no offer
            if trace:
                details = {"ssl_context": context, "server_hostname": url.name, "timeout": timeout}
                await trace.start("connection.start_tls", **details)
            await stream.start_tls(context, url.name, timeout)
            if stream.get_extra_info("ssl_object").selected_alpn_protocol() == "h2":
                message = "The TLS context offers a protocol other than HTTP/1.1."
                raise failure(httpx.ConnectError, message, phase=Phase.TLS, permanent=True)
            if trace:
                await trace.complete(stream)
    except BaseException:
        stream.close()
        raise
    return Connection(stream)


class Connection:
    """Lent to one request at a time. Its errors are httpx's, each with its phase."""

    def __init__(self, stream: NetworkStream) -> None:
        self.stream = stream
        self.has_replied = False  # to the request that is using it
        self._parser = ResponseParser()
        self._may_continue = False
        self._read_timeout: float | None = None

    async def send(
        self,
        method: bytes,
        writer: RequestWriter,
        body: Body,
        budget: Budget,
        timeouts: Timeouts,
        trace: Trace | None,
    ) -> ResponseHead:
        """Send a request, and read the head of its final response."""
        stream, parser = self.stream, self._parser
        stream.budget, self.has_replied, self._may_continue = budget, False, False
        try:
            if isinstance(body, bytes) and len(body) < READ_SIZE and not trace:
                data = writer.head + writer.body(body) + writer.end()
                await stream.write(data, timeouts.get("write"))
            else:
                await self._send_in_pieces(writer, body, timeouts.get("write"), trace)
            self._may_continue = writer.keeps_alive
        except httpx.WriteError:
            pass  # the server may have said why it stopped listening
        except BadMessage as error:
            raise bad_request(budget.url, error) from None
        if trace:
            await trace.start("http11.receive_response_headers", request=trace.request)
        self._read_timeout = timeouts.get("read")
        try:
            while True:
                if not (data := await stream.read(_FIRST_READ_SIZE, self._read_timeout)):
                    if head := parser.unfinished_response(method):
                        return head
                    when = "in the middle of its headers" if self.has_replied else "without a reply"
                    raise self._closed_early(when)
                self.has_replied = True
                parser.buffer += data
                while (head := parser.next_response(method)) is not None:
                    if head.status >= 200:
                        return head
                    if head.status == 101:
                        raise BadMessage("it switches protocols, which nothing asked for")
        except BadMessage as error:
            raise self._bad_response(error) from None

    async def read_body(self) -> bytes | None:
        """The next piece of the body as it was sent, or None at its end."""
        parser = self._parser
        try:
            while parser.in_body:
                if parser.buffer and (piece := parser.next_body()):
                    return piece
                if not parser.in_body:
                    break
                if parser.has_tiny_chunks:
                    await self.stream.runtime.checkpoint()
                size = READ_SIZE if parser.has_tiny_chunks else BULK_READ_SIZE
                if data := await self.stream.read(size, self._read_timeout):
                    parser.buffer += data
                elif parser.may_end_here():
                    break
                else:
                    raise self._closed_early("before the end of the body")
        except BadMessage as error:
            raise self._bad_response(error) from None
        return None

    def end_response(self) -> bool:
        """Drop what has arrived of the body. Returns whether another request may follow."""
        if self._parser.in_body:
            with suppress(BadMessage):
                self._parser.next_body()
        return self._may_continue and self._parser.is_clean

    def is_stale(self) -> bool:
        """An idle connection with anything to read has been closed, or has spoken out of turn."""
        return self.stream.stream.has_input()

    def close(self) -> None:
        self._may_continue, self._parser.buffer = False, b""
        self.stream.close()

    async def _send_in_pieces(
        self, writer: RequestWriter, body: Any, timeout: float | None, trace: Trace | None
    ) -> None:
        write = self.stream.write
        if trace:
            await trace.start("http11.send_request_headers", request=trace.request)
        await write(writer.head, timeout)
        if trace:
            await trace.start("http11.send_request_body", request=trace.request)
        if self.stream.runtime.is_async and hasattr(body, "__aiter__"):
            pieces = aiter(body)
            while (piece := await self._on_time(pieces)) is not None:
                await write(writer.body(piece), timeout)
        else:
            for piece in (body,) if isinstance(body, bytes) else body:
                self.stream.budget.until(Phase.SEND)
                await write(writer.body(piece), timeout)
        await write(writer.end(), timeout)

    async def _on_time(self, pieces: AsyncIterator[bytes]) -> bytes | None:
        """An upload may itself be waiting on a server."""
        budget = self.stream.budget
        try:
            return await self.stream.runtime.finish(anext(pieces, None), budget.until(Phase.SEND))
        except TimeUp:
            raise budget.past_deadline(Phase.SEND) from None

    def _closed_early(self, when: str) -> httpx.TransportError:
        message = f"{self.stream.budget.url.shown} closed the connection {when}."
        return failure(httpx.RemoteProtocolError, message, phase=Phase.RECEIVE)

    def _bad_response(self, error: BadMessage) -> httpx.TransportError:
        drop_locals(error)  # it stays as the context, and the parser's frames hold the body
        if isinstance(error, TooMuchFraming):
            return self.stream.budget.out_of_framing()
        message = f"Bad response from {self.stream.budget.url.shown}: {error}."
        return failure(httpx.RemoteProtocolError, message, phase=Phase.RECEIVE, permanent=True)


def bad_request(url: Url, error: BadMessage) -> httpx.TransportError:
    message = f"Bad request to {url.shown}: {error}."
    return failure(httpx.LocalProtocolError, message, phase=Phase.SEND)
