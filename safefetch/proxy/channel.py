"""A connected socket with callbacks, and a backlog for what it cannot send yet."""

from __future__ import annotations

import socket
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from safefetch.net.stream import READ_SIZE
from safefetch.proxy.poller import READ, WRITE, Poller

_SIP_SIZE = 4096
_RESET_ON_CLOSE = (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class Channel(ABC):
    """Whoever writes to it stops while it has a `backlog`, so that holds one read at most."""

    def __init__(self, sock: socket.socket, poller: Poller) -> None:
        self.socket = sock
        self.descriptor = sock.fileno()
        self.watching = 0
        self.backlog = b""
        self.has_ended = False  # the peer will send no more
        self.is_broken = False  # the peer will take no more
        self.is_closed = False
        self.sips = False  # reads little in each turn, so that costly input delays nobody else
        self.move_in_bulk: Callable[[], int] | None = None  # in place of reads, until it gives 0
        self._poller = poller
        self._is_done_writing = False

    @abstractmethod
    def on_data(self, data: bytes) -> None: ...

    @abstractmethod
    def on_end(self) -> None: ...

    @abstractmethod
    def on_lost(self) -> None:
        """Nothing more can be read, and it was not a clean end."""

    @abstractmethod
    def on_flushed(self) -> None:
        """The backlog has gone: it was sent, or the channel `is_broken`."""

    @abstractmethod
    def on_fault(self, error: Exception) -> None: ...

    def on_readable(self) -> None:
        if self.move_in_bulk is not None:
            if self.move_in_bulk():
                return
            self.move_in_bulk = None
        try:
            data = self.socket.recv(_SIP_SIZE if self.sips else READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            self.on_lost()
            return
        if data:
            self.on_data(data)
        elif self.is_broken:  # the failed write took the error that this read would have had
            self.on_lost()
        else:
            self.has_ended = True
            self._poller.watch(self, self.watching & WRITE)
            self.on_end()

    def on_writable(self) -> None:
        try:
            self.backlog = self.backlog[self.socket.send(self.backlog) :]
        except BlockingIOError:
            return
        except OSError:
            self.backlog, self.is_broken = b"", True
        if not self.backlog:
            self._poller.watch(self, self.watching & READ)
            if self._is_done_writing:
                self.write_end()
            self.on_flushed()

    def write(self, data: bytes) -> None:
        """Never calls back. A failure is left in the backlog, to be met on the next turn."""
        if self.backlog:
            self.backlog += data
            return
        try:
            sent = self.socket.send(data)
        except OSError:
            sent = 0
        if sent < len(data) and not (self.is_closed or self.is_broken):
            self.backlog = data[sent:]
            self._poller.watch(self, self.watching | WRITE)

    def write_end(self) -> None:
        self._is_done_writing = True
        if not self.backlog:
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)

    def set_reading(self, is_wanted: bool) -> None:
        is_reading = is_wanted and not (self.has_ended or self.is_closed)
        self._poller.watch(self, self.watching & WRITE | is_reading)

    def close_socket(self, reset: bool = False) -> None:
        """A reset tells the peer that what it has had is not the whole."""
        if not self.is_closed:
            self.is_closed, self.backlog, self.move_in_bulk = True, b"", None
            if self.watching:
                self._poller.watch(self, 0)
            if reset:
                with suppress(OSError):
                    self.socket.setsockopt(*_RESET_ON_CLOSE)
            self.socket.close()
