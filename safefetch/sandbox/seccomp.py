"""The system calls that sandboxed code may make.

All others fail with ENOSYS, which makes libraries fall back as they do on an old kernel. That
includes glibc going from `clone3`, whose flags a filter cannot read, to `clone`.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
import socket
import termios
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from safefetch.errors import needs_extra
from safefetch.sandbox.descriptors import Descriptors
from safefetch.sandbox.errors import SandboxUnavailable

_ALLOWED = {
    "files": """
        access chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat
        faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl
        fdatasync fgetxattr flistxattr flock fstat fstatfs fsync ftruncate futimesat getcwd
        getdents getdents64 getxattr lchown lgetxattr link linkat listxattr llistxattr lseek lstat
        mkdir mkdirat mknod mknodat newfstatat open openat pipe pipe2 pread64 preadv preadv2
        pwrite64 pwritev pwritev2 read readahead readlink readlinkat readv rename renameat
        renameat2 rmdir sendfile stat statfs statx symlink symlinkat truncate umask unlink
        unlinkat utime utimensat utimes write writev
    """,
    "memory": "brk madvise membarrier mincore mmap mprotect mremap msync munmap",
    "processes": """
        arch_prctl capget execve execveat exit exit_group fork futex getcpu getegid geteuid getgid
        getgroups getpgid getpgrp getpid getppid getpriority getresgid getresuid getrlimit
        getrusage getsid gettid getuid pidfd_open prctl rseq sched_get_priority_max
        sched_get_priority_min sched_getaffinity sched_getparam sched_getscheduler
        sched_setaffinity sched_yield set_robust_list set_tid_address setgid setpgid setpriority
        setregid setresgid setresuid setreuid setrlimit setsid setuid vfork wait4 waitid
    """,
    "signals": """
        alarm kill pause pidfd_send_signal restart_syscall rt_sigaction rt_sigpending
        rt_sigprocmask rt_sigreturn rt_sigsuspend rt_sigtimedwait sigaltstack signalfd4 tgkill tkill
    """,
    "waiting": """
        clock_nanosleep epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait
        eventfd eventfd2 getitimer nanosleep poll ppoll pselect6 select setitimer timer_create
        timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create timerfd_gettime
        timerfd_settime
    """,
    "sockets": """
        accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg
        recvmsg sendmmsg sendmsg sendto setsockopt shutdown
    """,
    "facts": "clock_getres clock_gettime getrandom gettimeofday sysinfo time times uname",
}
# Copying a file copies its attributes, and `shutil` forgives only this error, not ENOSYS.
_UNSUPPORTED = "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr"

_EVERY_BIT = (1 << 64) - 1
_INT_BITS = (1 << 32) - 1
_NEW_NAMESPACE_BITS = 0x7E020000
_SOCKET_TYPE_BITS = 0xF
_IOCTLS = "TCGETS TIOCGWINSZ TIOCGPGRP TIOCOUTQ FIONREAD FIONBIO FIOCLEX FIONCLEX"
_INTERFACE_QUERIES = (0x8910, 0x8912, 0x8913, 0x8915, 0x8933)  # name, list, flags, address, index

Condition = tuple[int, int, int]  # an argument's position, a mask, and the masked value


class Rule(NamedTuple):
    """A system call that is allowed, or fails with `error`, when all its conditions hold."""

    name: str
    conditions: Sequence[Condition] = ()
    error: int | None = None


def common_rules() -> Iterator[Rule]:
    """What cells and commands alike may do."""
    yield from map(Rule, " ".join(_ALLOWED.values()).split())
    yield from (Rule(name, error=errno.ENOTSUP) for name in _UNSUPPORTED.split())
    flags_position = 1 if os.uname().machine == "s390x" else 0
    yield Rule("clone", [(flags_position, _NEW_NAMESPACE_BITS, 0)])
    yield Rule("prlimit64", [(0, _EVERY_BIT, 0)])  # the caller's own limits, not process 1's
    named = (getattr(termios, name) for name in _IOCTLS.split())
    yield from map(ioctl_rule, (*named, *_INTERFACE_QUERIES))

    # A network namespace does not confine every family: vsock reaches the hypervisor.
    yield Rule("socket", [*socket_of(socket.AF_NETLINK), (2, _INT_BITS, socket.NETLINK_ROUTE)])
    for family, kind, protocol in itertools.product(
        (socket.AF_INET, socket.AF_INET6),
        (socket.SOCK_STREAM, socket.SOCK_DGRAM),
        (0, socket.IPPROTO_TCP, socket.IPPROTO_UDP),
    ):
        yield Rule("socket", [*socket_of(family, kind), (2, _INT_BITS, protocol)])


def unix_socket_rules() -> list[Rule]:
    return [Rule(name, socket_of(socket.AF_UNIX)) for name in ("socket", "socketpair")]


def ioctl_rule(request: int) -> Rule:
    return Rule("ioctl", [(1, _INT_BITS, request)])


def socket_of(family: int, kind: int | None = None) -> list[Condition]:
    """The conditions on `socket` or `socketpair` for a family, and perhaps one type of it."""
    return [(0, _INT_BITS, family), *([] if kind is None else [(1, _SOCKET_TYPE_BITS, kind)])]


@functools.cache
def program() -> bytes:
    """The filter for cells."""
    return compiled([*common_rules(), *unix_socket_rules()])


def compiled(rules: Iterable[Rule]) -> bytes:
    """A filter as BPF, for this machine's own architecture alone."""
    try:
        with needs_extra("sandbox"):
            import pyseccomp  # type: ignore[import-untyped]
    except RuntimeError as error:
        raise SandboxUnavailable(
            "libseccomp is not installed: apt install libseccomp2, or dnf install libseccomp"
        ) from error

    allowlist = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.ENOSYS))
    with contextlib.suppress(OSError):  # a tree, not a list; needs libseccomp 2.5
        allowlist.set_attr(pyseccomp.Attr.CTL_OPTIMIZE, 2)
    for name, conditions, failure in rules:
        number = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name)
        if number != -1:  # newer than this libseccomp
            tests = [pyseccomp.Arg(at, pyseccomp.MASKED_EQ, *masked) for at, *masked in conditions]
            action = pyseccomp.ALLOW if failure is None else pyseccomp.ERRNO(failure)
            allowlist.add_rule(action, number, *tests)
    with Descriptors() as own, open(own.holding(b""), "w+b", buffering=0, closefd=False) as file:
        allowlist.export_bpf(file)
        file.seek(0)
        return file.read()
