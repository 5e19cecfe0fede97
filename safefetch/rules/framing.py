"""Watches the parts of a response that are not its body, before the HTTP parser is given them.

h11 decides what the bytes mean. This only bounds what they may cost it, and says whether any
follow the response, which httpcore does not reveal.
"""

from __future__ import annotations

import re
from math import inf

from safefetch.rules.budget import MAX_FRAMING_BYTES

# Each chunk pays for its own size line, or a long stream would use the bound up.
FREE_PER_CHUNK = 32
# h11 takes quadratic time, in one call that holds the GIL, to reject a line with a run of blanks.
MAX_BLANKS = 512

_AS_SPACES = bytes.maketrans(b"\t\r\n", b"   ")  # folding joins the blanks of several lines
_TOO_MANY_BLANKS = b" " * (MAX_BLANKS + 1)
_BLANK_LINE = re.compile(rb"\n\r?\n")
_LINE_END = re.compile(rb"\r\n")
_CHUNK_SIZE = re.compile(rb"[0-9A-Fa-f]{1,20}")


class TooMuchFraming(Exception):
    pass


class Framing:
    """Follows one response: heads, then for a chunked body its size lines and trailers."""

    def __init__(self) -> None:
        self.received = 0
        self._allowance = MAX_FRAMING_BYTES
        self._head_bytes = 0
        self._end_of_chunks: int | None = None
        self._unfinished = bytearray()
        self._to_skip: float = 0
        self._part, self._terminator = Framing._head, _BLANK_LINE

    def is_exactly_one_response(self, body_bytes: int) -> bool:
        return self.received in (self._head_bytes + body_bytes, self._end_of_chunks)

    def feed(self, piece: bytes | memoryview) -> None:
        self.received += len(piece)
        data: bytes | bytearray | memoryview = piece
        searched = 0
        if self._unfinished:
            searched = max(0, len(self._unfinished) - 2)
            self._unfinished += piece
            data = self._unfinished
        at = self._to_skip
        while at < len(data):
            at = int(at)
            terminator = self._terminator.search(data, max(at, searched))
            if terminator is None:
                # The parser does not look inside a part until it has all of it.
                if at or data is not self._unfinished:
                    self._unfinished = bytearray(data[at:])
                if len(self._unfinished) > self._allowance + FREE_PER_CHUNK:
                    raise TooMuchFraming
                self._to_skip = 0
                return
            part = bytes(data[at : terminator.end()])
            if len(part) > MAX_BLANKS and _TOO_MANY_BLANKS in part.translate(_AS_SPACES):
                raise TooMuchFraming
            at, searched = terminator.end(), 0
            at += self._part(self, part, self.received - len(data) + at)
            if self._allowance < 0:
                raise TooMuchFraming
        self._to_skip = at - len(data)
        self._unfinished.clear()

    # Each is given a whole part and where it ends, and returns how far off the next one is.

    def _head(self, part: bytes, end: int) -> float:
        self._allowance -= len(part)
        self._head_bytes = end
        if part.startswith(b"1", len("HTTP/1.1 ")):
            return 0
        if b"\ntransfer-encoding:" not in part.lower():
            return inf
        self._part, self._terminator = Framing._size_line, _LINE_END
        return 0

    def _size_line(self, part: bytes, end: int) -> float:
        self._allowance -= max(0, len(part) - FREE_PER_CHUNK)
        digits = _CHUNK_SIZE.match(part)
        if digits is None:
            return inf  # the parser stops here too
        if size := int(digits[0], 16):
            return size + len(b"\r\n")
        self._part, self._terminator = Framing._trailers, _BLANK_LINE
        return -1  # this line's end is the start of the blank line

    def _trailers(self, part: bytes, end: int) -> float:
        self._allowance -= len(part)
        self._end_of_chunks = end
        return inf
