"""What the interpreter tells the supervisor. `sandbox.messages` reads it.

Each message fits in one atomic write to a pipe. So neither an interrupt nor another thread can
leave half of one behind, and longer data goes in several.
"""

import os
import struct

STARTED, VALUE, ERROR, IMAGE_START, IMAGE_PART, IMAGE_END, FINISHED = range(7)
HEAD = struct.Struct("!BIH")  # kind, cell number, length of the data
MAX_DATA = 4096 - HEAD.size
PROCESS_ID = struct.Struct("!I")  # the data of STARTED
OUTCOME = struct.Struct("!BB")  # the data of FINISHED: the exit code and a hint
NO_HINT, MEMORY_HINT, OPEN_FILES_HINT, DISK_HINT = range(4)

pipe = -1
cell = 0
interpreter_id = os.getpid()


def is_interpreter() -> bool:
    """False in a child that a cell has forked."""
    return os.getpid() == interpreter_id


def send(kind: int, data: bytes = b"") -> None:
    if is_interpreter():
        for start in range(0, len(data) or 1, MAX_DATA):
            part = data[start : start + MAX_DATA]
            os.write(pipe, HEAD.pack(kind, cell, len(part)) + part)


def send_text(kind: int, text: str) -> None:
    send(kind, text.encode(errors="backslashreplace"))
