"""The messages between the supervisor and `bootstrap`, with no I/O.

Whatever comes from inside may have been written by the cell. So each message is a few
fixed-size integers, and none is needed to enforce a quota.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from safefetch.sandbox.quotas import QuotaName

MAX_CODE_BYTES = 10_000_000

_REQUEST_HEAD = struct.Struct("!II")  # cell number, length of the source
_REPLY = struct.Struct("!IhB")  # cell number, exit code, index into _HINTS
_HINTS: tuple[QuotaName | None, ...] = (None, "memory_bytes", "open_files", "disk_bytes")
_LAST_SIGNAL = 64
_LAST_LINES: dict[bytes, QuotaName] = {
    b"MemoryError": "memory_bytes",
    b"[Errno 24]": "open_files",
    b"[Errno 28]": "disk_bytes",
}

# One byte more than a reply, so that a reply with something after it is seen to be wrong.
READ_SIZE = _REPLY.size + 1


class BadMessage(ValueError):
    """Something inside the sandbox sent what the bootstrap never would."""


class Reply(NamedTuple):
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


def parse_reply(data: bytes, cell: int) -> Reply:
    """Read the reply to `cell`, or raise `BadMessage`. Cell 0 reports the interpreter's exit.

    A pipe never splits a write this small, so there is no partial message to wait for.
    """
    if len(data) != _REPLY.size:
        raise BadMessage(f"a reply has {_REPLY.size} bytes, not {len(data)}")
    number, exit_code, hint = _REPLY.unpack(data)
    if number != cell:
        raise BadMessage(f"a reply to cell {number} came during cell {cell}")
    if not -_LAST_SIGNAL <= exit_code <= 255 or hint >= len(_HINTS):
        raise BadMessage("a reply holds a value that is out of range")
    return Reply(exit_code, _HINTS[hint])


def hint_in(stderr: bytes | bytearray) -> QuotaName | None:
    """The hint for a program that replaced the interpreter, and so left only a traceback."""
    last_line = stderr[-1000:].rstrip().rpartition(b"\n")[2]
    return next((name for text, name in _LAST_LINES.items() if text in last_line), None)


def blames_disk(stderr: bytes | bytearray) -> bool:
    """Whether a child process or SQLite reported a full disk, which their errors do not carry."""
    end = stderr[-4000:]
    return b"No space left on device" in end or b"database or disk is full" in end
