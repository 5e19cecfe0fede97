"""One plain HTTP request and its response, streamed in both directions."""

from __future__ import annotations

import secrets

from safefetch.net.upstream import check_forwarded, forwarding_headers
from safefetch.proxy.origin import Origin
from safefetch.proxy.relay import Relay
from safefetch.proxy.replies import Fault
from safefetch.rules.chain import IDEMPOTENT_METHODS
from safefetch.rules.forwarding import CHUNKED, LAST_CHUNK, BadMessage, Response, as_chunk

_MAX_INTERIM_RESPONSES = 32


class Exchange(Relay):
    keeps_client = False
    _response: Response | None = None
    _token = ""
    _interim_responses = 0
    _may_continue = False
    _is_chunking = False
    _is_answered = False  # in full, while the upload goes on

    def start(self, path: bytes, idle: Origin | None) -> None:
        if self.url.scheme != "http":
            raise BadMessage("an https URL needs a CONNECT tunnel")
        self._path = path
        self.is_whole = self.gate.route.forwarder_for(self.url) is not None
        self._may_retry = idle is not None and not idle.is_closed
        if idle is None or idle.is_closed:
            self.dial()
        else:
            self._use(idle)

    def send_body(self, data: bytes, is_last: bool) -> None:
        assert self.origin is not None
        if self.request.fields.length is None:
            self.connection.sips = self.connection.requests.has_tiny_chunks
            data = as_chunk(data) + LAST_CHUNK if is_last else as_chunk(data)
        self.origin.write(data)
        if self._is_answered and not self._is_uploading():
            self._finish(keeps_origin=False)

    def from_origin(self, data: bytes) -> None:
        if self._is_answered:
            self._finish(keeps_origin=False)
            return
        connection = self.connection
        parser = connection.responses
        parser.buffer += data
        self._may_retry = False
        head = b""
        try:
            while self._response is None:
                response = parser.next_response(self.request.method)
                if response is None:
                    connection.write(head)
                    return
                head += self._head_for(response)
            body = parser.next_body() if parser.in_body else b""
        except BadMessage as error:
            if self.has_replied and head:  # nothing of it has left yet
                self.has_replied = self.ends_with_close = False
            why = f"Rejected the response from {self.url.shown}: {error}."
            connection.fail(Fault(502, "http_protocol_error", why))
            return
        if self._response.is_chunked and self.origin is not None:
            self.origin.sips = parser.has_tiny_chunks
        if self._is_chunking:
            body = as_chunk(body) if parser.in_body else as_chunk(body) + LAST_CHUNK
        connection.write(head + body)
        if parser.in_body:
            return
        # A server may accept an upload before it has read it all. After an error, it wants no more.
        if self._is_uploading() and self._response.status < 300:
            self._is_answered = True
        else:
            self._finish(self._response.keeps_alive and not parser.buffer)

    def origin_ended(self) -> None:
        response = self._response
        if response is None or response.length is not None or response.is_chunked:
            self.abort()
            self.origin_lost()
            return
        if self._is_chunking:
            self.connection.write(LAST_CHUNK)
        self._finish(keeps_origin=False)

    def origin_lost(self) -> None:
        if self._is_answered:
            self._finish(keeps_origin=False)
        elif (  # a server may close a kept connection at the very moment that it is used again
            self._may_retry
            and self.request.fields.length == 0
            and self.request.method.decode() in IDEMPOTENT_METHODS
        ):
            self._may_retry, self.origin = False, None
            try:
                self.dial()
            except Exception as error:
                self.connection.fail_with(error)
        else:
            why = f"{self.url.shown} closed the connection before its response was complete."
            has_begun = self.has_replied or self.connection.responses.buffer
            kind = "http_response_incomplete" if has_begun else "connection_terminated"
            self.connection.fail(Fault(502, kind, why))

    def origin_flushed(self) -> None:
        if self._is_answered and not self._is_uploading():
            self._finish(keeps_origin=False)
        else:
            self.connection.advance()

    def _begin(self, origin: Origin) -> None:
        request, target, fields = self.request, self._path, self.request.fields.lines
        # OPTIONS with no path at all asks about the whole server (RFC 9112 section 3.2.4).
        if request.method == b"OPTIONS" and target == b"/" and request.target.count(b"/") == 2:
            target = b"" if self.is_whole else b"*"
        if self.is_whole:
            upstream = self._first_gate.route.forwarder_for(self.url)
            assert upstream is not None
            self._token = secrets.token_hex(16)
            target = self.url.origin.encode() + target
            fields += b"".join(b"\r\n%b: %b" % f for f in forwarding_headers(upstream, self._token))
        elif not request.fields.keeps_alive:
            fields += b"\r\nConnection: close"  # so that the server closes first, sparing our port
        host = self.url.authority.encode()
        origin.write(
            b"%b %b HTTP/1.1\r\nHost: %b%b\r\n\r\n" % (request.method, target, host, fields)
        )
        if request.fields.length != 0:
            self.connection.advance()

    def _head_for(self, response: Response) -> bytes:
        fields, connection = self.request.fields, self.connection
        if self.is_whole:
            headers = [(b"proxy-status", response.proxy_status)]
            check_forwarded(self.url, response.status, headers, self._token)
        if response.status == 407:
            raise BadMessage("only a proxy may answer 407")
        if response.status < 200:
            self._interim_responses += 1
            self._may_continue |= response.status == 100
            if self._interim_responses > _MAX_INTERIM_RESPONSES:
                raise BadMessage("it sent too many 1xx responses")
            return response.head + b"\r\n\r\n" if fields.is_http11 else b""
        self._response, self.has_replied = response, True
        head = response.head
        if response.length is None:
            if fields.is_http11:  # chunks let the client tell a whole body from a cut one
                self._is_chunking = True
                head += CHUNKED
            else:
                self.ends_with_close = True
        # "Connection: close" makes curl drop an upload, so it is kept for one that may never end.
        may_stop_short = connection.requests.in_body and (
            response.status >= 300
            or (not self._may_continue and b"100-continue" in fields.lines.lower())
        )
        self.keeps_client = fields.keeps_alive and not (
            self.ends_with_close or may_stop_short or connection.hub.is_draining
        )
        if not self.keeps_client:
            return head + b"\r\nConnection: close\r\n\r\n"
        return head + (b"\r\n\r\n" if fields.is_http11 else b"\r\nConnection: keep-alive\r\n\r\n")

    def _is_uploading(self) -> bool:
        assert self.origin is not None
        return self.connection.requests.in_body or bool(self.origin.backlog)

    def _finish(self, keeps_origin: bool) -> None:
        origin = self.origin
        assert origin is not None
        origin.relay = self.origin = None
        if self.connection.requests.in_body:  # the rest of it must not be read as a request
            self.keeps_client = keeps_origin = False
        if keeps_origin and not origin.backlog and self._first_gate is self.gate:
            self.connection.finish_request(self, origin)
        else:
            origin.close()
            self.connection.finish_request(self, None)
