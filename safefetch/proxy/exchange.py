"""One plain HTTP request and its response, streamed in both directions."""

from __future__ import annotations

import secrets

import httpx

from safefetch.net.upstream import check_forwarded, forwarding_headers
from safefetch.proxy.origin import Origin
from safefetch.proxy.parsing import ResponseParser
from safefetch.proxy.relay import Relay
from safefetch.proxy.replies import Fault
from safefetch.rules.forwarding import CHUNKED, LAST_CHUNK, BadMessage, Response, as_chunk

_IDEMPOTENT = frozenset({b"GET", b"HEAD", b"OPTIONS", b"PUT", b"DELETE", b"TRACE"})
_MAX_INTERIM_RESPONSES = 32


class Exchange(Relay):
    path = b"/"
    _token = ""
    _may_retry = False
    _interim_responses = 0
    _is_chunking = False
    _keeps_client = False
    _keeps_origin = False

    def start(self) -> None:
        if self.url.scheme != "http":
            raise BadMessage("an https URL needs a CONNECT tunnel")
        self.is_whole = self.gate.route.forwards(self.url)
        origin = self.connection.take_idle(self.url)
        if origin is None:
            self._dial()
        else:
            # The server may be closing the connection at this very moment.
            self._may_retry = not self.request.has_body and self.request.method in _IDEMPOTENT
            self.connected(origin)

    def send_body(self, piece: bytes) -> None:
        """An empty piece ends the body."""
        assert self.origin is not None
        self.wants_body = bool(piece)
        if self.request.is_chunked:
            piece = as_chunk(piece) if piece else LAST_CHUNK
        if not self.origin.transport.is_closing():
            self.origin.transport.write(piece)

    def from_origin(self, data: bytes) -> None:
        self._may_retry = False
        if self.connection.count_download(len(data)):
            assert self.origin is not None and self.origin.parser is not None
            self.origin.parser.feed(data)
            self._pass_on(self.origin.parser)

    def origin_ended(self) -> None:
        assert self.origin is not None and self.origin.parser is not None
        self._keeps_origin = False
        self.origin.parser.feed_eof()
        self._pass_on(self.origin.parser)
        if self.connection.relay is self:
            self.origin.abort()
            self.origin_lost()

    def origin_lost(self) -> None:
        if self._may_retry:
            self._may_retry, self.origin = False, None
            self._dial()
        else:
            why = f"{self.url.shown} closed the connection before its response was complete."
            self.connection.fail(Fault(502, "connection_terminated", why))

    def _begin(self, origin: Origin) -> None:
        request, target, fields = self.request, self.path, self.request.fields
        if self.is_whole:
            upstream = self._dialled_by.route.upstream
            assert upstream is not None
            self._token = secrets.token_hex(16)
            target = self.url.origin.encode() + target
            fields += b"".join(b"%b: %b\r\n" % f for f in forwarding_headers(upstream, self._token))
        if origin.parser is None:
            origin.parser = ResponseParser()
        origin.parser.method = request.method
        host = self.url.authority.encode()
        origin.transport.write(
            b"%b %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (request.method, target, host, fields)
        )
        if request.has_body:
            self.wants_body = True
            self.connection.advance()

    def _pass_on(self, parser: ResponseParser) -> None:
        events, connection = parser.events, self.connection
        output: list[bytes] = []
        is_complete, error = False, None
        try:
            while events and not is_complete:
                event = events.popleft()
                if isinstance(event, bytes):
                    is_complete = not event
                    if self._is_chunking:
                        event = as_chunk(event) if event else LAST_CHUNK
                    output.append(event)
                elif isinstance(event, Response):
                    output.append(self._head_for(event))
                else:
                    raise event
        except (BadMessage, httpx.TransportError) as caught:
            error = caught
        connection.write(b"".join(output))
        if isinstance(error, BadMessage):
            why = f"Rejected the response from {self.url.shown}: {error}."
            connection.fail(Fault(502, "http_protocol_error", why))
        elif error is not None:
            connection.fail_with(error)
        elif is_complete:
            self._finish(parser)

    def _head_for(self, response: Response) -> bytes:
        request = self.request
        if self.is_whole:
            check_forwarded(self.url, response.status, response.headers, self._token)
        if response.status == 407:
            raise BadMessage("only a proxy may answer 407")
        if response.status < 200:
            self._interim_responses += 1
            if self._interim_responses > _MAX_INTERIM_RESPONSES:
                raise BadMessage("it sent too many 1xx responses")
            return response.head + b"\r\n" if request.is_http11 else b""
        self.has_replied = True
        self._keeps_origin = response.keeps_alive
        keeps = request.keeps_alive and not (self.wants_body or self.connection.hub.is_draining)
        head = response.head
        if response.has_body and not response.has_length:
            # Chunks let the client tell a whole body from one that was cut off.
            self._is_chunking = request.is_http11
            if self._is_chunking:
                head += CHUNKED
            else:
                keeps = False
        self._keeps_client = keeps
        if not keeps:
            return head + b"Connection: close\r\n\r\n"
        return head + (b"\r\n" if request.is_http11 else b"Connection: keep-alive\r\n\r\n")

    def _finish(self, parser: ResponseParser) -> None:
        origin = self.origin
        assert origin is not None
        is_clean = not (parser.events or origin.transport.get_write_buffer_size())
        if is_clean and self._keeps_origin and self._keeps_client and self._dialled_by is self.gate:
            self.connection.keep_idle(self.url, origin)
        else:
            origin.abort()
        self.origin = None
        self.connection.finish_request(self._keeps_client)
