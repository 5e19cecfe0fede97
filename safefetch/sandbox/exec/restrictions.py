"""What a command may ask of the kernel: its system calls, and Landlock's rules for its files.

A read-only mount does not stop a connection to a Unix socket on it. From Landlock version 9 the
kernel can refuse the sockets that were made outside, and leave the command its own. On an older
kernel the only way to keep it from the host's is to give it none but connected pairs.
"""

from __future__ import annotations

import errno
import fcntl
import os
import socket
import stat
import termios
from collections.abc import Iterable, Iterator

from safefetch.sandbox import seccomp
from safefetch.sandbox.exec import init
from safefetch.sandbox.seccomp import Rule

# Ordinary programs use these, and a cell of Python can do without them.
_MORE_CALLS = """
    capset futex_waitv get_mempolicy inotify_add_watch inotify_init
    inotify_init1 inotify_rm_watch ioprio_get ioprio_set memfd_create mlock mlock2 mlockall munlock
    munlockall rt_sigqueueinfo rt_tgsigqueueinfo sched_getattr sched_setattr sched_setparam
    sched_setscheduler semctl semget semop semtimedop
    setfsgid setfsuid shmat shmctl shmdt shmget signalfd splice sync_file_range syncfs tee
"""
# Not TIOCSTI or TIOCLINUX, which type into a terminal, nor TIOCSETD, which loads a driver.
_TERMINAL_IOCTLS = """
    TCSETS TCSETSW TCSETSF TCFLSH TCSBRK TCXONC TIOCSWINSZ TIOCSPGRP TIOCSCTTY TIOCNOTTY TIOCPKT
    FIOASYNC
"""
_UNNAMED_IOCTLS = (
    *(0x802C542A, 0x402C542B, 0x402C542C, 0x402C542D),  # TCGETS2 and the three TCSETS2
    *(0x80045430, 0x40045431, 0x5441, 0x5429),  # TIOCGPTN, TIOCSPTLCK, TIOCGPTPEER, TIOCGSID
)
# Where each of these takes a file's mode.
_MODE_POSITIONS = {"chmod": 1, "fchmod": 1, "fchmodat": 2, "fchmodat2": 2, "creat": 1}
_MODE_POSITIONS |= {"open": 2, "openat": 3, "mknod": 1, "mknodat": 2}

_WRITE_FILE, _REFER, _TRUNCATE, _RESOLVE_UNIX = 1 << 1, 1 << 13, 1 << 14, 1 << 16
# The version that each right needs. Under version 1 no file could be moved between folders.
_RIGHTS = {_WRITE_FILE: 2, _REFER: 2, _TRUNCATE: 3, _RESOLVE_UNIX: 9}


def landlock_version() -> int:
    """0 where there is no Landlock."""
    try:
        return init.call("syscall", init.LANDLOCK_CREATE_RULESET, 0, 0, 1)
    except OSError:
        return 0


def protects_input() -> bool:
    """Whether the kernel can keep a command from changing a file that is open for its input."""
    return landlock_version() >= _RIGHTS[_TRUNCATE]


def for_init(writable: Iterable[str], streams: Iterable[int]) -> dict[str, object]:
    """The part of init's orders that restricts it.

    Landlock repeats what the mounts say about writing, since they do not stop a file that was
    given as input from being opened again, through /proc, for writing.
    """
    version = landlock_version()
    handled = sum(right for right, since in _RIGHTS.items() if version >= since)
    writing = handled & ~_RESOLVE_UNIX
    granted = {path: writing if os.path.isdir(path) else writing & ~_REFER for path in writable}
    granted |= {"/dev": writing, "/proc": writing}
    for stream in streams:
        if fcntl.fcntl(stream, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
            granted[f"/proc/self/fd/{stream}"] = writing & ~_REFER
    program = seccomp.compiled(_system_calls(has_own_sockets=bool(handled & _RESOLVE_UNIX)))
    return {"handled_rights": handled, "granted_rights": granted, "seccomp": program}


def _system_calls(*, has_own_sockets: bool) -> Iterator[Rule]:
    # Such a program would lend the caller's rights to whoever ran it later. An ordinary user keeps
    # set-group-ID, which a team's shared folders have.
    lending_bits = [stat.S_ISUID, stat.S_ISGID] if os.getegid() == 0 else [stat.S_ISUID]
    more = (Rule(name) for name in _MORE_CALLS.split())
    for rule in (*seccomp.common_rules(), *more):
        if (position := _MODE_POSITIONS.get(rule.name)) is None:
            yield rule
        else:
            yield Rule(rule.name, [(position, sum(lending_bits), 0)])
            for bit in lending_bits:
                yield Rule(rule.name, [(position, bit, bit)], errno.EPERM)
    named = (getattr(termios, name) for name in _TERMINAL_IOCTLS.split())
    yield from map(seccomp.ioctl_rule, (*named, *_UNNAMED_IOCTLS))
    if has_own_sockets:
        yield from seccomp.unix_socket_rules()
    else:
        yield Rule("socket", seccomp.socket_of(socket.AF_UNIX), errno.EACCES)
        # Not a pair of datagram sockets, which can still send to any address.
        for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
            yield Rule("socketpair", seccomp.socket_of(socket.AF_UNIX, kind))
