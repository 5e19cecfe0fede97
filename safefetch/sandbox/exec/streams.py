"""The caller's standard streams, which the command gets wherever that opens no way out."""

from __future__ import annotations

import fcntl
import os
import select
import socket
import stat
import subprocess

from safefetch.sandbox import command
from safefetch.sandbox.descriptors import Descriptors, pipe
from safefetch.sandbox.errors import SandboxUnavailable
from safefetch.sandbox.exec import restrictions


def lend(lent: Descriptors, descriptor: int) -> int:
    return lent.keep(fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3))


def for_command(lent: Descriptors, number: int, terminal: int | None) -> int | None:
    """What the command gets as this standard stream. None means its own /dev/null."""
    if os.isatty(number):
        return terminal
    status = os.fstat(number)
    if stat.S_ISDIR(status.st_mode) or (stat.S_ISSOCK(status.st_mode) and not _is_fixed(number)):
        raise SandboxUnavailable(
            "a standard stream is a directory or a network socket, which would be a way out: "
            "pass it through a pipe, as with cat"
        )
    is_file = stat.S_ISREG(status.st_mode) or stat.S_ISBLK(status.st_mode)
    if number == 0 and is_file and not restrictions.protects_input():
        cat = command.find_program("cat", "install coreutils")
        with Descriptors() as its:  # it ends with the file, or when the command has gone
            readable, writable = pipe(lent, its)
            subprocess.Popen([cat], stdout=writable, stderr=subprocess.DEVNULL, process_group=0)
        return readable
    is_null = stat.S_ISCHR(status.st_mode) and status.st_rdev == os.stat(os.devnull).st_rdev
    return None if is_null else lend(lent, number)


def _is_fixed(number: int) -> bool:
    """Whether a socket can never be connected to anything else. A TCP socket can."""
    with socket.socket(fileno=os.dup(number)) as stream:
        try:
            stream.getpeername()
        except OSError:
            return False
        return stream.family == socket.AF_UNIX and stream.type != socket.SOCK_DGRAM


def open_closed() -> None:
    """Or one of our own descriptors would be taken for a standard stream."""
    while (lowest := os.open(os.devnull, os.O_RDWR)) < 3:
        pass
    os.close(lowest)


def release() -> None:
    """So that whoever is at the other end of a pipe can tell when the command closes it."""
    with open(os.devnull, "r+b", buffering=0) as null:
        for number in (0, 1):
            if not os.isatty(number):
                os.dup2(null.fileno(), number)


def write_all(descriptor: int, data: bytes) -> None:
    """Write to a stream that the caller may have left non-blocking."""
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
