"""The service's listening socket, and the share of our descriptors that each user of them gets.

Stopping a cell takes descriptors, and a sandbox that cannot be stopped is destroyed. So neither
callers without the token nor further sandboxes may take the last ones.
"""

from __future__ import annotations

import contextlib
import dataclasses
import resource
import socket
import time
from collections.abc import Callable
from typing import Any

from safefetch.server.log import say
from safefetch.server.pool import PoolSettings

Ends = tuple[tuple[str, int], tuple[str, int]]  # a connection's peer, and our own address

_MAX_STRANGERS = 4096
_SPARE_DESCRIPTORS = 64
_SANDBOX_DESCRIPTORS = 28  # its caller's connections included
_NETWORK_DESCRIPTORS = 300  # two for each connection that its proxy may hold
# Time for a caller who has the token to show it, even in a burst of connections.
_GRACE_SECONDS = 0.5


def share_descriptors(pool: PoolSettings) -> tuple[PoolSettings, int]:
    """Raise our limit. Gives `pool` cut to fit it, and how many strangers may be connected."""
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    strangers = min(_MAX_STRANGERS, limit // 8)
    each = _SANDBOX_DESCRIPTORS + (_NETWORK_DESCRIPTORS if pool.policy else 0)
    fitting = max(1, (limit - strangers - _SPARE_DESCRIPTORS) // each)
    if fitting < pool.max_sandboxes:
        say(f"--max-sandboxes is lowered to {fitting}, to fit {limit} open files (ulimit -Hn)")
        pool = dataclasses.replace(pool, max_sandboxes=fitting)
    return pool, strangers


class Listener(socket.socket):
    """Keeps few strangers, connections that have not shown the token, by dropping the oldest.

    That is done in `accept`, since asyncio takes a whole backlog before a protocol sees any of it,
    and tells the protocol of a TLS connection only after its handshake.
    """

    def __init__(self, listening: socket.socket, max_strangers: int) -> None:
        super().__init__(fileno=listening.detach())
        self._max_strangers = max_strangers
        self._strangers: dict[Ends, _Accepted] = {}  # the oldest first
        # Have the kernel drop a peer that is silent for two minutes. Connections inherit these.
        self.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_KEEPIDLE, 60),
            (socket.TCP_KEEPINTVL, 15),
            (socket.TCP_USER_TIMEOUT, 120_000),
            (socket.TCP_NODELAY, 1),  # asyncio sets it only on sockets that it made itself
        ):
            self.setsockopt(socket.IPPROTO_TCP, option, value)

    def accept(self) -> tuple[socket.socket, Any]:
        if len(self._strangers) >= self._max_strangers:
            ends, oldest = next(iter(self._strangers.items()))
            if time.monotonic() - oldest.since > _GRACE_SECONDS:
                self.forget(ends)
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)  # its transport sees the end, and closes it
            raise BlockingIOError  # the loop comes back for as long as a connection waits
        plain, address = super().accept()
        ends = (address[:2], plain.getsockname()[:2])
        self._strangers[ends] = accepted = _Accepted(plain, lambda: self.forget(ends))
        return accepted, address

    def forget(self, ends: Ends) -> None:
        """This connection is a stranger no more: it has shown the token, or is closed."""
        self._strangers.pop(ends, None)


class _Accepted(socket.socket):
    def __init__(self, plain: socket.socket, on_close: Callable[[], None]) -> None:
        super().__init__(fileno=plain.detach())
        self.since = time.monotonic()
        self._on_close = on_close

    def close(self) -> None:
        self._on_close()
        super().close()
