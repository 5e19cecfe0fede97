"""Accepting connections."""

from __future__ import annotations

import asyncio
import errno
import socket

from safefetch.decisions import logger
from safefetch.proxy.connection import Connection
from safefetch.proxy.hub import Hub
from safefetch.proxy.poller import READ, notify

BACKLOG = 4096
_ACCEPTS_PER_TURN = 16  # the rest wait, so that other workers get their share
_REST_SECONDS = 0.2
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Listener:
    def __init__(self, sock: socket.socket, hub: Hub) -> None:
        self.socket, self._hub = sock, hub
        self.descriptor = sock.fileno()
        self.watching = 0
        self._is_tcp = sock.family in (socket.AF_INET, socket.AF_INET6)
        self._resting: asyncio.TimerHandle | None = None
        sock.setblocking(False)
        if self._is_tcp:  # accepted sockets inherit it
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.listen(BACKLOG)
        hub.poller.watch(self, READ)

    def on_readable(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                sock, peer = self.socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            sock.setblocking(False)
            connection = Connection(sock, peer[0] if self._is_tcp else "local", self._hub)
            if self._hub.admit(connection):
                connection.set_reading(True)
                # Its request has often arrived already, and then it is never taken for silent.
                notify(connection, READ)
            else:
                connection.turn_away()

    def on_writable(self) -> None:
        """It is never watched for that."""

    def on_fault(self, error: Exception) -> None:
        """Rest, since the socket stays readable. Clients wait in its backlog meanwhile."""
        if getattr(error, "errno", None) not in _OUT_OF_RESOURCES:
            logger.error("The proxy failed to accept a connection", exc_info=error)
        poller = self._hub.poller
        poller.watch(self, 0)
        self._resting = poller.loop.call_later(_REST_SECONDS, poller.watch, self, READ)

    def close(self) -> None:
        if self._resting is not None:
            self._resting.cancel()
        self._hub.poller.watch(self, 0)
        self.socket.close()
