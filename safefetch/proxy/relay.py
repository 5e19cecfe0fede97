"""What a plain request and a tunnel share: an allowed destination, and dialling it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

from safefetch.net.dial import dial
from safefetch.net.runtimes.on_asyncio import RUNTIME
from safefetch.proxy.gate import Gate
from safefetch.proxy.origin import Origin
from safefetch.rules.budget import Budget, Caps
from safefetch.rules.forwarding import Request
from safefetch.rules.url import Url

if TYPE_CHECKING:
    from safefetch.proxy.connection import Connection

_NO_DEADLINE = Caps(budget_seconds=None)


class Relay(ABC):
    has_replied = False  # after which an error can only cut the connection
    ends_with_close = False  # so only a reset can show the client that it was cut
    is_whole = False  # handed to an upstream proxy, with no tunnel
    _stop_dialling: Callable[[], object] | None = None

    def __init__(self, connection: Connection, gate: Gate, request: Request, url: Url) -> None:
        """Raises `Blocked`."""
        self.connection = connection
        self.gate = self._first_gate = gate
        self.request = request
        self.url = url
        self.origin: Origin | None = None
        self._waived = gate.check(url)

    @abstractmethod
    def from_origin(self, data: bytes) -> None: ...

    @abstractmethod
    def origin_ended(self) -> None: ...

    @abstractmethod
    def origin_lost(self) -> None: ...

    @abstractmethod
    def origin_flushed(self) -> None: ...

    @abstractmethod
    def _begin(self, origin: Origin) -> None: ...

    def review(self, gate: Gate) -> None:
        """Go on under a new policy, or raise `Blocked`."""
        gate.check_again(self.url, self.origin.address if self.origin else None)
        self.gate = gate

    def abort(self) -> None:
        if self.origin is not None:
            self.origin.close()
        elif self._stop_dialling is not None:
            self._stop_dialling()

    def dial(self) -> None:
        self._stop_dialling = self.connection.hub.spawn(self._open()).cancel

    async def _open(self) -> None:
        connection, gate, url = self.connection, self._first_gate, self.url
        budget = Budget(_NO_DEADLINE, url)
        until = budget.started + connection.hub.limits.connect_seconds
        try:
            stream = await dial(gate.route, url, RUNTIME, budget, until, whole=self.is_whole)
            address = stream.address
            self._stop_dialling = None
            if connection.relay is not self:  # a resolver swallowed the cancellation
                stream.close()
                return
            origin = self.origin = Origin(stream, address, connection.hub)
            if self.gate is not gate:
                self.gate.check_again(url, address)
            origin.set_reading(True)
            self._use(origin)
            if stream.early_data:
                origin.on_data(stream.early_data)
        except Exception as error:
            self._stop_dialling = None
            connection.fail_with(error)

    def _use(self, origin: Origin) -> None:
        self.origin, origin.relay = origin, self
        connection = self.connection
        connection.hub.journal.allow(
            connection.caller, self.request.method, self.url, origin.address, self._waived
        )
        self._begin(origin)
