"""The server name in the first bytes of a tunnel (RFC 8446 section 4.1.2, RFC 6066 section 3)."""

from __future__ import annotations

import re
import struct
from functools import lru_cache
from typing import NamedTuple

MAX_HELLO_BYTES = 32 * 1024
_MAX_RECORDS = 64
_MAX_RECORD_BYTES = 16 * 1024
_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME, _HOST_NAME = 22, 1, 0, 0
_OTHER_RECORDS = (20, 21, 23)
_read_extension_head = struct.Struct("!HH").unpack_from
_pack_sizes = struct.Struct("!HI").pack  # a record's, then its message's type and size
_NAME = re.compile(rb"[A-Za-z0-9._-]{1,254}")


class Hello(NamedTuple):
    is_tls: bool
    server_name: str | None = None
    is_malformed: bool = False


NOT_TLS = Hello(False)
MALFORMED = Hello(True, is_malformed=True)


def read_hello(data: bytes) -> Hello | None:
    """What a tunnel's first bytes are, or None if more are needed. Never raises."""
    # The record's version is not looked at, since some servers do not look either.
    if data and data[0] != _HANDSHAKE:
        if data[0] not in _OTHER_RECORDS or data[1:2] not in (b"", b"\x03"):
            return NOT_TLS
        return MALFORMED if len(data) > 1 else None  # a server may skip it and read a hello
    if len(data) > 5 and data[1] != 3 and data[5] != _CLIENT_HELLO and any(data[3:5]):
        return NOT_TLS  # MySQL and MongoDB begin with a length, whose first byte may be 22
    try:
        message = _first_message(data)
        return None if message is None else Hello(True, _server_name(message))
    except (ValueError, IndexError, struct.error):
        return MALFORMED


def _first_message(data: bytes) -> bytes | None:
    """The ClientHello, which may be split over several records."""
    size = len(data) - 5
    if 4 <= size < _MAX_RECORD_BYTES and data[3:9] == _pack_sizes(size, 1 << 24 | size - 4):
        return data[5:]  # as nearly always, it is one record and nothing follows
    message, at = b"", 0
    for _ in range(_MAX_RECORDS):
        end = at + 5 + int.from_bytes(data[at + 3 : at + 5])
        if end > MAX_HELLO_BYTES or data[at : at + 1] not in (b"", b"\x16"):
            break
        if end > len(data):
            return None
        message += data[at + 5 : end]
        at = end
        size = 4 + int.from_bytes(message[1:4])
        if len(message) >= size:
            if message[0] != _CLIENT_HELLO or len(message) > size:
                break
            return message
    raise ValueError


def _server_name(message: bytes) -> str | None:
    at = 38  # past the type, the length, the version and the random bytes
    at += 1 + message[at]  # the session id
    at += 2 + (message[at] << 8 | message[at + 1])  # the cipher suites
    at += 1 + message[at]  # the compression methods
    end = len(message)
    if at == end:
        return None
    if at + 2 + (message[at] << 8 | message[at + 1]) != end:
        raise ValueError
    at += 2
    names = []
    while at < end:
        kind, size = _read_extension_head(message, at)
        at += 4 + size
        if kind == _SERVER_NAME:
            names.append(_only_name(message[at - size : at]))
    # Given two names, the server might pick the one that was not judged.
    if at != end or len(names) > 1:
        raise ValueError
    return names[0] if names else None


@lru_cache(maxsize=1024)
def _only_name(extension: bytes) -> str:
    name = extension[5:]
    prefix = (len(name) + 3).to_bytes(2) + bytes([_HOST_NAME]) + len(name).to_bytes(2)
    if extension[:5] != prefix or not _NAME.fullmatch(name):
        raise ValueError
    return name.decode().lower()
