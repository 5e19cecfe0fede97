"""The messages between the supervisor and the interpreter inside, with no I/O.

Whatever comes from inside may have been written by the cell. So each message is small, holds only
integers or plain bytes, and is not needed to enforce a quota. `inside.replies` writes them.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from safefetch.sandbox.inside import replies
from safefetch.sandbox.quotas import QuotaName

MAX_CODE_BYTES = 10_000_000

_REQUEST_HEAD = struct.Struct("!II")  # cell number, length of the source
_FIXED_LENGTHS = {replies.STARTED: replies.PROCESS_ID.size, replies.FINISHED: replies.OUTCOME.size}
_HINTS: dict[int, QuotaName | None] = {
    replies.NO_HINT: None,
    replies.MEMORY_HINT: "memory_bytes",
    replies.OPEN_FILES_HINT: "open_files",
    replies.DISK_HINT: "disk_bytes",
}
_LAST_LINES: dict[bytes, QuotaName] = {
    b"MemoryError": "memory_bytes",
    b"[Errno 24]": "open_files",
    b"[Errno 28]": "disk_bytes",
}


class BadReply(ValueError):
    """Something inside the sandbox sent what the interpreter never would."""


class Outcome(NamedTuple):
    """How a cell ended. `hint` is the quota that its uncaught exception points to."""

    exit_code: int
    hint: QuotaName | None = None


def encode_source(code: str) -> bytes:
    if not isinstance(code, str):
        raise TypeError(f"code must be a str, not {type(code).__name__}")
    source = code.removeprefix("\ufeff").encode(errors="surrogatepass")
    if len(source) > MAX_CODE_BYTES:
        raise ValueError(f"a cell holds at most {MAX_CODE_BYTES:,} bytes: send data as a file")
    return source


def encode_request(cell: int, source: bytes) -> bytes:
    return _REQUEST_HEAD.pack(cell, len(source)) + source


def parse_replies(data: bytes, cell: int) -> Iterator[tuple[int, bytes]]:
    """The kind and data of each message about `cell`, or `BadReply`.

    `data` is all that the pipe held. Each message was written whole, so none is partial.
    """
    position = 0
    while position < len(data):
        start = position + replies.HEAD.size
        if start > len(data):
            raise BadReply("a message has no head")
        kind, number, length = replies.HEAD.unpack_from(data, position)
        position = start + length
        if kind > replies.FINISHED or number > cell or position > len(data):
            raise BadReply("a message has a bad head")
        if length != _FIXED_LENGTHS.get(kind, length):
            raise BadReply("a message has the wrong length")
        if number == cell:  # a thread may have been sending an image as an earlier cell ended
            yield kind, data[start:position]


def parse_outcome(data: bytes) -> Outcome:
    exit_code, hint = replies.OUTCOME.unpack(data)
    if hint not in _HINTS:
        raise BadReply("a message has an unknown hint")
    return Outcome(exit_code, _HINTS[hint])


def hint_in(stderr: bytes) -> QuotaName | None:
    """The hint for a program that replaced the interpreter, and so left only a traceback."""
    last_line = stderr[-1000:].rstrip().rpartition(b"\n")[2]
    return next((name for text, name in _LAST_LINES.items() if text in last_line), None)


def blames_disk(stderr: bytes) -> bool:
    """Whether a child process or SQLite reported a full disk, which their errors do not carry."""
    return b"No space left on device" in stderr or b"database or disk is full" in stderr
