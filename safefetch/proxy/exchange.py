"""One plain HTTP request that has been allowed, and its response, streamed in both directions."""

from __future__ import annotations

import secrets
from functools import partial

from safefetch.http1.framing import LAST_CHUNK, BadMessage, as_chunk
from safefetch.http1.requests import RequestHead, RequestParser
from safefetch.http1.responses import ResponseHead, ResponseParser
from safefetch.net.stream import READ_SIZE
from safefetch.net.upstream import Upstream, check_forwarded, forwarding_headers
from safefetch.proxy.channel import BULK_BYTES, SMALL_READ_SIZE, SPLICE_BYTES, Channel, Splicer
from safefetch.proxy.poller import Stop, next_event
from safefetch.proxy.replies import ErrorReply
from safefetch.rules.forwarding import passed_to_client
from safefetch.rules.url import Url

_MAX_INTERIM_RESPONSES = 32
_MAX_HEAD_LINES = 1000
_UPGRADE = b"\r\nConnection: Upgrade\r\nUpgrade: websocket"


class NoResponse(ErrorReply):
    """The server closed its connection without a byte in answer."""


class PlainExchange:
    has_replied = False  # after which an error can only cut the connection
    is_last = False  # on the client's connection
    is_upgraded = False  # to a WebSocket, whose first bytes are left in the channels
    keeps_server = False
    _token: str | None = None
    _interim_responses = 0
    _left = 0  # of a body with a Content-Length
    _may_continue = False
    _is_chunking = False

    def __init__(
        self, client: Channel, server: Channel, requests: RequestParser, request: RequestHead
    ) -> None:
        self._client, self._server = client, server
        self._requests, self._request = requests, request
        self._responses = ResponseParser()

    def end_after_this(self) -> None:
        self.is_last = True

    async def run(
        self, site: Url, path: bytes, upstream: Upstream | None, splicer: Splicer
    ) -> None:
        """Pass the request on to `site`, or hand it whole to `upstream`. Raises `ErrorReply`."""
        client, server, requests = self._client, self._server, self._requests
        self._site, self._status = site, 0
        server.write(self._request_head(path, upstream))
        while not self._status or self._responses.in_body:
            if client.is_broken:
                raise Stop
            if requests.in_body:
                self._upload()
            if server.received and not client.backlog:
                if self._download() >= BULK_BYTES and self._left > SPLICE_BYTES:
                    server.splice = partial(self._splice, splicer)
            elif server.has_ended and not server.received:
                self._end_with_server()
                break
            else:
                await next_event()
        # A server may accept an upload before it has read it all. After an error, it wants no more.
        was_uploading = requests.in_body or bool(server.backlog)
        while self._status < 300 and not (server.received or server.has_ended):
            if requests.in_body:
                self._upload()
            if not (requests.in_body or server.backlog):
                break
            await next_event()
        self.is_last |= requests.in_body  # the rest of it must not be read as a request
        self.keeps_server = self._responses.is_clean and not was_uploading
        if self.is_upgraded:
            client.received = requests.buffer + client.received
            server.received = self._responses.buffer + server.received

    def _request_head(self, target: bytes, upstream: Upstream | None) -> bytes:
        request, lines = self._request, self._request.fields.lines
        # OPTIONS with no path at all asks about the whole server (RFC 9112 section 3.2.4).
        if request.method == b"OPTIONS" and target == b"/" and request.target.count(b"/") == 2:
            target = b"" if upstream else b"*"
        if upstream:
            self._token = secrets.token_hex(16)
            target = self._site.origin.encode() + target
            lines += b"".join(b"\r\n%b: %b" % f for f in forwarding_headers(upstream, self._token))
        if request.fields.wants_websocket:
            lines += _UPGRADE
        elif not (request.fields.keeps_alive or upstream):
            lines += b"\r\nConnection: close"  # so that the server closes first, sparing our port
        host = self._site.authority.encode()
        return b"%b %b HTTP/1.1\r\nHost: %b%b\r\n\r\n" % (request.method, target, host, lines)

    def _upload(self) -> None:
        client, parser = self._client, self._requests
        while parser.in_body and not self._server.backlog:
            parser.buffer += client.take()
            data = parser.next_body()
            if self._request.fields.length is None:
                client.read_size = SMALL_READ_SIZE if parser.has_tiny_chunks else READ_SIZE
                data = as_chunk(data) if parser.in_body else as_chunk(data) + LAST_CHUNK
            if not data:
                if client.has_ended:
                    raise Stop
                return
            self._server.write(data)

    def _download(self) -> int:
        """Pass on what the server has sent, and return how much of it was body."""
        parser, heads = self._responses, b""
        parser.buffer += self._server.take()
        try:
            while not self._status:
                response = parser.next_response(self._request.method)
                # Also while it is arriving, since mending a huge head would delay every client.
                if (response.lines if response else parser.buffer).count(b"\n") > _MAX_HEAD_LINES:
                    raise BadMessage(f"its head has more than {_MAX_HEAD_LINES} lines")
                if response is None:
                    break
                heads += self._response_head(response)
            body = parser.next_body() if parser.in_body else b""
        except BadMessage as error:
            why = f"Rejected the response from {self._site.shown}: {error}."
            raise ErrorReply(502, "http_protocol_error", why) from None
        self._server.read_size = SMALL_READ_SIZE if parser.has_tiny_chunks else READ_SIZE
        if self._is_chunking:
            body = as_chunk(body) if parser.in_body else as_chunk(body) + LAST_CHUNK
        elif self._status and self._is_unframed:
            self._client.is_mid_stream = parser.in_body
        self.has_replied = bool(self._status)
        self._client.write(heads + body)
        self._left -= len(body)
        return len(body)

    def _splice(self, splicer: Splicer) -> int:
        """The end of the body is left to the parser, so that nothing after it is passed on."""
        moved = splicer.move(self._server, self._client, self._left - 1) if self._left > 1 else 0
        self._left -= moved
        self._responses.expect_body(self._left, is_chunked=False)
        return moved

    def _response_head(self, response: ResponseHead) -> bytes:
        fields, status = self._request.fields, response.status
        if self._token is not None:
            check_forwarded(self._site, status, response.headers, self._token)
        if status == 101 and not fields.wants_websocket:
            raise BadMessage("it switches protocols, which nothing asked for")
        if status == 407:
            raise BadMessage("only a proxy may answer 407")
        if (response.length or 0) >= 1 << 63:  # a client might keep only its low bits
            raise BadMessage("its Content-Length is too large")
        if status < 200 or status == 204:
            response.replace(b"Content-Length", None)
        lines = passed_to_client(response.lines, response.lower_lines)
        head = b"HTTP/1.1 %d %b%b" % (status, response.reason, lines)
        if status < 200 and status != 101:
            self._interim_responses += 1
            self._may_continue |= status == 100
            if self._interim_responses > _MAX_INTERIM_RESPONSES:
                raise BadMessage("it sent too many 1xx responses")
            return head + b"\r\n\r\n" if fields.is_http11 else b""
        self._status, self._is_unframed = status, response.length is None and not fields.is_http11
        self._left = response.length or 0
        if status == 101:
            self.is_upgraded = True
            return head + _UPGRADE + b"\r\n\r\n"
        if response.length is None and fields.is_http11:
            self._is_chunking = True  # chunks let the client tell a whole body from a cut one
            head += b"\r\nTransfer-Encoding: chunked"
        # "Connection: close" makes curl drop an upload, so it is kept for one that may never end.
        may_stop_short = self._requests.in_body and (
            status >= 300 or (not self._may_continue and b"100-continue" in fields.lines.lower())
        )
        self.is_last |= self._is_unframed or may_stop_short or not fields.keeps_alive
        if self.is_last:
            return head + b"\r\nConnection: close\r\n\r\n"
        return head + (b"\r\n\r\n" if fields.is_http11 else b"\r\nConnection: keep-alive\r\n\r\n")

    def _end_with_server(self) -> None:
        why = f"{self._site.shown} closed the connection before its response was complete."
        if not (self._status or self._interim_responses or self._responses.buffer):
            raise NoResponse(502, "connection_terminated", why)
        if not self._status or self._server.is_broken or not self._responses.may_end_here():
            raise ErrorReply(502, "http_response_incomplete", why)
        if self._is_chunking:
            self._client.write(LAST_CHUNK)
        else:
            self._client.write_end()
