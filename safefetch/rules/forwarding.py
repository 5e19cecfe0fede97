"""Which header lines the egress proxy passes on (RFC 9110 section 7.6.1).

`lines` are header lines that a parser has checked, each after a CRLF.
"""

from __future__ import annotations

import re
from collections.abc import Set

from safefetch.rules.headers import Reach, reach_of

# With either dash, since some programs read Transfer_Encoding as the real thing.
_HOP_BY_HOP = (
    rb"connection|keep[-_]alive|te|trailer|upgrade|http2[-_]settings|transfer[-_]encoding"
    rb"|content_length|proxy[-_][^:]*+"
)
_STOPS_AT_PROXY = re.compile(rb"(?i)host|content-length|" + _HOP_BY_HOP)
_HOP_BY_HOP_LINE = re.compile(rb"\r\n(?i:%b):[^\r]*+" % _HOP_BY_HOP)
_CONNECTION = re.compile(rb"\nconnection:(?! keep-alive(?:\r|\Z))([^\r]*+)")
_NAMES_NO_LINE = frozenset({b"keep-alive", b"close", b"content-length"})


def is_passed_to_server(name: bytes) -> bool:
    """The proxy writes a request's Host and framing itself."""
    return not _STOPS_AT_PROXY.fullmatch(name) and reach_of(name) is not Reach.INTERNAL


def passed_to_client(lines: bytes, lower_lines: bytes) -> bytes:
    """A response's lines, without its Transfer-Encoding and all else that is for one hop."""
    if options := _CONNECTION.findall(lower_lines):
        lines = without_named(lines, options_in(b",".join(options)))
    return _HOP_BY_HOP_LINE.sub(b"", lines)


def options_in(connection: bytes) -> Set[bytes]:
    return {option.strip(b" \t") for option in connection.lower().split(b",")}


def without_named(lines: bytes, options: Set[bytes]) -> bytes:
    """Drop the headers that a Connection header names. It cannot take the framing away."""
    if not (names := options - _NAMES_NO_LINE):
        return lines
    kept = (line for line in lines.split(b"\r\n")[1:] if line.split(b":")[0].lower() not in names)
    return b"\r\n".join([b"", *kept])
