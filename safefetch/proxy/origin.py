"""The proxy's connection to a server."""

from __future__ import annotations

import asyncio
import socket
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING

from safefetch.net.stream import READ_SIZE, SocketStream, Stream
from safefetch.proxy.channel import Channel
from safefetch.proxy.hub import Hub

if TYPE_CHECKING:
    from safefetch.proxy.relay import Relay

_BRIDGE_SECONDS = 5.0


class Origin(Channel):
    """Passes what happens to the relay that is using it. With none, any event closes it."""

    def __init__(self, stream: Stream, address: str | None, hub: Hub) -> None:
        """Takes ownership of a stream that `Route` opened."""
        self.address = address
        self.relay: Relay | None = None
        self.expiry = inf  # while it waits to be used again
        self._bridge: asyncio.Task[None] | None = None
        sock = stream.socket if isinstance(stream, SocketStream) else self._bridged(stream, hub)
        super().__init__(sock, hub.poller)

    def on_data(self, data: bytes) -> None:
        relay = self.relay
        if relay is None:
            self.close()
        elif relay.connection.count_download(len(data)):
            relay.from_origin(data)
            if relay.connection.backlog and self.relay is relay:
                self.set_reading(False)

    def on_end(self) -> None:
        if self.relay is None:
            self.close()
        else:
            self.relay.origin_ended()

    def on_lost(self) -> None:
        relay = self.relay
        self.close()
        if relay is not None:
            relay.origin_lost()

    def on_flushed(self) -> None:
        # A server that stopped taking an upload may still have a reply for us to read.
        if self.is_broken and self.has_ended:
            self.on_lost()
        elif self.relay is not None:
            self.relay.origin_flushed()

    def on_fault(self, error: Exception) -> None:
        if self.relay is not None:
            self.relay.connection.fail_with(error)
        self.close()

    def close(self) -> None:
        self.relay = None
        self.close_socket()
        if self._bridge is not None:
            # Later, so that the last of an upload still gets through.
            self._poller.loop.call_later(_BRIDGE_SECONDS, self._bridge.cancel)

    def _bridged(self, stream: Stream, hub: Hub) -> socket.socket:
        try:
            near_end, far_end = socket.socketpair()
        except OSError:
            stream.close()
            raise
        near_end.setblocking(False)
        far_end.setblocking(False)
        self._bridge = hub.spawn(_bridge(stream, far_end))
        self._bridge.add_done_callback(lambda _: stream.close())
        self._bridge.add_done_callback(lambda _: far_end.close())
        return near_end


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
