"""Bulk tunnel data moved from socket to socket inside the kernel. Linux only."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress

from safefetch.proxy.channel import Channel

_PIPE_BYTES = 1024 * 1024
_MOVE_BYTES = 256 * 1024


class Splicer:
    """One pipe serves every tunnel, since `move` leaves it empty or else discards it."""

    def __init__(self) -> None:
        self._pipe: tuple[int, int] | None = None

    def move(self, source: Channel, sink: Channel, may_pass: Callable[[int], bool]) -> int:
        """How many bytes were taken from `source`. After none, an ordinary read finds out why."""
        if sys.platform != "linux" or sink.backlog:
            return 0
        try:
            outlet, inlet = self._pipe = self._pipe or _open_pipe()
            taken = os.splice(source.descriptor, inlet, _MOVE_BYTES, flags=os.SPLICE_F_NONBLOCK)
        except ConnectionError:
            source.is_broken = True
            return 0
        except OSError:
            return 0
        left = taken
        try:
            if left and may_pass(left):
                with suppress(OSError):
                    left -= os.splice(outlet, sink.descriptor, left, flags=os.SPLICE_F_NONBLOCK)
                if left:
                    rest = os.read(outlet, left)
                    left -= len(rest)
                    sink.write(rest)
        finally:
            if left:
                self.close()
        if sink.backlog:
            source.set_reading(False)
        return taken

    def close(self) -> None:
        pipe, self._pipe = self._pipe, None
        for descriptor in pipe or ():
            os.close(descriptor)


def _open_pipe() -> tuple[int, int]:
    import fcntl

    pipe = os.pipe()
    with suppress(OSError):  # over the user's quota, it keeps the default size
        fcntl.fcntl(pipe[0], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return pipe
