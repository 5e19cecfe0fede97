"""Requests to bytes. Nothing that a caller or a server wrote can split a line or a body."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache

from safefetch.http1.framing import LAST_CHUNK, TOKEN, BadMessage, as_chunk, read_length

_IS_TOKEN = re.compile(TOKEN + rb"+").fullmatch
_IS_TARGET = re.compile(rb"[!-~]+").fullmatch
_IS_VALUE = re.compile(rb"[^\r\n\0\v\f]*+").fullmatch


@lru_cache(maxsize=32)
def _header_lines(headers: tuple[tuple[bytes, bytes], ...]) -> tuple[bytes, int | None, bool]:
    """The rest of a head, its body's length (None if chunked), and whether it keeps alive.

    Remembered, since a client mostly repeats its headers.
    """
    lines, keeps_alive = [b" HTTP/1.1"], True
    framings: set[int | None] = set()
    for name, value in headers:
        if not _IS_TOKEN(name):
            raise BadMessage("a header's name is empty, or has a blank or other illegal character")
        if not _IS_VALUE(value):
            raise BadMessage(f"its {name.decode()} header holds a line break or a NUL")
        lines.append(name + b": " + value)
        if (lower := name.lower()) == b"connection":
            keeps_alive &= b"close" not in value.lower()
        elif lower == b"content-length":
            framings.add(read_length(value.strip()))
        elif lower == b"transfer-encoding":
            if value.strip().lower() != b"chunked" or None in framings:
                raise BadMessage("its Transfer-Encoding may only be 'chunked', once")
            framings.add(None)
    if len(framings) > 1:
        raise BadMessage("its headers give the body more than one length")
    return b"\r\n".join([*lines, b"", b""]), framings.pop() if framings else 0, keeps_alive


class RequestWriter:
    """One request: its `head`, and a body that is held to what the head declared."""

    __slots__ = ("_left", "head", "keeps_alive")

    def __init__(
        self, method: bytes, target: bytes, headers: Iterable[tuple[bytes, bytes]]
    ) -> None:
        if not _IS_TOKEN(method) or not _IS_TARGET(target):
            raise BadMessage("its method or target holds an illegal character")
        lines, self._left, self.keeps_alive = _header_lines(tuple(headers))
        self.head = method + b" " + target + lines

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
