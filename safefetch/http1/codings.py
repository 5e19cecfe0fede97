"""One inflater for each content coding. None of them ever makes much more than a step at once."""

from __future__ import annotations

import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import Any, Protocol

STEP = 128 * 1024
# Each new member copies the input that is left, so input goes in by slices.
_SLICE = 32 * 1024
_GZIP_MAGIC, _FLUSH_MARK, _EMPTY_LAST_BLOCK = b"\x1f\x8b\x08", b"\0\0\xff\xff", b"\x03\x00"
_ZSTD_WINDOW_LOG = 23  # 8 MiB, the most that RFC 9659 lets a server ask for


class Inflater(Protocol):
    @property
    def error(self) -> type[Exception]:
        """What `feed` raises on damaged input."""

    def is_whole(self, is_framed: bool) -> bool:
        """Whether the stream may end here. `is_framed` if a length or chunks said that it does."""

    def feed(self, data: bytes) -> Iterator[bytes]:
        """The output in steps. A step may be empty, to let the caller look at the clock."""


class _Gzip:
    """The wrapper (RFC 1952) is read here, as zlib cannot say if only the trailer is missing."""

    error = zlib.error
    _checksum = staticmethod(zlib.crc32)

    def __init__(self) -> None:
        self._member: Any = None  # between members
        self._held = self._last_bytes = b""  # part of a header or trailer; the input's last four
        self._is_first, self._past_the_end = True, False
        self._sum = self._size = 0

    def is_whole(self, is_framed: bool) -> bool:
        if self._member is None:
            return not self._held
        # Some servers stop at a flush. Without framing, that cannot be told from a cut.
        if is_framed and self._last_bytes == _FLUSH_MARK and not self._member.eof:
            with suppress(zlib.error):
                return not self._member.decompress(_EMPTY_LAST_BLOCK) and self._member.eof
        return bool(self._member.eof)

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._last_bytes = (self._last_bytes + data[-4:])[-4:]
        end = 0
        while end < len(data):
            # Most bodies are one member, and a page inflates faster in one call than in several.
            start, end = end, end + (STEP if self._is_first else _SLICE)
            rest, self._held = self._held + data[start:end], b""
            while rest and not self._past_the_end:
                if self._member is None:
                    rest = self._read_header(rest)
                elif self._member.eof:
                    rest = self._read_trailer(rest)
                else:
                    yield from self._inflate(rest)
                    rest = self._member.unused_data

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        while not self._member.eof:
            output = self._member.decompress(data, STEP)
            self._sum, self._size = self._checksum(output, self._sum), self._size + len(output)
            yield output
            if not (data := self._member.unconsumed_tail) and len(output) < STEP:
                return

    def _read_header(self, data: bytes) -> bytes:
        # Servers pad streams and append comments to them; browsers ignore both.
        self._past_the_end = not self._is_first and data[0] != _GZIP_MAGIC[0]
        if self._past_the_end:
            return b""
        if not _GZIP_MAGIC.startswith(data[:3]):
            raise zlib.error("it is not gzip")
        flags, end = data[3] if len(data) > 3 else 0, 10
        if flags & 4:  # an extra field
            end += 2 + int.from_bytes(data[10:12], "little")
        for flag in (8, 16):  # a name and a comment
            if flags & flag:
                end = data.find(0, end) + 1 or len(data) + 1
        end += flags & 2  # a checksum of the header
        if end > STEP:
            raise zlib.error("its header is too long")
        if end > len(data):
            self._held = data
        else:
            self._member, self._sum, self._size = zlib.decompressobj(-zlib.MAX_WBITS), 0, 0
        return data[end:]

    def _trailer(self) -> bytes:
        return struct.pack("<II", self._sum, self._size & 0xFFFF_FFFF)

    def _read_trailer(self, data: bytes) -> bytes:
        size = len(trailer := self._trailer())
        if not trailer.startswith(data[:size]):
            raise zlib.error("its checksum is wrong")
        if len(data) < size:
            self._held = data
        else:
            self._member, self._is_first = None, False
        return data[size:]


class _Deflate(_Gzip):
    """One stream, with or without zlib's wrapper (RFC 1950), since servers send both."""

    _checksum = staticmethod(zlib.adler32)

    def _read_header(self, data: bytes) -> bytes:
        self._past_the_end = not self._is_first
        if self._past_the_end or len(data) < 2:
            self._held = data if self._is_first else b""
            return b""
        self._is_wrapped = data[0] & 0x8F == 8 and int.from_bytes(data[:2]) % 31 == 0
        self._member, self._sum = zlib.decompressobj(-zlib.MAX_WBITS), 1
        return data[2:] if self._is_wrapped else data

    def _trailer(self) -> bytes:
        return self._sum.to_bytes(4) if self._is_wrapped else b""


class _Brotli:
    def __init__(self, brotli: Any) -> None:
        self.error = brotli.error
        self._state = brotli.Decompressor()

    def is_whole(self, is_framed: bool) -> bool:
        return bool(self._state.is_finished())

    def feed(self, data: bytes) -> Iterator[bytes]:
        while True:
            output = self._state.process(data, output_buffer_limit=STEP)
            yield output
            if self._state.is_finished() or (not output and self._state.can_accept_more_data()):
                return
            data = b""


class _Zstd:
    def __init__(self, zstd: Any) -> None:
        self.error = zstd.ZstdError
        options = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}
        self._new_frame = partial(zstd.ZstdDecompressor, options=options)
        self._frame = self._new_frame()

    def is_whole(self, is_framed: bool) -> bool:
        return bool(self._frame.eof)

    def feed(self, data: bytes) -> Iterator[bytes]:
        for offset in range(0, len(data), _SLICE):
            rest = data[offset : offset + _SLICE]
            while rest or not (self._frame.eof or self._frame.needs_input):
                if self._frame.eof:
                    self._frame = self._new_frame()
                yield self._frame.decompress(rest, STEP)
                rest = self._frame.unused_data if self._frame.eof else b""


@cache
def inflaters() -> dict[bytes, Callable[[], Inflater]]:
    """The codings that this installation can decode within a bound."""
    found: dict[bytes, Callable[[], Inflater]] = {
        b"gzip": _Gzip,
        b"deflate": _Deflate,
    }
    with suppress(ImportError):
        brotli = import_module("brotli")
        if hasattr(brotli.Decompressor, "can_accept_more_data"):  # 1.2 added the output limit
            found[b"br"] = partial(_Brotli, brotli)
    with suppress(ImportError):
        zstd = import_module(
            "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        )
        found[b"zstd"] = partial(_Zstd, zstd)
    return found
