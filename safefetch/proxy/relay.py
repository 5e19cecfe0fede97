"""What a plain request and a tunnel share: an allowed destination, and dialling it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from safefetch.net.on_asyncio import RUNTIME
from safefetch.proxy.gate import Gate
from safefetch.proxy.origin import Origin
from safefetch.rules.budget import Budget, Caps
from safefetch.rules.forwarding import Request
from safefetch.rules.url import Url
from safefetch.rules.verdicts import Judged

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
        addresses = self._first_gate.known_addresses(self.url)
        dialling = self._open(addresses)
        if addresses is None or self._first_gate.route.upstream is not None:
            self._stop_dialling = self.connection.hub.spawn(dialling).cancel
        else:
            self._step(dialling)

    def _step(self, dialling: Coroutine[Any, Any, None]) -> None:
        """A direct connect waits on plain futures only, so it can do without a task."""
        if self.connection.relay is self:
            waiting = next(dialling.__await__(), None)
            if waiting is not None:
                self._stop_dialling = dialling.close
                waiting.add_done_callback(lambda _: self._step(dialling))

    async def _open(self, addresses: Judged | None) -> None:
        connection, gate, url = self.connection, self._first_gate, self.url
        budget = Budget(_NO_DEADLINE, url)
        until = budget.started + connection.hub.limits.connect_seconds
        try:
            if self.is_whole:
                stream, address = await gate.route.open_to_proxy(RUNTIME, budget, until), None
            else:
                if addresses is None:
                    addresses = await gate.locate(url, budget, until)
                    if self.gate is not gate:  # the policy was reloaded meanwhile
                        self.gate.check_again(url, *(each.text for each in addresses))
                stream, address = await gate.route.open(url, addresses, RUNTIME, budget, until)
            self._stop_dialling = None
            if connection.relay is not self:  # a resolver swallowed the cancellation
                stream.close()
                return
            origin = self.origin = Origin(stream, address, connection.hub)
            if self.gate is not gate:
                self.gate.check_again(url, address)
            origin.set_reading(True)
            self._use(origin)
            if gate.route.upstream is not None and stream in gate.early_data:
                origin.on_data(gate.early_data.pop(stream))
        except Exception as error:
            self._stop_dialling = None
            gate.forget(url)  # the host may have moved
            connection.fail_with(error)

    def _use(self, origin: Origin) -> None:
        self.origin, origin.relay = origin, self
        connection = self.connection
        connection.hub.journal.allow(
            connection.caller, self.request.method, self.url, origin.address, self._waived
        )
        self._begin(origin)
