"""What the egress proxy passes on: destinations, header fields and framing.

Every head is rebuilt from its parsed parts and framed by the proxy, so the next hop cannot
read a message differently from the way it was judged.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from safefetch.rules.headers import RawHeaders, Reach, reach_of
from safefetch.rules.proxy_status import TOKEN_HEADER
from safefetch.rules.url import Url, parse_url

CHUNKED = b"Transfer-Encoding: chunked\r\n"
LAST_CHUNK = b"0\r\n\r\n"

_MAX_NAME_BYTES = 256
_MAX_AUTHORITY_BYTES = 300
_MAX_TOKEN_BYTES = 128
_TOKEN = TOKEN_HEADER.lower()

_HOP_BY_HOP = frozenset({b"keep-alive", b"te", b"trailer", b"upgrade", b"http2-settings"})
_READ_HERE = frozenset({
    b"connection", b"content-length", b"transfer-encoding", b"host", b"proxy-authorization", _TOKEN,
})  # fmt: skip
_FIELD_NAME = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_ABSOLUTE_FORM = re.compile(rb"([A-Za-z][A-Za-z0-9+.-]{0,31}://)([^/?#]*)([^#]*)")
_AUTHORITY_FORM = re.compile(rb"([^/?#@\\]+):([0-9]{1,5})")
_PASS, _DROP = b"", b"-"


class BadMessage(Exception):
    """A message that is not passed on. The text repeats nothing from it."""

    def __init__(self, why: str, status: int = 400) -> None:
        super().__init__(why)
        self.status = status


class Request(NamedTuple):
    method: bytes
    target: bytes
    is_http11: bool
    keeps_alive: bool
    fields: bytes  # the lines that leave, with the framing but without Host
    has_body: bool
    is_chunked: bool
    credentials: bytes  # from Proxy-Authorization
    token: str  # to repeat in a Proxy-Status


class Response(NamedTuple):
    status: int
    head: bytes  # the status line and the lines that are passed on, without the blank line
    has_body: bool
    has_length: bool
    keeps_alive: bool
    headers: RawHeaders  # as they arrived


def check_request(
    method: bytes, target: bytes, version: str, keeps_alive: bool, headers: RawHeaders
) -> Request:
    if version not in ("1.1", "1.0"):
        raise BadMessage("only HTTP/1.1 and HTTP/1.0 are spoken here", 505)
    fields, read = _sort_fields(headers, _request_role)
    length, is_chunked = _framing(read, version)
    has_body = is_chunked or bool(length)
    if has_body and method == b"CONNECT":
        raise BadMessage("a CONNECT request has no body")
    if is_chunked:
        fields += CHUNKED
    elif length is not None:
        fields += b"Content-Length: %d\r\n" % length
    credentials = read.get(b"proxy-authorization", b"")
    token = read[_TOKEN][:_MAX_TOKEN_BYTES].decode("latin-1") if _TOKEN in read else ""
    return Request(
        method, target, version == "1.1", keeps_alive, fields, has_body, is_chunked, credentials,
        token,
    )  # fmt: skip


def check_response(
    method: bytes, status: int, phrase: bytes, version: str, keeps_alive: bool, headers: RawHeaders
) -> Response:
    if status == 101 or status < 100:
        raise BadMessage(f"its status is {status}, which nothing asked for")
    fields, read = _sort_fields(headers, _response_role)
    length, _ = _framing(read, version)
    head = b"HTTP/1.1 %d %b\r\n%b" % (status, phrase, fields)
    if 0 in head:
        raise BadMessage("its head holds a NUL byte")
    has_body = status >= 200 and status != 204
    if length is not None and has_body:
        head += b"Content-Length: %d\r\n" % length
    has_body = has_body and status != 304 and method != b"HEAD"
    return Response(status, head, has_body, length is not None, keeps_alive, headers)


def as_chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def plain_destination(target: bytes) -> tuple[Url, bytes]:
    """The origin of an absolute URL, and its path and query just as the client wrote them."""
    parts = _ABSOLUTE_FORM.match(target)
    if parts is None:
        raise BadMessage("this is a proxy, so a request must name a whole URL")
    scheme, authority, path = parts.groups()
    if b"\\" in authority:
        raise BadMessage("the host of its URL holds a backslash")
    url = origin_of(scheme, authority.rpartition(b"@")[2])
    return url, path if path[:1] == b"/" else b"/" + path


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
    if len(authority) > _MAX_AUTHORITY_BYTES or not authority.isascii():
        raise BadMessage("its host is too long, or is not ASCII")
    return parse_url((scheme + authority).decode())


def _sort_fields(
    headers: RawHeaders, role_of: Callable[[bytes], bytes]
) -> tuple[bytes, dict[bytes, bytes]]:
    """The lines to pass on, and the values that are meant for this hop."""
    kept = []
    read: dict[bytes, bytes] = {}
    for field in headers:
        role = role_of(field[0])
        if not role:
            kept.append(field)
        elif role in read:
            if role != b"connection":
                raise BadMessage(f"it has more than one {role.decode()} header")
            read[role] += b"," + field[1]
        elif role is not _DROP:
            read[role] = field[1].strip(b" \t")
    options = read.get(b"connection", b"close").lower()
    if options not in (b"keep-alive", b"close"):
        named = {option.strip(b" \t") for option in options.split(b",")}
        kept = [field for field in kept if field[0].lower() not in named]
    return b"\r\n".join(map(b": ".join, kept)) + b"\r\n" if kept else b"", read


def _framing(read: dict[bytes, bytes], version: str) -> tuple[int | None, bool]:
    """The declared length, and whether the body is chunked."""
    length, coding = read.get(b"content-length"), read.get(b"transfer-encoding")
    if coding is not None:
        if length is not None or version != "1.1" or coding.lower() != b"chunked":
            raise BadMessage("Transfer-Encoding must be 'chunked' alone, with no Content-Length")
        return None, True
    if length is None:
        return None, False
    if not length.isdigit() or len(length) > 20:
        raise BadMessage("its Content-Length is not a number")
    return int(length), False


@lru_cache(maxsize=1024)
def _response_role(name: bytes) -> bytes:
    """`_PASS`, `_DROP`, or the lower-case name of a field that the proxy reads."""
    if len(name) > _MAX_NAME_BYTES or not _FIELD_NAME.fullmatch(name):
        raise BadMessage("a header's name is malformed or too long")
    name = name.lower()
    if name in _READ_HERE:
        return name
    name = name.replace(b"_", b"-")  # some servers read Transfer_Encoding as the real thing
    is_dropped = name in _HOP_BY_HOP or name in _READ_HERE or name.startswith(b"proxy-")
    return _DROP if is_dropped else _PASS


@lru_cache(maxsize=1024)
def _request_role(name: bytes) -> bytes:
    return _response_role(name) or (_DROP if reach_of(name) is Reach.INTERNAL else _PASS)
