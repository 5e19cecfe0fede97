"""Requests to the proxy, held to the grammar (RFC 9112).

Nothing is mended. The proxy rebuilds each head from the lines checked here and frames the body
itself, so that no server can read a request differently from the way it was judged.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from safefetch.http1.framing import TOKEN, BadMessage, MessageParser, read_length
from safefetch.rules.forwarding import is_passed_to_server, options_in, without_named
from safefetch.rules.proxy_status import TOKEN_HEADER
from safefetch.rules.url import Url, parse_url

_MAX_LINES = 1000
_MAX_AUTHORITY_BYTES = 300
_MAX_TOKEN_BYTES = 128
_MAX_COMMON_BYTES = 1024
_LISTS = {b"connection", b"proxy-connection", b"upgrade"}
_SINGLE = {b"host", b"content-length", b"transfer-encoding", b"proxy-authorization"}
_SINGLE.add(_STATUS_TOKEN := TOKEN_HEADER.lower())

_START = re.compile(TOKEN + rb"|\Z")
_BARE_LF = re.compile(rb"\n(?<!\r\n)")
_REQUEST = re.compile(rb"(%b{1,32}+) ([!-~\x80-\xff]++) HTTP/(.*)" % TOKEN, re.DOTALL)
_FIELD_NAME = re.compile(TOKEN + rb"{1,256}")
_ABSOLUTE_FORM = re.compile(rb"([A-Za-z][A-Za-z0-9+.-]{0,31}://)([^/?#]*+)/?([^#]*+)")
_AUTHORITY_FORM = re.compile(rb"([^/?#@]+):([0-9]{1,5})")


@dataclass(slots=True)
class RequestFields:
    """All of a request's head that follows its target."""

    source: bytes
    is_http11: bool
    keeps_alive: bool
    wants_websocket: bool
    lines: bytes  # those that are passed on, each after a CRLF: with the framing, without Host
    length: int | None  # of the body; None when it is chunked
    host: bytes
    credentials: bytes  # from Proxy-Authorization
    token: bytes  # to repeat in a Proxy-Status


@dataclass(slots=True)
class RequestHead:
    method: bytes
    target: bytes
    fields: RequestFields


class RequestParser(MessageParser):
    """Reads the requests on one connection, one after another."""

    _searched = 0  # so that a head sent a byte at a time is not searched over and over
    _fields: RequestFields | None = None  # a client mostly repeats them, and they are not reread

    def next_request(self) -> RequestHead | None:
        """The next head, or None until all of it has arrived."""
        data = self.buffer = self.buffer.lstrip(b"\r\n")  # some clients send these after a body
        most = self.framing_left = self.max_framing_bytes
        end = data.find(b"\r\n\r\n", self._searched, most)
        if end < 0:
            if not _START.match(data):
                raise BadMessage("it is not HTTP; the proxy's own URL must begin with http://")
            if _BARE_LF.search(data, self._searched, most):
                raise BadMessage("its lines must end in CRLF")
            if len(data) >= most:
                raise self.too_much_framing()
            self._searched = max(len(data) - 3, 0)
            return None
        parts = _REQUEST.fullmatch(data, 0, end)
        if parts is None:
            raise BadMessage("its first line is not a method, a target and a version")
        method, target, rest = parts.groups()
        fields = self._fields
        if fields is None or fields.source != rest:
            is_common = method == b"CONNECT" and end < _MAX_COMMON_BYTES
            fields = self._fields = (_read_common_fields if is_common else _read_fields)(rest)
        self.buffer, self._searched = data[end + 4 :], 0
        if fields.length != 0:
            if method == b"CONNECT":
                raise BadMessage("a CONNECT request has no body")
            self.expect_body(fields.length, is_chunked=fields.length is None)
        return RequestHead(method, target, fields)


def _read_fields(source: bytes) -> RequestFields:
    lines = source.split(b"\r\n")
    if lines != source.splitlines() or 0 in source:
        raise BadMessage("its lines must end in CRLF, and hold no other CR, LF or NUL")
    if len(lines) > _MAX_LINES:
        raise BadMessage(f"its head has more than {_MAX_LINES} lines", 431)
    is_http11 = lines[0] == b"1.1"
    if not is_http11 and lines[0] != b"1.0":
        raise BadMessage("only HTTP/1.1 and HTTP/1.0 are spoken here")
    kept, read = _sort_lines(lines[1:])
    keeps_alive, wants_websocket = is_http11, False
    if options := read.get(b"connection") or read.get(b"proxy-connection"):
        named = options_in(options)
        kept = without_named(kept, named)
        keeps_alive = b"close" not in named and (is_http11 or b"keep-alive" in named)
        wants_websocket = b"upgrade" in named and read.get(b"upgrade", b"").lower() == b"websocket"
    length: int | None = 0
    if (coding := read.get(b"transfer-encoding")) is not None:
        if coding.lower() != b"chunked" or b"content-length" in read or not is_http11:
            raise BadMessage("Transfer-Encoding must be 'chunked' alone, with no Content-Length")
        kept, length = kept + b"\r\nTransfer-Encoding: chunked", None
    elif b"content-length" in read:
        length = read_length(read[b"content-length"])
        if length >= 1 << 63:  # a server might keep only its low bits
            raise BadMessage("its Content-Length is too large")
        kept += b"\r\nContent-Length: %d" % length
    host, credentials = read.get(b"host", b""), read.get(b"proxy-authorization", b"")
    token = read.get(_STATUS_TOKEN, b"")[:_MAX_TOKEN_BYTES]
    return RequestFields(
        source, is_http11, keeps_alive, wants_websocket, kept, length, host, credentials, token
    )


# A client sends the same CONNECT on one connection after another.
_read_common_fields = lru_cache(maxsize=1024)(_read_fields)


def _sort_lines(lines: list[bytes]) -> tuple[bytes, dict[bytes, bytes]]:
    """The lines to pass on, and the values meant for the proxy, by lower-case name."""
    kept = [b""]
    read: dict[bytes, bytes] = {}
    for line in lines:
        name, colon, value = line.partition(b":")
        if not colon:
            raise BadMessage("a header has no colon")
        if (own := _own_name(name)) is None:
            kept.append(line)
        elif own not in read:
            read[own] = value.strip(b" \t")
        elif own in _SINGLE:
            raise BadMessage(f"it has more than one {own.decode()} header")
        elif own in _LISTS:
            read[own] += b"," + value
    return b"\r\n".join(kept), read


@lru_cache(maxsize=1024)
def _own_name(name: bytes) -> bytes | None:
    """The name in lower case if the header stops at the proxy."""
    if not _FIELD_NAME.fullmatch(name):
        raise BadMessage("a header's name is malformed or too long")
    return None if is_passed_to_server(name) else name.lower()


def plain_destination(target: bytes) -> tuple[Url, bytes]:
    """The origin of an absolute URL, and its path and query just as the client wrote them."""
    parts = _ABSOLUTE_FORM.match(target)
    if parts is None:
        raise BadMessage("this is a proxy, so a request must name a whole URL")
    scheme, authority, path = parts.groups()
    if scheme == b"ws://":  # as aiohttp asks for a WebSocket
        scheme = b"http://"
    if 0x40 in authority and b"\\" not in authority:  # user:password@ is never sent on
        authority = authority.rpartition(b"@")[2]
    return _origin_of(scheme, authority), b"/" + path


def site_inside_tunnel(request: RequestHead) -> tuple[Url, bytes]:
    """The site that a request made to a server itself asks for, and its path and query."""
    target, host = request.target, request.fields.host
    if target[:1] != b"/" and target != b"*":  # a server believes a whole URL before Host
        return plain_destination(target)
    if not host or re.search(rb"[/?#@]", host):
        raise BadMessage("its Host header is missing or malformed")
    return _origin_of(b"http://", host), target


@lru_cache(maxsize=1024)
def tunnel_destination(target: bytes) -> Url:
    """A tunnel is judged as https, or as http if it leads to port 80."""
    parts = _AUTHORITY_FORM.fullmatch(target)
    if parts is None:
        raise BadMessage("CONNECT takes a host and a port, as in example.com:443")
    host, port = parts.groups()
    if b":" in host and not host.startswith(b"["):  # as httpx 0.28 sends an IPv6 address
        target = b"[%b]:%b" % (host, port)
    return _origin_of(b"http://" if int(port) == 80 else b"https://", target)


@lru_cache(maxsize=4096)
def _origin_of(scheme: bytes, authority: bytes) -> Url:
    # Parsers disagree on where a host ends when it holds a backslash.
    if len(authority) > _MAX_AUTHORITY_BYTES or b"\\" in authority:
        raise BadMessage("its host is too long, or holds a backslash")
    return parse_url((scheme + authority).decode(errors="replace"))
