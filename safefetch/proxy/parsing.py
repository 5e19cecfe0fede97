"""A stream of bytes cut into HTTP/1 heads and bodies. There is no I/O here.

Add to `buffer`, take the next head, then take body while `in_body`. Only `BadMessage` is
raised, and nothing may be taken after it.
"""

from __future__ import annotations

import re

from safefetch.rules.budget import MAX_FRAMING_BYTES
from safefetch.rules.forwarding import (
    WORD,
    BadMessage,
    Fields,
    Request,
    Response,
    read_request,
    read_response,
)

_UNTIL_CLOSE = 1 << 62
_MAX_LINE_BYTES = 16 * 1024
_MANY_CHUNKS = 128
_BLANK_LINE = re.compile(rb"\n\r?\n")
_BARE_LF = re.compile(rb"\n(?<!\r\n)")
_START_OF_REQUEST = re.compile(WORD + rb"|\Z")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(?:;[\t -~\x80-\xff]*)?")
_SIZE, _END_OF_DATA, _TRAILER = range(3)


class _Parser:
    accepts_bare_lf: bool

    def __init__(self, max_head_bytes: int) -> None:
        self.buffer = b""
        self.in_body = False
        self.has_tiny_chunks = False  # in the body last taken; they are slow to take
        self._max_head_bytes = max_head_bytes
        self._searched = 0  # so that a head sent a byte at a time is not searched over and over
        self._left = 0  # of the body, or of the chunk
        self._next_line: int | None = None  # in a chunked body
        self._trailer_bytes = 0

    def next_body(self) -> bytes:
        """As much of the body as has arrived, without its framing."""
        if self._next_line is not None:
            return self._next_chunks()
        data, left = self.buffer, self._left
        self.buffer = data[left:]
        self._left = left - len(data)
        self.in_body = self._left > 0
        return data[:left]

    def _next_chunks(self) -> bytes:
        data, at, pieces = self.buffer, 0, []
        while self.in_body and at < len(data):
            if self._left:
                pieces.append(piece := data[at : at + self._left])
                at += len(piece)
                self._left -= len(piece)
            elif (end := data.find(b"\n", at, at + _MAX_LINE_BYTES)) >= 0:
                self._read_line(data[at:end])
                at = end + 1
            elif len(data) - at >= _MAX_LINE_BYTES:
                raise BadMessage("a line of its chunked body is too long")
            else:
                break
        self.buffer = data[at:]
        self.has_tiny_chunks = self.in_body and len(pieces) > _MANY_CHUNKS
        return b"".join(pieces)

    def _read_line(self, line: bytes) -> None:
        if line[-1:] == b"\r":
            line = line[:-1]
        elif not self.accepts_bare_lf:
            raise BadMessage("the lines of its chunked body must end in CRLF")
        if self._next_line == _TRAILER:  # trailers are dropped
            self.in_body = bool(line)
            self._trailer_bytes += len(line) + 2
            if self._trailer_bytes > self._max_head_bytes:
                raise self._too_large()
        elif self._next_line == _END_OF_DATA and not line:
            self._next_line = _SIZE
        elif self._next_line == _SIZE and (size := _CHUNK_SIZE.fullmatch(line)):
            self._left = int(size[1], 16)
            self._next_line = _END_OF_DATA if self._left else _TRAILER
        else:
            raise BadMessage("its chunked body is malformed")

    def _expect_chunks(self) -> None:
        self.in_body, self._next_line, self._left, self._trailer_bytes = True, _SIZE, 0, 0

    def _await_more(self) -> None:
        if len(self.buffer) >= self._max_head_bytes:
            raise self._too_large()
        self._searched = max(len(self.buffer) - 3, 0)

    def _too_large(self) -> BadMessage:
        return BadMessage(f"its headers are larger than {self._max_head_bytes} bytes", 431)


class RequestParser(_Parser):
    accepts_bare_lf = False
    _fields: Fields | None = None

    def next_request(self) -> Request | None:
        data = self.buffer = self.buffer.lstrip(b"\r\n")  # some clients send these after a body
        end = data.find(b"\r\n\r\n", self._searched, self._max_head_bytes)
        if end < 0:
            if not _START_OF_REQUEST.match(data):
                raise BadMessage("it is not HTTP; the proxy's own URL must begin with http://")
            if _BARE_LF.search(data, self._searched, self._max_head_bytes):
                raise BadMessage("its lines must end in CRLF")
            self._await_more()
            return None
        request = read_request(data[:end], self._fields)
        fields = self._fields = request.fields
        self.buffer, self._searched = data[end + 4 :], 0
        if fields.length is None:
            self._expect_chunks()
        elif fields.length:
            self.in_body, self._next_line, self._left = True, None, fields.length
        return request


class ResponseParser(_Parser):
    accepts_bare_lf = True

    def __init__(self) -> None:
        super().__init__(MAX_FRAMING_BYTES)

    def next_response(self, method: bytes) -> Response | None:
        data = self.buffer = self.buffer.lstrip(b"\r\n")
        blank = _BLANK_LINE.search(data, self._searched, self._max_head_bytes)
        if blank is None:
            if data[:5] != b"HTTP/"[: len(data)]:
                raise BadMessage("it is not HTTP")
            self._await_more()
            return None
        start, end = blank.span()
        response = read_response(data[:start], method)
        self.buffer, self._searched = data[end:], 0
        if response.is_chunked:
            self._expect_chunks()
        elif response.length != 0:
            self.in_body, self._next_line, self._left = True, None, response.length or _UNTIL_CLOSE
        return response
