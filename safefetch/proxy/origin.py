"""The proxy's connection to a server, on the event loop's own transports."""

from __future__ import annotations

import asyncio
import socket
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, cast

from safefetch.net.stream import READ_SIZE, SocketStream, Stream
from safefetch.proxy.parsing import ResponseParser

if TYPE_CHECKING:
    from safefetch.proxy.relay import Relay


class Origin(asyncio.Protocol):
    """Passes what happens to the relay that is using it. With none, any event closes it."""

    transport: asyncio.Transport

    def __init__(self, address: str | None) -> None:
        self.address = address
        self.relay: Relay | None = None
        self.parser: ResponseParser | None = None
        self.is_full = False
        self.is_closed = False
        self._has_ended = False
        self.expiry = inf  # while it waits to be used again
        self.bridge: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if self.relay is None:
            self.abort()
        else:
            self.relay.connected(self)

    def data_received(self, data: bytes) -> None:
        if self.relay is None:
            self.abort()
        else:
            self.relay.from_origin(data)

    def eof_received(self) -> bool:
        self._has_ended = True
        if self.relay is None:
            self.abort()
        else:
            self.relay.origin_ended()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_closed = True
        relay, self.relay = self.relay, None
        if self.parser is not None:
            self.parser.close()
        if self.bridge is not None:
            self.bridge.cancel()
        if relay is not None:
            relay.origin_lost()

    def pause_writing(self) -> None:
        self.is_full = True
        if self.relay is not None:
            self.relay.connection.adjust_reading()

    def resume_writing(self) -> None:
        self.is_full = False
        if self.relay is not None:
            self.relay.connection.adjust_reading()

    def pause(self) -> None:
        if not self.transport.is_closing():
            self.transport.pause_reading()

    def resume(self) -> None:
        if not (self._has_ended or self.transport.is_closing()):
            self.transport.resume_reading()

    def abort(self) -> None:
        self.relay, self.is_closed = None, True
        self.transport.abort()

    async def attach(self, stream: Stream) -> None:
        """Take ownership of a stream that `Route` opened."""
        loop = asyncio.get_running_loop()
        if isinstance(stream, SocketStream):
            sock = stream.socket
        else:
            sock, far_end = socket.socketpair()
            far_end.setblocking(False)
            self.bridge = loop.create_task(_bridge(stream, far_end))
            self.bridge.add_done_callback(lambda _: stream.close())
            self.bridge.add_done_callback(lambda _: far_end.close())
        try:
            await loop.create_connection(lambda: self, sock=sock)
        except BaseException:
            sock.close()
            if self.bridge is not None:
                self.bridge.cancel()
            raise


async def _bridge(stream: Stream, sock: socket.socket) -> None:
    """Copy between a socket and the TLS stream of an https upstream proxy."""
    loop = asyncio.get_running_loop()

    async def outward() -> None:
        while data := await loop.sock_recv(sock, READ_SIZE):
            await stream.write(data, inf)
        stream.socket.shutdown(socket.SHUT_WR)

    async def inward() -> None:
        while data := await stream.read(inf):
            await loop.sock_sendall(sock, data)
        sock.shutdown(socket.SHUT_WR)

    with suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as copies:
            copies.create_task(outward())
            copies.create_task(inward())
