"""What the egress proxy passes on: destinations, header fields and framing (RFC 9112).

Every head is rebuilt from its checked lines and framed by the proxy, so the next hop cannot
read a message differently from the way it was judged. Requests are held to the grammar;
responses may have the faults of old servers, which are mended.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from safefetch.rules.headers import Reach, reach_of
from safefetch.rules.proxy_status import TOKEN_HEADER
from safefetch.rules.url import Url, parse_url

CHUNKED = b"\r\nTransfer-Encoding: chunked"
LAST_CHUNK = b"0\r\n\r\n"
WORD = rb"[!#$%&'*+.^_`|~0-9A-Za-z-]"

_MAX_LINES = 1000
_MAX_AUTHORITY_BYTES = 300
_MAX_TOKEN_BYTES = 128
_TOKEN = TOKEN_HEADER.lower()

_HOP_BY_HOP = frozenset({b"keep-alive", b"te", b"trailer", b"upgrade", b"http2-settings"})
_SINGLE = frozenset({b"host", b"proxy-authorization", _TOKEN})  # read in requests only
_LISTS = frozenset(
    {b"connection", b"content-length", b"transfer-encoding", b"proxy-connection", b"proxy-status"}
)
_PASS, _DROP = b"", b"-"

_FIELD_NAME = re.compile(WORD + rb"{1,256}")
_REQUEST = re.compile(rb"(%b{1,32}+) ([!-~\x80-\xff]++) HTTP/(.*)" % WORD, re.DOTALL)
_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) {1,8}([1-9]\d\d)(?: ([\t -~\x80-\xff]{0,1024}))?")
_BARE_CR = re.compile(rb"\r(?=[^\n])")
_FOLD = re.compile(rb"\r?\n[ \t]+")
_SPACE_BEFORE_COLON = re.compile(rb"(\n%b++)[ \t]++:" % WORD)
_ABSOLUTE_FORM = re.compile(rb"([A-Za-z][A-Za-z0-9+.-]{0,31}://)([^/?#]*+)/?([^#]*+)")
_AUTHORITY_FORM = re.compile(rb"([^/?#@]+):([0-9]{1,5})")


class BadMessage(Exception):
    """A message that is not passed on. The text repeats nothing from it."""

    def __init__(self, why: str, status: int = 400) -> None:
        super().__init__(why)
        self.status = status


@dataclass(slots=True)
class Fields:
    """All of a request's head that follows its target."""

    source: bytes
    is_http11: bool
    keeps_alive: bool
    lines: bytes  # those that leave, each after a CRLF: with the framing, but without Host
    length: int | None  # of the body; None when it is chunked
    credentials: bytes  # from Proxy-Authorization
    token: bytes  # to repeat in a Proxy-Status


@dataclass(slots=True)
class Request:
    method: bytes
    target: bytes
    fields: Fields


@dataclass(slots=True)
class Response:
    status: int
    head: bytes  # what is passed on, without the last line's CRLF
    length: int | None  # of the body; None when it is chunked or ends with the connection
    is_chunked: bool
    keeps_alive: bool
    proxy_status: bytes  # never passed on


def read_request(head: bytes, previous: Fields | None = None) -> Request:
    """`head` is without the CRLF of its last line and the blank line.

    A client mostly repeats the fields of its `previous` request, and then they are not reread.
    """
    parts = _REQUEST.fullmatch(head)
    if parts is None:
        raise BadMessage("its first line is not a method, a target and a version")
    method, target, rest = parts.groups()
    fields = previous if previous is not None and previous.source == rest else _read_fields(rest)
    if fields.length != 0 and method == b"CONNECT":
        raise BadMessage("a CONNECT request has no body")
    return Request(method, target, fields)


def _read_fields(source: bytes) -> Fields:
    lines = source.split(b"\r\n")
    if lines != source.splitlines() or 0 in source:
        raise BadMessage("its lines must end in CRLF, and hold no other CR, LF or NUL")
    is_http11 = lines[0] == b"1.1"
    if not is_http11 and lines[0] != b"1.0":
        raise BadMessage("only HTTP/1.1 and HTTP/1.0 are spoken here")
    kept, read, keeps_alive = _sort_fields(b"", lines, _request_role, is_http11)
    length: int | None = 0
    if b"transfer-encoding" in read:
        _check_chunked(read, is_http11)
        kept, length = kept + CHUNKED, None
    elif b"content-length" in read:
        length = _length(read[b"content-length"])
        kept += b"\r\nContent-Length: %d" % length
    credentials = read.get(b"proxy-authorization", b"")
    token = read[_TOKEN][:_MAX_TOKEN_BYTES] if _TOKEN in read else b""
    return Fields(source, is_http11, keeps_alive, kept, length, credentials, token)


def read_response(head: bytes, method: bytes) -> Response:
    """`head` is without the blank line, and answers a request with this `method`."""
    head = _BARE_CR.sub(b" ", head)  # as a line end, it would let a value add a header
    lines = head.splitlines()
    if not lines or 0 in head:
        raise BadMessage("its head is empty or holds a NUL")
    status, is_http11, status_line = _read_status_line(lines[0])
    try:
        head, read, keeps_alive = _sort_fields(status_line, lines, _response_role, is_http11)
    except BadMessage:
        if len(lines) > _MAX_LINES:
            raise
        lines = _SPACE_BEFORE_COLON.sub(rb"\1:", _FOLD.sub(b" ", head)).splitlines()
        head, read, keeps_alive = _sort_fields(status_line, lines, _response_role, is_http11)
    length, is_chunked = None, b"transfer-encoding" in read
    if status < 200 or status == 204:
        length, is_chunked = 0, False
    elif is_chunked:
        _check_chunked(read, is_http11)
    elif b"content-length" in read:
        value = read[b"content-length"]
        if not value.isdigit():  # a length may be repeated (RFC 9110 section 8.6)
            value = b",".join({each.strip(b" \t") for each in value.split(b",")})
        length = _length(value)
        head = b"%b\r\nContent-Length: %d" % (head, length)
    if status == 304 or method == b"HEAD":
        length, is_chunked = 0, False
    return Response(status, head, length, is_chunked, keeps_alive, read.get(b"proxy-status", b""))


def as_chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


def plain_destination(target: bytes) -> tuple[Url, bytes]:
    """The origin of an absolute URL, and its path and query just as the client wrote them."""
    parts = _ABSOLUTE_FORM.match(target)
    if parts is None:
        raise BadMessage("this is a proxy, so a request must name a whole URL")
    scheme, authority, path = parts.groups()
    if 0x40 in authority and b"\\" not in authority:  # user:password@ is never sent on
        authority = authority.rpartition(b"@")[2]
    return origin_of(scheme, authority), b"/" + path


@lru_cache(maxsize=1024)
def tunnel_destination(target: bytes) -> Url:
    """A tunnel is judged as https, or as http if it leads to port 80."""
    parts = _AUTHORITY_FORM.fullmatch(target)
    if parts is None:
        raise BadMessage("CONNECT takes a host and a port, as in example.com:443")
    host, port = parts.groups()
    if b":" in host and not host.startswith(b"["):  # as httpx 0.28 sends an IPv6 address
        target = b"[%b]:%b" % (host, port)
    return origin_of(b"http://" if int(port) == 80 else b"https://", target)


@lru_cache(maxsize=4096)
def origin_of(scheme: bytes, authority: bytes) -> Url:
    # Parsers disagree on where a host ends when it holds a backslash.
    if len(authority) > _MAX_AUTHORITY_BYTES or b"\\" in authority:
        raise BadMessage("its host is too long, or holds a backslash")
    return parse_url((scheme + authority).decode(errors="replace"))


@lru_cache(maxsize=256)
def _read_status_line(line: bytes) -> tuple[int, bool, bytes]:
    parts = _STATUS_LINE.fullmatch(line)
    if parts is None:
        raise BadMessage("it does not begin with an HTTP/1 status line")
    minor, status, phrase = parts.groups(b"")
    if status == b"101":
        raise BadMessage("it switches protocols, which nothing asked for")
    return int(status), minor == b"1", b"HTTP/1.1 %b %b" % (status, phrase)


def _sort_fields(
    first_line: bytes, lines: list[bytes], role_of: Callable[[bytes], bytes], is_http11: bool
) -> tuple[bytes, dict[bytes, bytes], bool]:
    """The lines to pass on, the values meant for this hop, and whether it stays open."""
    if len(lines) > _MAX_LINES:
        raise BadMessage(f"its head has more than {_MAX_LINES} lines", 431)
    kept = [first_line]
    read: dict[bytes, bytes] = {}
    for line in lines[1:]:
        name, colon, value = line.partition(b":")
        if not colon:
            raise BadMessage("a header has no colon")
        role = role_of(name)
        if role is _PASS:
            kept.append(line)
        elif role not in read or role is _DROP:
            read[role] = value.strip(b" \t")
        elif role in _LISTS:
            read[role] += b"," + value
        else:
            raise BadMessage(f"it has more than one {role.decode()} header")
    options = read.get(b"connection") or read.get(b"proxy-connection")
    if options is None:
        keeps_alive = is_http11
    elif options == b"keep-alive":
        keeps_alive = True
    else:
        named = {option.strip(b" \t") for option in options.lower().split(b",")}
        keeps_alive = b"close" not in named and (is_http11 or b"keep-alive" in named)
        kept[1:] = [line for line in kept[1:] if line.partition(b":")[0].lower() not in named]
    return b"\r\n".join(kept), read, keeps_alive


def _check_chunked(read: dict[bytes, bytes], is_http11: bool) -> None:
    is_alone = read[b"transfer-encoding"].lower() == b"chunked" and b"content-length" not in read
    if not (is_alone and is_http11):
        raise BadMessage("Transfer-Encoding must be 'chunked' alone, with no Content-Length")


def _length(value: bytes) -> int:
    if not value.isdigit() or len(value) > 18:
        raise BadMessage("its Content-Length is not one number")
    return int(value)


@lru_cache(maxsize=1024)
def _response_role(name: bytes) -> bytes:
    """`_PASS`, `_DROP`, or the lower-case name of a field that the proxy reads."""
    if not _FIELD_NAME.fullmatch(name):
        raise BadMessage("a header's name is malformed or too long")
    name = name.lower()
    if name in _LISTS:
        return name
    name = name.replace(b"_", b"-")  # some servers read Transfer_Encoding as the real thing
    is_dropped = name in _HOP_BY_HOP | _LISTS or name.startswith(b"proxy-")
    return _DROP if is_dropped else _PASS


@lru_cache(maxsize=1024)
def _request_role(name: bytes) -> bytes:
    if name.lower() in _SINGLE:
        return name.lower()
    return _response_role(name) or (_DROP if reach_of(name) is Reach.INTERNAL else _PASS)
