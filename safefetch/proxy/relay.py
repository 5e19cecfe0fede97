"""What a plain request and a tunnel share: an allowed destination, and dialling it."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from safefetch.proxy.gate import Gate
from safefetch.proxy.origin import Origin
from safefetch.rules.forwarding import Request
from safefetch.rules.url import Url

if TYPE_CHECKING:
    from safefetch.proxy.connection import Connection


class Relay(ABC):
    origin: Origin | None = None
    has_replied = False  # after which an error can only cut the connection
    wants_body = False
    is_whole = False  # handed to an upstream proxy, with no tunnel
    _dialling: asyncio.Task[None] | None = None

    def __init__(self, connection: Connection, gate: Gate, request: Request, url: Url) -> None:
        """Raises `Blocked`."""
        self.connection, self.gate, self.request, self.url = connection, gate, request, url
        self._dialled_by = gate
        self._waived = gate.check(url)

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def from_origin(self, data: bytes) -> None: ...

    @abstractmethod
    def origin_ended(self) -> None: ...

    @abstractmethod
    def origin_lost(self) -> None: ...

    @abstractmethod
    def _begin(self, origin: Origin) -> None: ...

    def connected(self, origin: Origin) -> None:
        connection = self.connection
        self.origin, origin.relay, self._dialling = origin, self, None
        if connection.relay is not self:  # the client left while we dialled
            origin.abort()
            return
        try:
            if self._dialled_by is not self.gate:
                self.gate.check_open(self.url, origin.address)
            connection.hub.journal.allow(
                connection.caller, self.request.method, self.url, origin.address, self._waived
            )
            self._begin(origin)
        except Exception as error:
            connection.fail_with(error)

    def review(self, gate: Gate) -> None:
        """Go on under a new policy, or raise `Blocked`."""
        gate.check_open(self.url, self.origin.address if self.origin else None)
        self.gate = gate

    def abort(self) -> None:
        if self._dialling is not None:
            self._dialling.cancel()
        if self.origin is not None:
            self.origin.abort()

    def _dial(self) -> None:
        self._dialling = self.connection.hub.spawn(self._open())

    async def _open(self) -> None:
        connection = self.connection
        try:
            seconds = connection.hub.limits.connect_seconds
            stream, address = await self._dialled_by.open(self.url, seconds, self.is_whole)
            origin = Origin(address)
            origin.relay = self
            await origin.attach(stream)
        except Exception as error:
            self._dialling = None
            connection.fail_with(error)
