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
_EMPTY_LAST_BLOCK = b"\x03\x00"
_ZSTD_WINDOW_LOG = 23  # 8 MiB, the most that RFC 9659 lets a server ask for


class Inflater(Protocol):
    @property
    def error(self) -> type[Exception]:
        """What `feed` raises on damaged input."""

    def is_whole(self, is_framed: bool) -> bool:
        """Whether the stream may end here. `is_framed` if a length or chunks said that it does."""

    def feed(self, data: bytes) -> Iterator[bytes]:
        """The output in steps. A step may be empty, to let the caller look at the clock."""


class _Zlib:
    error = zlib.error

    def __init__(self, *, gzip: bool) -> None:
        self._gzip = gzip
        self._member: Any = None
        self._start = b""
        self._past_the_end = False
        self._crc = self._size = 0  # of the member's output

    def is_whole(self, is_framed: bool) -> bool:
        if self._member is None or self._member.eof or not self._gzip:
            return self._member is not None and bool(self._member.eof)
        # Some servers never write the trailer, or stop at a flush. If so, zlib takes what they
        # left out, checksum and all, and ends. Unframed, a stop at a flush is just a cut.
        trailer = struct.pack("<II", self._crc, self._size & 0xFFFF_FFFF)
        endings = [trailer[received:] for received in range(len(trailer))]
        if is_framed and self._size:
            endings.append(_EMPTY_LAST_BLOCK + trailer)
        for ending in endings:
            with suppress(zlib.error):
                if not (trial := self._member.copy()).decompress(ending) and trial.eof:
                    return True
        return False

    def feed(self, data: bytes) -> Iterator[bytes]:
        if self._member is None:
            data = self._start = self._start + data
            if len(data) < 2:
                return
            self._member = zlib.decompressobj(self._window_bits(data))
            self._start = b""
        for offset in range(0, len(data), _SLICE):
            yield from self._inflate(data[offset : offset + _SLICE])

    def _window_bits(self, start: bytes) -> int:
        if self._gzip:
            return 16 + zlib.MAX_WBITS
        has_zlib_header = start[0] & 0x8F == 8 and int.from_bytes(start[:2]) % 31 == 0
        return zlib.MAX_WBITS if has_zlib_header else -zlib.MAX_WBITS

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        while not self._past_the_end:
            if self._member.eof:
                if not data:
                    return
                # Servers pad streams and append comments to them; browsers ignore both.
                self._past_the_end = not (self._gzip and data[0] == 0x1F)
                if not self._past_the_end:
                    self._member = zlib.decompressobj(16 + zlib.MAX_WBITS)
                    self._crc = self._size = 0
                continue
            output = self._member.decompress(data, STEP)
            self._crc, self._size = zlib.crc32(output, self._crc), self._size + len(output)
            yield output
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            if not data and len(output) < STEP:
                return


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
        b"gzip": partial(_Zlib, gzip=True),
        b"deflate": partial(_Zlib, gzip=False),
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
