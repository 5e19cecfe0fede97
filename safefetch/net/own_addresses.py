"""Whether an address is this machine's, asked of the kernel's routes. No packet is sent."""

from __future__ import annotations

import errno
import socket
import struct
import sys
import threading
from functools import lru_cache

from safefetch.net.workers import after_fork

_RTM_NEWROUTE, _RTM_GETROUTE, _NLM_F_REQUEST, _RTA_DST = 24, 26, 1, 1
_LOCAL_ROUTE_TYPES = (2, 4)  # RTN_LOCAL and RTN_ANYCAST
_REQUEST = struct.Struct("=IHHII BB6xI HH")  # nlmsghdr, rtmsg and one rtattr
_REPLY = struct.Struct("=4xH10x 7xB")  # the message's type and the route's

# An address with no route is not ours. EINVAL and EACCES are "blackhole" and "prohibit" routes.
_NO_ROUTE = (
    errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT,
    errno.EPROTONOSUPPORT, errno.EINVAL, errno.EACCES,
)  # fmt: skip


class _RouteSocket:
    """Linux's own answer, which covers secondary addresses and whole local prefixes."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._close()

    def is_local(self, address: str) -> bool:
        with self._lock:
            try:
                return self._ask(_question(address))
            except BaseException:
                self._close()  # its next reply might answer this question
                raise

    def _ask(self, question: bytes) -> bool:
        if self._socket is None:
            self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        self._socket.send(question)  # the kernel has queued its one reply when this returns
        reply = self._socket.recv(400)
        kind, route_type = _REPLY.unpack_from(reply)
        if kind == _RTM_NEWROUTE:
            return route_type in _LOCAL_ROUTE_TYPES
        if -struct.unpack_from("=i", reply, 16)[0] in (errno.ENETUNREACH, errno.EHOSTUNREACH):
            return False
        raise OSError(errno.EPROTO, "the route was not given")

    def _close(self) -> None:
        sock, self._socket = self._socket, None
        if sock is not None:
            sock.close()


_routes = _RouteSocket()
after_fork(_routes.reset)


def is_own(address: str) -> bool:
    """Raises OSError when the kernel cannot be asked, as when no descriptor is left."""
    if sys.platform == "linux":
        try:
            return _routes.is_local(address)
        except OSError as error:  # a seccomp filter or systemd unit may forbid netlink
            if error.errno is None:  # not the kernel's: a signal handler's TimeoutError, say
                raise
    return _is_its_own_source(address)


def _packed(address: str) -> tuple[int, bytes]:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return family, socket.inet_pton(family, address)


@lru_cache(maxsize=1024)
def _question(address: str) -> bytes:
    family, packed = _packed(address)
    size = len(packed)
    header = (_REQUEST.size + size, _RTM_GETROUTE, _NLM_F_REQUEST, 0, 0)
    return _REQUEST.pack(*header, family, size * 8, 0, 4 + size, _RTA_DST) + packed


def _is_its_own_source(address: str) -> bool:
    """Connecting a UDP socket only picks a route, and a local address is reached from itself."""
    family, packed = _packed(address)
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            return socket.inet_pton(family, probe.getsockname()[0].partition("%")[0]) == packed
    except OSError as error:
        if error.errno in _NO_ROUTE:
            return False
        raise
