"""An asyncio transport for TLS sessions that `dial` and the backend have already started.

asyncio cannot take over a session under way. With this, aiohttp gets the same handshake, name
check and error messages as the other clients, and TLS inside a proxy's TLS.
"""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Iterable, Sequence
from typing import Any, cast

from safefetch.net.stream import BULK_READ_SIZE, scratch
from safefetch.net.tls import TlsStream


class TlsTransport(asyncio.Transport):
    """What aiohttp writes to. `layers` has the origin's session first, then any proxy's."""

    def __init__(self, socket_side: asyncio.Transport, layers: Sequence[TlsStream]) -> None:
        self._socket_side, self._layers = socket_side, layers

    def write(self, data: Any) -> None:
        for layer in self._layers:
            data = layer.encrypt(data)
        self._socket_side.write(data)

    def writelines(self, list_of_data: Iterable[Any]) -> None:
        self.write(b"".join(list_of_data))

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        session = self._layers[0].session
        match name:
            case "ssl_object":
                return session
            case "sslcontext":
                return session.context
            case "peercert":
                return session.getpeercert()
            case "cipher":
                return session.cipher()
        return self._socket_side.get_extra_info(name, default)

    def get_write_buffer_size(self) -> int:
        return self._socket_side.get_write_buffer_size()

    def pause_reading(self) -> None:
        self._socket_side.pause_reading()

    def resume_reading(self) -> None:
        if self._socket_side.is_reading():  # aiohttp calls this after every read
            return
        if any(layer.has_ended for layer in self._layers):
            self._socket_side.abort()
        else:
            self._socket_side.resume_reading()

    def is_reading(self) -> bool:
        return self._socket_side.is_reading()

    def is_closing(self) -> bool:
        return self._socket_side.is_closing()

    def close(self) -> None:
        self._socket_side.close()

    def abort(self) -> None:
        self._socket_side.abort()


class TlsProtocol(asyncio.BufferedProtocol):
    """What the socket's own transport talks to. It passes the plain text on to `protocol`."""

    _socket_side: asyncio.Transport
    _error: ssl.SSLError | None = None

    def __init__(self, protocol: asyncio.Protocol, layers: Sequence[TlsStream]) -> None:
        self._protocol, self._layers = protocol, layers

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket_side = cast(asyncio.Transport, transport)
        self._protocol.connection_made(TlsTransport(self._socket_side, self._layers))

    def get_buffer(self, sizehint: int) -> memoryview:
        return scratch.buffer[:BULK_READ_SIZE]

    def buffer_updated(self, nbytes: int) -> None:
        data: Any = scratch.buffer[:nbytes]
        has_ended = has_reply = False
        try:
            for layer in reversed(self._layers):
                data = layer.decrypt(data)
                has_ended |= layer.has_ended
                has_reply |= layer.outgoing.pending > 0
                if not data:  # which the next layer would take for the end
                    break
        except ssl.SSLError as error:
            self._error = error
            self._socket_side.abort()
            return
        if has_reply:  # TLS itself has something to say, as when the server renews its keys
            reply = b""
            for layer in self._layers:
                reply = layer.encrypt(reply) if reply else layer.outgoing.read()
            self._socket_side.write(reply)
        if data:
            self._protocol.data_received(data)
        # A paused parser still holds some of the body, so then the end waits for `resume_reading`.
        if has_ended and self._socket_side.is_reading():
            self._socket_side.abort()

    def eof_received(self) -> None:
        try:
            for layer in self._layers:
                layer.decrypt(b"")
        except ssl.SSLError as error:  # cut in the middle of a record
            self._error = error
        self._protocol.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(self._error or exc)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()
