"""Descriptors that are closed together, and that a fork of the application does not keep."""

from __future__ import annotations

import ctypes
import fcntl
import os
import weakref
from typing import Self

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)
_groups: weakref.WeakSet[Descriptors] = weakref.WeakSet()


class Descriptors:
    def __init__(self) -> None:
        self.numbers: list[int] = []
        _groups.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def keep(self, number: int) -> int:
        # A daemon may have closed its standard streams, and a child's would replace these.
        if number < 3:
            number, low = fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, 3), number
            os.close(low)
        self.numbers.append(number)
        return number

    def holding(self, data: bytes) -> int:
        """A descriptor from which `data` can be read."""
        # Some builds of Python, such as conda-forge's, have no os.memfd_create.
        number = _libc.memfd_create(b"safefetch", _MFD_CLOEXEC)
        if number < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        number = self.keep(number)
        os.pwrite(number, data, 0)
        return number

    def close(self) -> None:
        while self.numbers:
            os.close(self.numbers.pop())


def pipe(reader: Descriptors, writer: Descriptors) -> tuple[int, int]:
    read_end, write_end = os.pipe()
    return reader.keep(read_end), writer.keep(write_end)


def _close_all() -> None:
    for group in list(_groups):
        group.close()


# A fork that kept them would keep a dead application's sandboxes alive.
os.register_at_fork(after_in_child=_close_all)
