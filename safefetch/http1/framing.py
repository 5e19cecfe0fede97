"""Where a message's body ends (RFC 9112 sections 6 and 7), for requests and responses alike."""

from __future__ import annotations

import re
from enum import Enum, auto

TOKEN = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]"
LAST_CHUNK = b"0\r\n\r\n"
# Each chunk pays for its own size line, or a long stream would use the framing bound up.
FREE_PER_CHUNK = 32

_UNTIL_CLOSE = 1 << 80
_MANY_CHUNKS = 128
_NEXT_CHUNK = re.compile(rb"\r\n(0{0,8}[1-9A-Fa-f][0-9A-Fa-f]{0,7})\r\n")
_SIZE_LINE = re.compile(rb"([0-9A-Fa-f]{1,20})[ \t]*+(?:;[\t -~\x80-\xff]*)?")
_SLOPPY_SIZE_LINE = re.compile(rb"[ \t]*+([0-9A-Fa-f]{1,20})[ \t]*+(?:;.*)?")


class BadMessage(Exception):
    """A message that cannot be read or written. The text repeats no value from it."""

    def __init__(self, why: str, status: int = 400) -> None:
        super().__init__(why)
        self.status = status


class TooMuchFraming(BadMessage):
    """Heads, chunk extensions and trailers have used up what one message may spend on them."""


class _Line(Enum):
    SIZE = auto()
    END_OF_DATA = auto()
    TRAILER = auto()


class MessageParser:
    """The body half of a parser; a subclass reads heads.

    Add to `buffer`, take the next head, then call `next_body` while `in_body`. Only `BadMessage`
    is raised, and nothing may be taken after it.
    """

    mends = False
    """Whether sloppy framing is read, as browsers do, or refused."""

    def __init__(self, max_framing_bytes: int) -> None:
        self.buffer = b""
        self.in_body = False
        self.was_mended = False  # another parser might have read the bytes differently
        self.has_tiny_chunks = False  # in the body last taken; they are slow to take
        self.max_framing_bytes = self.framing_left = max_framing_bytes
        self._left = 0  # of the body, or of the chunk
        self._next_line: _Line | None = None  # in a chunked body

    def expect_body(self, length: int | None, is_chunked: bool) -> None:
        """Follow a head. With no length and no chunks, the body ends with the connection."""
        if is_chunked:
            self.in_body, self._next_line, self._left = True, _Line.SIZE, 0
        elif length != 0:
            self.in_body, self._next_line, self._left = True, None, length or _UNTIL_CLOSE

    def next_body(self) -> bytes:
        """As much of the body as has arrived, without its framing."""
        if self._next_line is not None:
            return self._next_chunks()
        data, left = self.buffer, self._left
        self.buffer = data[left:]
        self._left = left - len(data)
        self.in_body = self._left > 0
        return data[:left]

    def may_end_here(self) -> bool:
        """Whether the body is whole if the connection closes now."""
        if self._next_line is None:
            return not self.in_body or self._left > _UNTIL_CLOSE // 2
        return self._next_line is _Line.TRAILER

    def spend_framing(self, size: int) -> None:
        self.framing_left -= size
        if self.framing_left < 0:
            raise self.too_much_framing()

    def too_much_framing(self) -> TooMuchFraming:
        return TooMuchFraming(f"its headers are larger than {self.max_framing_bytes} bytes", 431)

    def _next_chunks(self) -> bytes:
        data, at, pieces = self.buffer, 0, []
        while self.in_body and at < len(data):
            if left := self._left:
                # Whole chunks with plain size lines, which is nearly all of them.
                while size := _NEXT_CHUNK.match(data, end := at + left):
                    pieces.append(data[at:end])
                    left, at = int(size[1], 16), size.end()
                pieces.append(piece := data[at:end])
                at, self._left = at + len(piece), left - len(piece)
            elif (end := data.find(b"\n", at)) >= 0:
                self._read_line(data[at:end])
                at = end + 1
            elif len(data) - at > self.framing_left + FREE_PER_CHUNK:
                raise self.too_much_framing()
            else:
                break
        self.buffer = data[at:]
        self.has_tiny_chunks = self.in_body and len(pieces) > _MANY_CHUNKS
        return b"".join(pieces)

    def _read_line(self, line: bytes) -> None:
        is_trailer = self._next_line is _Line.TRAILER
        self.spend_framing(len(line) + 1 if is_trailer else max(0, len(line) - FREE_PER_CHUNK))
        if line[-1:] == b"\r":
            line = line[:-1]
        else:
            self._mend("the lines of its chunked body must end in CRLF")
        if is_trailer:  # trailers are dropped
            self.in_body = bool(line)
        elif self._next_line is _Line.END_OF_DATA and not line:
            self._next_line = _Line.SIZE
        elif self._next_line is _Line.SIZE and (size := _SLOPPY_SIZE_LINE.fullmatch(line)):
            if not _SIZE_LINE.fullmatch(line):
                self._mend("its chunked body is malformed")
            self._left = min(int(size[1], 16), 1 << 62)
            self._next_line = _Line.END_OF_DATA if self._left else _Line.TRAILER
        else:
            raise BadMessage("its chunked body is malformed")

    def _mend(self, fault: str) -> None:
        if not self.mends:
            raise BadMessage(fault)
        self.was_mended = True


def as_chunk(data: bytes) -> bytes:
    """Nothing for no data, since an empty chunk would end the body."""
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


def read_length(value: bytes) -> int:
    """A Content-Length."""
    if not value.isdigit() or len(value) > 20:
        raise BadMessage("its Content-Length is not one number")
    return int(value)
