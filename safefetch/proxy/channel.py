"""A connected socket that reads ahead once, and keeps what it cannot send yet.

This is all the flow control there is. A channel stops reading until what it has `received` is
taken, and nobody writes to a channel that has a `backlog`. So a slow reader holds its sender back.
"""

from __future__ import annotations

import os
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, cast

from safefetch.net.stream import READ_SIZE, SocketStream, Stream
from safefetch.net.tls import TlsStream
from safefetch.proxy.poller import READ, WRITE, Poller, SocketTask

if sys.platform == "linux":
    import fcntl

BULK_BYTES = 32 * 1024  # a read this large shows that splicing would pay
SPLICE_BYTES = 256 * 1024  # at a time, or more if the sink has room for it
SMALL_READ_SIZE = 4096
_PIPE_BYTES = 1024 * 1024
_NO_LINGER = struct.pack("hh" if sys.platform == "win32" else "ii", 1, 0)
_SIOCOUTQNSD = 0x894B  # Linux: the bytes of a socket's buffer that have not left yet
_SO_MEMINFO = 55  # Linux: among its numbers are the send buffer's size and how much is in use
_MEMINFO = struct.Struct("12xI4xI")


def reset_on_close(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)


class Channel:
    """Wakes `task` whenever one of its public attributes may have changed."""

    __slots__ = (
        "_is_done_writing", "_poller", "_task", "address", "backlog", "count", "descriptor",
        "has_ended", "is_broken", "is_mid_stream", "last_active", "on_end", "read_size", "received",
        "sink", "socket", "splice", "watching",
    )  # fmt: skip

    def __init__(
        self, sock: socket.socket, poller: Poller, task: SocketTask, count: Callable[[int], None]
    ) -> None:
        """`count` is told the size of each read. If it raises, the task stops."""
        self.socket, self.descriptor, self.watching = sock, sock.fileno(), 0
        self.address: str | None = None  # of a server, unless an upstream proxy resolves
        self.received = self.backlog = b""
        self.has_ended = False  # nothing more will be read
        self.is_broken = False  # by a reset, so the end is not clean and writes are discarded
        self.is_mid_stream = False  # what it was sent has no framing: only a reset shows a cut
        self.read_size = READ_SIZE  # lowered for costly input, so that it delays nobody else
        self.sink: Channel | None = None  # is handed small reads, if it keeps up, with no waking
        self.splice: Callable[[], int] | None = None  # in place of reads, until it moves nothing
        self.on_end: Callable[[], None] | None = None  # called before the task is woken
        self.count, self.last_active = count, monotonic()
        self._poller, self._task, self._is_done_writing = poller, task, False
        poller.watch(self, READ)

    def take(self) -> bytes:
        data, self.received = self.received, b""
        if not (self.watching & READ or self.has_ended):
            self._poller.watch(self, self.watching | READ)
        return data

    def write(self, data: bytes) -> None:
        """What fails is left in the backlog, so that the task is woken once more."""
        if self.is_broken:
            return
        try:
            sent = 0 if self.backlog else self.socket.send(data)
        except OSError as error:  # a reset is reported only once, and a read would now see an end
            sent, self.is_broken = 0, not isinstance(error, BlockingIOError)
        if sent < len(data):
            self.backlog += data[sent:]
            self._poller.watch(self, self.watching | WRITE)

    def write_end(self) -> None:
        """End the stream cleanly, once the backlog has gone."""
        is_due = not (self._is_done_writing or self.backlog)
        self._is_done_writing, self.is_mid_stream = True, False
        if is_due:
            try:  # noqa: SIM105 (suppress costs as much as the call)
                self.socket.shutdown(socket.SHUT_WR)
            except OSError:
                pass

    def has_unsent(self) -> bool:
        """Whether a reset now would lose bytes that were written."""
        if sys.platform == "linux" and not (self.backlog or self.is_broken):
            with suppress(OSError):
                return any(fcntl.ioctl(self.descriptor, _SIOCOUTQNSD, bytes(4)))
        return bool(self.backlog)

    def close(self) -> None:
        """With a reset, if what the peer has had is not the whole."""
        if self.watching:
            self._poller.watch(self, 0)
        if self.backlog or self.is_mid_stream:
            reset_on_close(self.socket)
        self.socket.close()
        self.descriptor = -1  # the number may be another client's in a moment
        self.has_ended = self.is_broken = True
        del self.count, self.on_end, self.sink, self.splice  # cycles, else left to the collector

    def on_ready(self, events: int) -> None:
        self.last_active = monotonic()
        try:
            if events != READ and self.watching & WRITE:
                self._flush()
            if events != WRITE and self.watching & READ:
                if self.splice is not None:
                    if self.splice():
                        return
                    self.splice = None
                if self._read() and events == READ:
                    return
        except Exception as error:
            self._task.stop(error)
        else:
            self._task.wake()
        if self.received and self.watching & READ:
            self._poller.watch(self, self.watching & WRITE)

    def _read(self) -> bool:
        """Whether what was read has gone straight to the `sink`."""
        try:
            data = self.socket.recv(self.read_size)
        except BlockingIOError:
            return False
        except OSError:
            data, self.is_broken = b"", True
        if data:
            self.count(size := len(data))
            sink = self.sink
            if sink is not None and size < BULK_BYTES and not (sink.backlog or self.received):
                sink.write(data)
                return True
            self.received += data
        else:
            self.has_ended = True
            self._poller.watch(self, self.watching & WRITE)
            if self.on_end is not None:
                self.on_end()
        return False

    def _flush(self) -> None:
        try:
            self.backlog = self.backlog[self.socket.send(self.backlog) :]
        except BlockingIOError:
            return
        except OSError:
            self.backlog, self.is_broken = b"", True
        if not self.backlog:
            self._poller.watch(self, self.watching & READ)
            if self._is_done_writing:
                self._is_done_writing = False
                self.write_end()


class _TlsSocket:
    """The `recv` of a connection to an https upstream proxy. All else is its socket's."""

    def __init__(self, tls: TlsStream) -> None:
        self.tls = tls

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tls.socket, name)

    def recv(self, size: int) -> bytes:
        tls = self.tls
        data = tls.decrypt(tls.socket.recv(size))
        if tls.has_ended:  # perhaps by close_notify, behind data: make the next read say so
            with suppress(OSError):
                tls.socket.shutdown(socket.SHUT_RD)
        elif not data:
            raise BlockingIOError
        return data


class TlsChannel(Channel):
    """To an https upstream proxy."""

    socket: Any  # a `_TlsSocket`

    def write(self, data: bytes) -> None:
        super().write(self.socket.tls.encrypt(data))


def channel_to(
    stream: Stream, poller: Poller, task: SocketTask, count: Callable[[int], None]
) -> Channel:
    """Take over a stream that `dial` opened."""
    if type(stream) is SocketStream:
        channel = Channel(stream.socket, poller, task, count)
    else:
        assert isinstance(stream, TlsStream)
        channel = TlsChannel(cast("socket.socket", _TlsSocket(stream)), poller, task, count)
    channel.address, channel.received = stream.address, stream.early_data
    return channel


def _room_in(sock: socket.socket) -> int:
    """What a send would surely take: half of the free buffer, since overheads count in it too."""
    try:
        size, used = _MEMINFO.unpack(sock.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size))
    except (OSError, struct.error):  # as under gVisor
        return 0
    return int(size - used) // 2


class Splicer:
    """Moves bulk data from socket to socket inside the kernel, on Linux.

    One pipe serves every tunnel, since `move` leaves it empty or else discards it.
    """

    def __init__(self) -> None:
        self._pipe: tuple[int, ...] = ()

    def move(self, source: Channel, sink: Channel, most: int = _PIPE_BYTES) -> int:
        """How many bytes were moved. After none, a read finds out why."""
        if sys.platform != "linux" or sink.backlog or source.received:
            return 0
        if isinstance(source, TlsChannel) or isinstance(sink, TlsChannel):
            return 0
        most = min(most, _PIPE_BYTES, max(_room_in(sink.socket), SPLICE_BYTES))
        try:
            if not self._pipe:
                self._pipe = os.pipe()
                with suppress(OSError):  # over the user's quota, it keeps the default size
                    fcntl.fcntl(self._pipe[0], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            outlet, inlet = self._pipe
            left = os.splice(source.descriptor, inlet, most, flags=os.SPLICE_F_NONBLOCK)
        except OSError as error:
            # A socket reports a fault only once, and the next read would see a clean end.
            source.is_broken |= bool(self._pipe) and not isinstance(error, BlockingIOError)
            return 0
        if not (moved := left):
            return 0
        try:
            source.count(left)
            with suppress(OSError):
                left -= os.splice(outlet, sink.descriptor, left, flags=os.SPLICE_F_NONBLOCK)
            if left:
                sink.write(rest := os.read(outlet, left))
                left -= len(rest)
        finally:
            if left:
                self.close()
        return moved

    def close(self) -> None:
        pipe, self._pipe = self._pipe, ()
        for descriptor in pipe:
            os.close(descriptor)
