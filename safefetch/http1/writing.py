"""Requests to bytes. Nothing that a caller or a server wrote can split a line or a body."""

from __future__ import annotations

import re
from functools import lru_cache

from safefetch.http1.framing import LAST_CHUNK, TOKEN, BadMessage, as_chunk, read_length
from safefetch.rules.headers import RawHeaders

_IS_TOKEN = re.compile(TOKEN + rb"+").fullmatch
_IS_TARGET = re.compile(rb"[!-~]+").fullmatch
_IS_VALUE = re.compile(rb"[^\r\n\0\v\f]*+").fullmatch
_DECIDING_NAMES = (b"content-length", b"transfer-encoding", b"connection")


@lru_cache(maxsize=1024)
def _deciding_name(name: bytes) -> bytes | None:
    """The lower-case name if it bears on framing. Raises unless it is a valid name."""
    if not _IS_TOKEN(name):
        raise BadMessage("a header's name is empty, or holds a blank or other illegal character")
    return name.lower() if name.lower() in _DECIDING_NAMES else None


class RequestWriter:
    """One request: its `head`, and a body that is held to what the head declared."""

    __slots__ = ("_left", "head", "keeps_alive")

    def __init__(self, method: bytes, target: bytes, headers: RawHeaders) -> None:
        if not _IS_TOKEN(method) or not _IS_TARGET(target):
            raise BadMessage("its method or target holds an illegal character")
        self.keeps_alive = True
        framings: set[int | None] = set()
        parts = [method, b" ", target, b" HTTP/1.1"]
        for name, value in headers:
            deciding = _deciding_name(name)
            if not _IS_VALUE(value):
                raise BadMessage(f"its {name.decode()} header holds a line break or a NUL")
            parts += b"\r\n", name, b": ", value
            if deciding is None:
                continue
            if deciding == b"connection":
                self.keeps_alive &= b"close" not in value.lower()
            elif deciding == b"content-length":
                framings.add(read_length(value.strip()))
            elif value.strip().lower() == b"chunked" and None not in framings:
                framings.add(None)
            else:
                raise BadMessage("its Transfer-Encoding may only be 'chunked', once")
        if len(framings) > 1:
            raise BadMessage("its headers give the body more than one length")
        self._left = framings.pop() if framings else 0  # None when chunked
        parts.append(b"\r\n\r\n")
        self.head = b"".join(parts)

    def body(self, data: bytes) -> bytes:
        """A piece of the body, framed."""
        if self._left is None:
            return as_chunk(data)
        self._left -= len(data)
        if self._left < 0:
            raise BadMessage("its body is longer than its Content-Length")
        return data

    def end(self) -> bytes:
        """What follows the last piece."""
        if self._left:
            raise BadMessage("its body is shorter than its Content-Length")
        return LAST_CHUNK if self._left is None else b""
