"""A TCP byte stream whose every wait has an end."""

from __future__ import annotations

import errno
import mmap
import os
import select
import socket
import sys
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from time import monotonic

from safefetch.net.runtimes import Runtime, TimeUp, is_ready

READ_SIZE = 64 * 1024
BULK_READ_SIZE = 256 * 1024
# A read may complete a TLS record that an earlier one began, once in each of two layers.
_DECRYPTION_SLACK = 64 * 1024
_READS_BETWEEN_CHECKPOINTS = 16
_IS_WINDOWS = sys.platform == "win32"


class _Scratch(threading.local):
    """Where each thread's reads land. Fresh buffers would double the cost of a large download."""

    def __init__(self) -> None:
        # Under gevent each greenlet has one, and a mapping costs only the pages that are used.
        size = BULK_READ_SIZE + _DECRYPTION_SLACK
        self.buffer = memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


scratch = _Scratch()


class Stream(ABC):
    """Reads and writes raise OSError or `TimeUp`. Closing never waits, so nothing cancels it."""

    socket: socket.socket
    address: str | None = None
    """The judged address at the far end; None when an upstream proxy resolved the name."""
    early_data = b""
    """What the server had already sent when an upstream proxy's 200 arrived."""

    @abstractmethod
    async def borrow(self, until: float, size: int) -> memoryview:
        """Read into the thread's scratch buffer. The view is good only until the next `await`."""

    async def read(self, until: float) -> bytes:
        return bytes(await self.borrow(until, READ_SIZE))

    @abstractmethod
    async def write(self, data: bytes, until: float) -> None: ...

    @abstractmethod
    def has_input(self) -> bool:
        """Whether a read would return at once, with data or with the end."""

    @abstractmethod
    def close(self) -> None: ...


class SocketStream(Stream):
    """One task or thread may read while another writes, and any may close it under them."""

    _poller: select.poll | None = None

    def __init__(self, sock: socket.socket, runtime: Runtime) -> None:
        self.socket = sock
        self._runtime = runtime
        self._waiting_processes: list[int] = []
        self._is_closed = False
        self._just_wrote = False
        self._reads_since_wait = 0

    async def borrow(self, until: float, size: int) -> memoryview:
        if self._just_wrote:  # the reply cannot be here yet
            self._just_wrote = False
            await self._wait(False, until)
        elif (reads := self._reads_since_wait + 1) < _READS_BETWEEN_CHECKPOINTS:
            self._reads_since_wait = reads
        else:  # a fast sender must not keep the event loop to itself
            self._reads_since_wait = 0
            await self._runtime.checkpoint()
        buffer = scratch.buffer
        while True:
            try:
                return buffer[: self.socket.recv_into(buffer, size)]
            except BlockingIOError:
                pass
            await self._wait(False, until)

    async def write(self, data: bytes, until: float) -> None:
        self._just_wrote = True
        unsent: bytes | memoryview = data
        while True:
            try:
                if (sent := self.socket.send(unsent)) == len(unsent):
                    return
                unsent = memoryview(unsent)[sent:]
            except BlockingIOError:
                pass
            if monotonic() >= until:
                raise TimeUp
            await self._wait(True, until)

    def has_input(self) -> bool:
        if self._is_closed or not hasattr(select, "poll"):
            return self._is_closed or is_ready((self.socket,), False)
        if self._poller is None:  # kept, since this is asked before each request
            self._poller = select.poll()
            self._poller.register(self.socket, select.POLLIN)
        return bool(self._poller.poll(0))

    def close(self) -> None:
        self._is_closed = True
        # A forked child inherits the list, but not the waiters.
        if not self._waiting_processes or os.getpid() not in self._waiting_processes:
            self.socket.close()
            return
        # Closing under a waiter would free the descriptor for reuse. Wake it, and it closes.
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    async def _wait(self, writing: bool, until: float) -> None:
        self._reads_since_wait = 0
        self._waiting_processes.append(process := os.getpid())
        try:
            if self._is_closed:
                pass
            elif _IS_WINDOWS and (soon := monotonic() + 1) < until:
                with suppress(TimeUp):  # there neither shutdown() nor Ctrl-C ends a select()
                    await self._runtime.wait((self.socket,), writing, soon)
            elif writing:
                await self._runtime.wait((self.socket,), True, until)
            else:
                await self._runtime.wait_readable(self.socket, until)
        finally:
            self._waiting_processes.remove(process)
            if self._is_closed:
                self.close()
        if self._is_closed:
            raise OSError(errno.EBADF, "The connection was closed")
