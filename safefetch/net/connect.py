"""Step 4: the one place that opens a socket. It takes judged addresses, never a name."""

from __future__ import annotations

import errno
import os
import socket
import sys
from itertools import zip_longest
from time import monotonic

from safefetch.net.runtimes import Runtime, TimeUp, is_ready
from safefetch.rules.addresses import Address
from safefetch.rules.verdicts import Judged
from safefetch.settings import SocketOptions

ATTEMPT_DELAY = 0.25  # RFC 8305
MAX_ATTEMPTS = 16
MAX_SOCKETS = 3  # at once, or names with many dead addresses would use up the descriptors
_IN_PROGRESS = (0, errno.EINPROGRESS, errno.EWOULDBLOCK)
_NONBLOCK = getattr(socket, "SOCK_NONBLOCK", 0)  # where there is one, it saves a system call


def in_dialling_order(addresses: Judged) -> list[Address]:
    """The resolver's order, but with the families alternating, since one may be broken."""
    if len(addresses) <= 1:
        return list(addresses)
    preferred = [address for address in addresses if address.version == addresses[0].version]
    others = [address for address in addresses if address.version != addresses[0].version]
    pairs = zip_longest(preferred, others)
    return [address for pair in pairs for address in pair if address][:MAX_ATTEMPTS]


async def connect(
    addresses: Judged,
    port: int,
    runtime: Runtime,
    until: float,
    local_address: str | None = None,
    socket_options: SocketOptions = (),
) -> tuple[socket.socket, Address]:
    """A non-blocking socket to whichever address answers first. Raises OSError or `TimeUp`."""
    if len(addresses) != 1:
        return await _race(addresses, port, runtime, until, local_address, socket_options)
    sock = _begin(addresses[0], port, local_address, socket_options)
    try:
        if not is_ready((sock,), True):
            await runtime.wait((sock,), True, until)
        if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise _socket_error(code)
    except BaseException:
        sock.close()
        raise
    return sock, addresses[0]


async def _race(
    addresses: Judged,
    port: int,
    runtime: Runtime,
    until: float,
    local_address: str | None,
    socket_options: SocketOptions,
) -> tuple[socket.socket, Address]:
    untried = in_dialling_order(addresses)
    attempts: dict[socket.socket, Address] = {}
    errors: list[OSError] = []
    try:
        while untried or attempts:
            if untried:
                if len(attempts) == MAX_SOCKETS:  # the first stays, as the network may be slow
                    del attempts[given_up := list(attempts)[1]]
                    given_up.close()
                address = untried.pop(0)
                try:
                    attempts[_begin(address, port, local_address, socket_options)] = address
                except OSError as error:
                    errors.append(error)
                    continue
            patience = min(until, monotonic() + ATTEMPT_DELAY) if untried else until
            for sock in await _ended(list(attempts), runtime, patience, until):
                address = attempts.pop(sock)
                if not (code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                    return sock, address
                sock.close()
                errors.append(_socket_error(code))
        # "Connection refused" over IPv4 says more than "unreachable" over IPv6.
        raise min(errors, key=lambda error: error.errno == errno.ENETUNREACH)
    finally:
        for sock in attempts:
            sock.close()


async def _ended(
    sockets: list[socket.socket], runtime: Runtime, patience: float, until: float
) -> list[socket.socket]:
    """The attempts that have succeeded or failed by `patience`."""
    if not is_ready(sockets, True):
        try:
            await runtime.wait(sockets, True, patience)
        except TimeUp:
            if patience >= until:
                raise
            return []
    return sockets if len(sockets) == 1 else [sock for sock in sockets if is_ready([sock], True)]


def _begin(
    address: Address, port: int, local_address: str | None, socket_options: SocketOptions
) -> socket.socket:
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    sock = socket.socket(family, socket.SOCK_STREAM | _NONBLOCK)
    try:
        if sock.gettimeout() != 0:  # gevent's sockets ignore the flag
            sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for option in socket_options:
            sock.setsockopt(*option)
        if local_address is not None:
            sock.bind((local_address, 0))
        if (code := sock.connect_ex((address.text, port))) not in _IN_PROGRESS:
            raise _socket_error(code)
    except BaseException:
        sock.close()
        raise
    return sock


def _socket_error(code: int) -> OSError:
    if sys.platform == "win32":  # Winsock's codes mean nothing to strerror
        from ctypes import FormatError

        return OSError(code, FormatError(code))
    return OSError(code, os.strerror(code))
