"""HTTP/1.1 as events, parsed by httptools. There is no I/O here, and `feed` never raises.

A message is its head, then its body in pieces, then `END`. A request with no body is its head
alone. A `BadMessage` is the last event there will be.
"""

from __future__ import annotations

from collections import deque
from typing import Generic, TypeVar

import httptools

from safefetch.rules.budget import MAX_FRAMING_BYTES
from safefetch.rules.forwarding import (
    BadMessage,
    Request,
    Response,
    check_request,
    check_response,
)
from safefetch.rules.headers import RawHeaders, values_of

END = b""
_SURPLUS = "it sent more than was asked for"

Head = TypeVar("Head", Request, Response)


class _Parser(Generic[Head]):
    """The `on_` methods are called by httptools."""

    _llhttp: httptools.HttpRequestParser | httptools.HttpResponseParser

    def __init__(self, max_head_bytes: int) -> None:
        self.events: deque[Head | bytes | BadMessage] = deque()
        self.has_stopped = False
        self._max_head_bytes = max_head_bytes
        self._first_line = b""  # a request's target, or a response's phrase
        self._headers: RawHeaders = []
        self._body: list[bytes] = []
        self.on_body = self._body.append
        self._header_bytes = self._bytes_since_event = 0

    def feed(self, data: bytes) -> None:
        if self.has_stopped:
            return
        self._bytes_since_event += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserCallbackError as error:
            if not self.has_stopped:
                raise error.__context__ or error from None
        except httptools.HttpParserError as error:
            self._stop(BadMessage(f"it is not valid HTTP/1.1 ({error})"))
        if self._body:
            self._flush_body()
        elif self._bytes_since_event > self._max_head_bytes:
            self._stop(self._too_large())

    def close(self) -> None:
        """Free the parser now: it and this object refer to each other."""
        self.has_stopped = True
        self.__dict__.pop("_llhttp", None)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))
        self._header_bytes += len(name) + len(value) + 4

    def on_headers_complete(self) -> None:
        headers, self._headers = self._headers, []
        first_line, self._first_line = self._first_line, b""
        try:
            if len(first_line) + self._header_bytes > self._max_head_bytes:
                raise self._too_large()
            self._on_head(first_line, headers)
        except BadMessage as error:
            self._stop(error)
            raise
        self._header_bytes = self._bytes_since_event = 0

    def _parse(self, data: bytes) -> None:
        raise NotImplementedError

    def _on_head(self, first_line: bytes, headers: RawHeaders) -> None:
        raise NotImplementedError

    def _end_body(self) -> None:
        if self._body:
            self._flush_body()
        self._headers.clear()  # trailers are dropped
        self._header_bytes = self._bytes_since_event = 0
        self.events.append(END)

    def _flush_body(self) -> None:
        if body := b"".join(self._body):
            self.events.append(body)
        self._body.clear()
        self._bytes_since_event = 0

    def _stop(self, error: BadMessage) -> None:
        if not self.has_stopped:
            self._flush_body()
            self.events.append(error)
            self.has_stopped = True

    def _too_large(self) -> BadMessage:
        return BadMessage(f"its headers are larger than {self._max_head_bytes} bytes", 431)


class RequestParser(_Parser[Request]):
    """After a CONNECT it stops, and `rest` holds the bytes that followed."""

    _llhttp: httptools.HttpRequestParser

    def __init__(self, max_head_bytes: int) -> None:
        super().__init__(max_head_bytes)
        self.rest = b""
        self._request: Request | None = None
        self._is_priming = False
        self._llhttp = httptools.HttpRequestParser(self)

    def on_url(self, piece: bytes) -> None:
        self._first_line += piece

    def on_message_complete(self) -> None:
        if self._request and self._request.has_body and not self._llhttp.should_upgrade():
            self._end_body()

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                return self._llhttp.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
            assert self._request is not None
            if self._request.method == b"CONNECT":
                self.rest, self.has_stopped = data, True
                return None
            if self._request.has_body:
                self._expect_body(self._request)

    def _expect_body(self, request: Request) -> None:
        """httptools skips the body of a request that offers an upgrade, which we decline."""
        framing = request.fields.splitlines(keepends=True)[-1]
        self._llhttp = httptools.HttpRequestParser(self)
        self._is_priming = True
        self._llhttp.feed_data(b"PUT / HTTP/1.1\r\n%b\r\n" % framing)
        self._is_priming = False

    def _on_head(self, first_line: bytes, headers: RawHeaders) -> None:
        if not self._is_priming:
            llhttp = self._llhttp
            version, keeps_alive = llhttp.get_http_version(), llhttp.should_keep_alive()
            request = check_request(llhttp.get_method(), first_line, version, keeps_alive, headers)
            self._request = request
            self.events.append(request)


class ResponseParser(_Parser[Response]):
    """Set `method` before each response. Anything that follows one is a `BadMessage`."""

    _llhttp: httptools.HttpResponseParser

    def __init__(self) -> None:
        super().__init__(MAX_FRAMING_BYTES)
        self.method = b""
        self._response: Response | None = None
        self._start()

    def feed_eof(self) -> None:
        """The end of the stream is the end of a body that has no framing, and of no other."""
        response = self._response
        if response is None or response.has_length or self.has_stopped:
            return
        if not values_of(response.headers, b"transfer-encoding"):
            self._end_body()

    def on_message_begin(self) -> None:
        if not self.method:
            self._stop(error := BadMessage(_SURPLUS))
            raise error

    def on_status(self, piece: bytes) -> None:
        self._first_line += piece

    def on_message_complete(self) -> None:
        if self._response is not None:
            self._response, self.method = None, b""
            self._end_body()

    def _start(self) -> None:
        self._awaits_absent_body = False
        self._llhttp = httptools.HttpResponseParser(self)
        # Bare line feeds, folded lines and padded chunk sizes, all of which old servers send.
        self._llhttp.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    def _parse(self, data: bytes) -> None:
        self._llhttp.feed_data(data)
        if self._awaits_absent_body:
            self._start()
            if self._body or not data.endswith(b"\n"):
                self._stop(BadMessage(_SURPLUS))

    def _on_head(self, first_line: bytes, headers: RawHeaders) -> None:
        llhttp = self._llhttp
        status, version = llhttp.get_status_code(), llhttp.get_http_version()
        response = check_response(
            self.method, status, first_line, version, llhttp.should_keep_alive(), headers
        )
        self.events.append(response)
        if response.has_body:
            self._response = response
        elif status >= 200:
            # httptools cannot be told that the reply to a HEAD has no body, whatever it declares.
            self._awaits_absent_body, self.method = True, b""
            self.events.append(END)
