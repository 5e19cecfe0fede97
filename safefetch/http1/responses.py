"""Response heads, read as browsers read them.

A head that follows the grammar is taken by one regular expression. Any other is mended into one
that does, so the rest of safefetch, and whoever the proxy passes it to, sees only clean heads.
What cannot be mended without a guess about the body or the next URL is an error. After a mend the
connection is not used again.
"""

from __future__ import annotations

import re

from safefetch.http1.framing import TOKEN, BadMessage, MessageParser, read_length
from safefetch.rules.budget import MAX_FRAMING_BYTES
from safefetch.rules.headers import RawHeaders

_TEXT = rb"[^\r\n\0\v\f]*+"
_HEAD = re.compile(
    rb"(HTTP/\d\.\d) ([1-9]\d\d)(?: (%b))?((?:\r\n%b++:%b)*+)\r\n\r\n" % (_TEXT, TOKEN, _TEXT)
)
_FIELD = re.compile(rb"\n([^:]++):[ \t]*+([^\r]*+)")
_DECIDING_FIELD = re.compile(
    rb"\n(con(?:tent-(?:length|encoding)|nection)|transfer-encoding):[ \t]*+([^\r]*+)"
)
_BLANK_LINE = re.compile(rb"\n\r?\n")
_SLOPPY_STATUS = re.compile(rb"(?i)HTTP/(\d)(?:\.(\d))? ++([1-9]\d\d)(?!\d) *+(.*)")
_SLOPPY_FIELD = re.compile(rb"(%b++)[ \t]*+:(.*)" % TOKEN)
_FOLD = re.compile(rb"\n[ \t]++")
_AS_SPACES = bytes.maketrans(b"\r\v\f", b"   ")
_HTTP2_SETTINGS = re.compile(rb"(?s)\0\0.[\4\7]\0\0\0\0\0")  # or GOAWAY
_COMPRESSIONS = {b"gzip", b"x-gzip", b"deflate", b"compress", b"x-compress", b"br", b"zstd"}


class ResponseHead:
    """A status line and clean header lines, with what they say of the body."""

    __slots__ = (
        "content_encoding", "is_chunked", "keeps_alive", "length", "lines", "lower_lines",
        "reason", "status", "version",
    )  # fmt: skip

    length: int | None
    """Of the body: 0 if it can have none, and None if it is chunked or ends with the connection."""
    is_chunked: bool
    keeps_alive: bool
    content_encoding: bytes

    def __init__(self, version: bytes, status: int, reason: bytes, lines: bytes) -> None:
        self.version, self.status, self.reason = version, status, reason
        self.lines = lines  # each after a CRLF
        self.lower_lines = lines.lower()

    @property
    def headers(self) -> RawHeaders:
        return [(name, value.rstrip(b" \t")) for name, value in _FIELD.findall(self.lines)]

    def values(self, lower_name: bytes) -> list[bytes]:
        """The values of one header, without splitting all the others."""
        label, end, found = b"\n%b:" % lower_name, 0, []
        while (start := self.lower_lines.find(label, end)) >= 0:
            if (end := self.lines.find(b"\r", start)) < 0:
                end = len(self.lines)
            found.append(self.lines[start + len(label) : end].strip(b" \t"))
        return found

    def replace(self, name: bytes, value: bytes | None) -> None:
        """Drop every line of one header, and add it once if a value is given."""
        self.lines = re.sub(rb"(?i)\r\n%b:[^\r]*+" % name, b"", self.lines)
        if value is not None:
            self.lines += b"\r\n%b: %b" % (name, value)
        self.lower_lines = self.lines.lower()


class ResponseParser(MessageParser):
    """Reads the responses on one connection, one after another."""

    mends = True

    def __init__(self) -> None:
        super().__init__(MAX_FRAMING_BYTES)
        self._searched = 0  # so that a head sent a byte at a time is not searched over and over
        self._follows_interim = False
        self._keeps_alive = False

    @property
    def is_clean(self) -> bool:
        """Whether the last response ended beyond doubt, so that another request may follow."""
        return self._keeps_alive and not (self.in_body or self.buffer or self.was_mended)

    def next_response(self, method: bytes) -> ResponseHead | None:
        """The next head, 1xx included, or None until all of it has arrived."""
        if not self._follows_interim:
            self.framing_left = MAX_FRAMING_BYTES
        self._keeps_alive = False
        parts = None if self._searched else _HEAD.match(self.buffer, 0, self.framing_left)
        if parts is not None:
            end = parts.end()
        elif end := self._find_end():
            parts = _HEAD.match(self.buffer, 0, end) or self._mended(self.buffer[:end])
        else:
            return None
        self.buffer, self._searched = self.buffer[end:], 0
        self.framing_left -= end
        version, status, reason, lines = parts.groups(b"")
        head = ResponseHead(version, int(status), reason, lines)
        self._follows_interim = head.status < 200
        self._read_fields(head, method)
        self._keeps_alive = head.keeps_alive and not self._follows_interim
        self.expect_body(head.length, head.is_chunked)
        return head

    def unfinished_response(self, method: bytes) -> ResponseHead | None:
        """The head, if the connection closed where its blank line should have been.

        Hand-written servers do that, but so does a cut: unless the head says that there is no
        body, reading the body fails.
        """
        if not self.buffer.endswith(b"\n"):
            return None
        self.buffer, self.was_mended = self.buffer + b"\r\n", True
        if (head := self.next_response(method)) is None or head.status < 200:
            return None
        if head.length != 0 or method == b"HEAD" or head.status // 100 == 3:
            self.expect_body(1, False)
        return head

    def _find_end(self) -> int:
        """Where the head ends, or 0 if it has not yet."""
        data = self.buffer
        start = data[:16].lstrip(b"\r\n \t")
        if start[:5].upper() != b"HTTP/"[: len(start)] or (not start and len(data) > 16):
            if _HTTP2_SETTINGS.match(data):
                raise BadMessage("the server speaks only HTTP/2, and safefetch speaks HTTP/1.1")
            raise BadMessage("it is not HTTP")
        skipped = min(len(data), 16) - len(start)
        if blank := _BLANK_LINE.search(data, max(self._searched, skipped), self.framing_left):
            return blank.end()
        if len(data) >= self.framing_left:
            raise self.too_much_framing()
        self._searched = max(len(data) - 2, 0)
        return 0

    def _mended(self, head: bytes) -> re.Match[bytes]:
        self.was_mended = True
        if 0 in head:
            raise BadMessage("its head holds a NUL")
        # A lone CR becomes a space: as a line end, it would let a value add a header.
        text = head.lstrip().replace(b"\r\n", b"\n").translate(_AS_SPACES)
        first, _, rest = text.partition(b"\n")
        if (status := _SLOPPY_STATUS.fullmatch(first.replace(b"\t", b" "))) is None:
            raise BadMessage("it does not begin with an HTTP status line")
        fields = map(_SLOPPY_FIELD.fullmatch, _FOLD.sub(b" ", rest).split(b"\n"))
        lines = [b"HTTP/%b.%b %b %b" % status.groups(b"0")]
        lines += [b"%b:%b" % field.groups() for field in fields if field]
        parts = _HEAD.match(b"\r\n".join([*lines, b"", b""]))
        assert parts is not None
        return parts

    def _read_fields(self, head: ResponseHead, method: bytes) -> None:
        found = _DECIDING_FIELD.findall(head.lower_lines)
        fields = dict(found)
        if len(fields) < len(found):
            fields = {name: b",".join(v for n, v in found if n == name) for name in fields}
        status, is_http11 = head.status, head.version >= b"HTTP/1.1"
        head.content_encoding = fields.get(b"content-encoding", b"")
        head.length, head.is_chunked = None, False
        if b"transfer-encoding" in fields:
            head.is_chunked = self._read_transfer_coding(head, fields)
        if b"content-length" in fields and not head.is_chunked:
            head.length = self._read_length(head, fields[b"content-length"])
        is_tunnel = method == b"CONNECT" and status < 300
        if status < 200 or status in (204, 304) or method == b"HEAD" or is_tunnel:
            if status == 204 and (head.length or head.is_chunked):
                self.was_mended = True  # a body may follow all the same
            head.length, head.is_chunked = 0, False
        if 300 <= status < 400 and (len(given := head.values(b"location")) > 1 or b"" in given):
            if len(locations := set(given) - {b""}) > 1:  # an empty one is no redirect
                raise BadMessage("it redirects to several different locations")
            head.replace(b"Location", min(locations, default=None))
            self.was_mended = True
        options = fields.get(b"connection", b"")
        head.keeps_alive = (
            b"close" not in options
            and (is_http11 or b"keep-alive" in options)
            and (head.length is not None or head.is_chunked)
        )

    def _read_transfer_coding(self, head: ResponseHead, fields: dict[bytes, bytes]) -> bool:
        """Whether the body is chunked. Labels that are no coding, such as identity, are dropped."""
        value = fields[b"transfer-encoding"].rstrip()
        if value == b"chunked" and b"content-length" not in fields and head.version >= b"HTTP/1.1":
            return True
        self.was_mended = True
        codings = {coding.partition(b";")[0].strip() for coding in value.split(b",")}
        if codings & _COMPRESSIONS:
            raise BadMessage("its Transfer-Encoding is a compression, which nothing asked for")
        is_chunked = b"chunked" in codings
        head.replace(b"Transfer-Encoding", b"chunked" if is_chunked else None)
        if is_chunked:
            head.replace(b"Content-Length", None)
        return is_chunked

    def _read_length(self, head: ResponseHead, value: bytes) -> int | None:
        """One that is no number is dropped, and the body then ends with the connection."""
        if value.rstrip().isdigit():
            return read_length(value.rstrip())
        values = (each.strip() for each in value.split(b","))
        length, *others = {read_length(each) if each.isdigit() else None for each in values}
        if others:
            raise BadMessage("it has several different values of Content-Length")
        head.replace(b"Content-Length", None if length is None else b"%d" % length)
        self.was_mended = True
        return length
