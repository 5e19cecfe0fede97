"""What a cell puts out, kept within bounds however much it writes. There is no I/O here."""

from __future__ import annotations

import codecs
import struct
from collections.abc import Callable
from typing import Literal, Self

Stream = Literal["stdout", "stderr"]

MAX_IMAGES = 100
MAX_PIXELS = 25_000_000  # a small PNG file can be a huge image, which the application may open

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_SIZE = struct.Struct("!II")
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_ENDING_BYTES = 4000
_Decoder = codecs.getincrementaldecoder("utf-8")


class Output(str):
    """A piece of a running cell's output, as `on_output` gets it. It is untrusted.

    Attributes:
        stream: "stdout" or "stderr".
    """

    stream: Stream

    def __new__(cls, text: str, stream: Stream = "stdout") -> Self:
        piece = super().__new__(cls, text)
        piece.stream = stream
        return piece


OnOutput = Callable[[Output], object]


class BoundedText:
    """Enough of the start and end of some UTF-8 to give `limit` bytes of it."""

    def __init__(self, limit: int) -> None:
        self.written = 0
        self._start_limit, self._end_limit = limit // 2, max(limit, _ENDING_BYTES)
        self._start, self._end = bytearray(), bytearray()

    def add(self, data: bytes) -> None:
        self.written += len(data)
        room = self._start_limit - len(self._start)
        self._start += data[:room]
        self._end += data[room:]
        del self._end[: -self._end_limit]

    def ending(self, size: int = _ENDING_BYTES) -> bytes:
        end = self._end[max(0, len(self._end) - size) :]
        return bytes(self._start[max(0, len(self._start) + len(end) - size) :] + end)

    def within(self, size: int) -> bytes:
        """All of it if it fits. Otherwise its start and end, with a note between if that fits."""
        if self.written <= size:
            return bytes(self._start + self._end)
        longest_note = len(_cut_note(self.written))
        room = size - longest_note if size >= 2 * longest_note else size
        start = _whole_characters(bytes(self._start[: room // 2]))
        end = self.ending(room - len(start))
        end = end[:3].lstrip(_CONTINUATION_BYTES) + end[3:]
        note = _cut_note(self.written - len(start) - len(end)) if room < size else b""
        return start + note + end


def _cut_note(count: int) -> bytes:
    return f"\n[... {count:,} bytes cut ...]\n".encode()


def _whole_characters(data: bytes) -> bytes:
    decoder = _Decoder("replace")
    decoder.decode(data[-3:])
    return data[: len(data) - len(decoder.getstate()[0])]


def fair_shares(sizes: list[int], room: int) -> list[int]:
    """Divide `room` so that a flood of one kind, such as prints, cannot crowd out a traceback."""
    shares = [0] * len(sizes)
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], room // (len(sizes) - done))
        room -= shares[index]
    return shares


class Images:
    """Puts images together from their parts, and keeps the PNG files that fit in `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.kept: list[bytes] = []
        self.any_dropped = False
        self._room = limit
        self._partial = bytearray()

    def start(self) -> None:
        self._partial.clear()

    def add(self, part: bytes) -> None:
        if len(self._partial) <= self._room:
            self._partial += part

    def end(self) -> None:
        image = self._partial
        if len(image) <= self._room and len(self.kept) < MAX_IMAGES and _is_modest_png(image):
            self.kept.append(bytes(image))
            self._room -= len(image)
        else:
            self.any_dropped = True
        image.clear()


def _is_modest_png(image: bytearray) -> bool:
    if not image.startswith(_PNG_START) or len(image) < len(_PNG_START) + _PNG_SIZE.size:
        return False
    width, height = _PNG_SIZE.unpack_from(image, len(_PNG_START))
    return bool(0 < width * height <= MAX_PIXELS)


class LiveOutput:
    """Queues the first `limit` bytes of output as text for `on_output`."""

    def __init__(self, on_output: OnOutput, limit: int) -> None:
        self.waiting: list[Output] = []
        self._on_output, self._room = on_output, limit
        self._decoders: dict[Stream, codecs.IncrementalDecoder] = {
            "stdout": _Decoder("replace"),
            "stderr": _Decoder("replace"),
        }

    def add(self, stream: Stream, data: bytes) -> None:
        data = data[: self._room]
        self._room -= len(data)
        if text := self._decoders[stream].decode(data):
            self.waiting.append(Output(text, stream))

    def deliver(self) -> None:
        pieces, self.waiting = self.waiting, []
        for piece in pieces:
            self._on_output(piece)

    def finish(self) -> None:
        for stream, decoder in self._decoders.items():
            # A character that the limit cut in two is left out rather than shown as damaged.
            if text := decoder.decode(b"", final=self._room > 0):
                self.waiting.append(Output(text, stream))
        self.deliver()
