"""The caller's standard streams, which the command gets wherever that opens no way out."""

from __future__ import annotations

import contextlib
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
from safefetch.sandbox.exec.job import Job

INPUT_FILE = "/dev/input-file"


def lend(lent: Descriptors, descriptor: int) -> int:
    return lent.keep(fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3))


def input_file(job: Job) -> str | None:
    """The path of standard input, if the command is to read it through a read-only mount.

    Whoever owns a file can change its mode and times through any descriptor of a writable mount.
    """
    status = os.fstat(0)
    if _is_owned_input(job) and stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IRUSR:
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.stat(path := os.readlink("/proc/self/fd/0"))):
                return path
    return None


def _is_owned_input(job: Job) -> bool:
    status = os.fstat(0)
    is_read_only = fcntl.fcntl(0, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    return is_read_only and status.st_uid == job.user and status.st_nlink > 0


def for_command(
    lent: Descriptors, job: Job, number: int, terminal: int | None, *, is_mounted: bool
) -> int | None:
    """What the command gets as this standard stream. None means its own /dev/null.

    `is_mounted` says that standard input is an `input_file`, which init opens again.
    """
    if os.isatty(number):
        return terminal
    status = os.fstat(number)
    if stat.S_ISDIR(status.st_mode) or (stat.S_ISSOCK(status.st_mode) and not _is_fixed(number)):
        raise SandboxUnavailable(
            "a standard stream is a directory or a network socket, which would be a way out: "
            "pass it through a pipe, as with cat"
        )
    if stat.S_ISCHR(status.st_mode) and status.st_rdev == os.stat(os.devnull).st_rdev:
        return None
    if job.layout.owner and status.st_uid == 0 and _is_unnamed_pipe(number):
        os.fchown(number, job.user, -1)  # or it could not open /dev/stdout and the like
    if number == 0 and not is_mounted and _could_change_input(job):
        cat = command.find_program("cat", "install coreutils", job.layout.untrusted)
        with Descriptors() as its:  # it ends with the file, or when the command has gone
            readable, writable = pipe(lent, its)
            subprocess.Popen([cat], stdout=writable, stderr=subprocess.DEVNULL, process_group=0)
        return readable
    return lend(lent, number)


def _could_change_input(job: Job) -> bool:
    mode = os.fstat(0).st_mode
    if stat.S_ISREG(mode) or stat.S_ISBLK(mode):
        return _is_owned_input(job) or not restrictions.protects_input()
    return stat.S_ISCHR(mode) and _is_owned_input(job)


def _is_unnamed_pipe(number: int) -> bool:
    return os.readlink(f"/proc/self/fd/{number}").startswith("pipe:")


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
