"""A TCP byte stream whose every wait has an end."""

from __future__ import annotations

import errno
import socket
from contextlib import suppress
from time import monotonic
from typing import Protocol

from safefetch.net.runtime import Runtime, TimeUp, is_ready

# Just under the size at which malloc would map fresh pages for each read.
READ_SIZE = 120 * 1024
_READS_BETWEEN_CHECKPOINTS = 16


class Stream(Protocol):
    """Reads and writes raise OSError or `TimeUp`. Closing never waits, so nothing cancels it."""

    @property
    def socket(self) -> socket.socket: ...

    async def read(self, until: float) -> bytes: ...

    async def write(self, data: bytes, until: float) -> None: ...

    def has_input(self) -> bool:
        """Whether a read would return at once, with data or with the end."""

    def close(self) -> None: ...


class SocketStream:
    def __init__(self, sock: socket.socket, runtime: Runtime) -> None:
        self.socket = sock
        self._runtime = runtime
        self._is_waiting = False
        self._is_closed = False
        self._just_wrote = False
        self._reads_since_wait = 0

    async def read(self, until: float) -> bytes:
        if self._just_wrote:  # the reply cannot be here yet
            self._just_wrote = False
            await self._wait(False, until)
        elif (reads := self._reads_since_wait + 1) < _READS_BETWEEN_CHECKPOINTS:
            self._reads_since_wait = reads
        else:  # a fast sender must not keep the event loop to itself
            self._reads_since_wait = 0
            await self._runtime.checkpoint()
        while True:
            try:
                return self.socket.recv(READ_SIZE)
            except BlockingIOError:
                pass
            await self._wait(False, until)

    async def write(self, data: bytes, until: float) -> None:
        self._just_wrote = True
        unsent = memoryview(data)
        while True:
            try:
                unsent = unsent[self.socket.send(unsent) :]
            except BlockingIOError:
                pass
            else:
                if not unsent:
                    return
            if monotonic() >= until:
                raise TimeUp
            await self._wait(True, until)

    def has_input(self) -> bool:
        return self._is_closed or is_ready([self.socket], False)

    def close(self) -> None:
        self._is_closed = True
        if not self._is_waiting:
            self.socket.close()
            return
        # Closing under a waiter would free the descriptor for reuse. Wake it, and it closes.
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    async def _wait(self, writing: bool, until: float) -> None:
        self._is_waiting, self._reads_since_wait = True, 0
        try:
            if not self._is_closed:
                await self._runtime.wait((self.socket,), writing, until)
        finally:
            self._is_waiting = False
            if self._is_closed:
                self.socket.close()
        if self._is_closed:
            raise OSError(errno.EBADF, "The connection was closed")
