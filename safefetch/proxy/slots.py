"""How many connections the proxy and each client hold, and which of them give way to a new one.

A connection is spare if it counts against no client (it has sent no request, or is only being
closed), or if its client has ended its side and the server is silent. Most of those have given up.

A slot stands for two descriptors. A connect to addresses that do not answer holds two more, so
where descriptors could run out, a connection takes a second slot while it dials.
"""

from __future__ import annotations

from math import inf
from typing import Generic, Protocol, TypeVar

from safefetch.proxy.limits import Limits, descriptor_slots
from safefetch.proxy.replies import ErrorReply

# Among several clients, each may hold this many connections for every one that it leaves free.
_HELD_PER_FREE = 4


class _Closable(Protocol):
    def abort(self, reply: ErrorReply) -> None:
        """Close at once, which releases the slot."""


Occupant = TypeVar("Occupant", bound=_Closable)


class _Tally:
    """A count for each client, forgotten at zero."""

    def __init__(self) -> None:
        self.total = 0
        self.of: dict[str, int] = {}

    def add(self, client: str, change: int) -> None:
        self.total += change
        if count := self.of.pop(client, 0) + change:
            self.of[client] = count


class Slots(Generic[Occupant]):
    def __init__(self) -> None:
        self.clients: dict[Occupant, str | None] = {}  # whom each connection counts against
        self._connections, self._dials = _Tally(), _Tally()
        self._spare: dict[str | None, dict[Occupant, None]] = {}  # by client, oldest first

    def configure(self, limits: Limits, is_shared: bool) -> None:
        self._limits, self._is_shared = limits, is_shared
        self._is_short_of_descriptors = descriptor_slots() < 2 * limits.max_connections

    def is_crowded(self) -> bool:
        """Until it is, there are descriptors to spare for idle servers and for dials."""
        return len(self.clients) * 16 > self._limits.max_connections

    def admit(self, connection: Occupant) -> None:
        """Raises `ErrorReply` if the proxy is full."""
        self._make_room()
        self.clients[connection] = None

    def assign(self, connection: Occupant, client: str | None) -> None:
        """Count a connection against a client. Raises `ErrorReply` if it has had its share."""
        if (before := self.clients[connection]) != client:
            if client is not None:
                self._make_room_for(client, self._limits.max_connections_per_client)
                self._connections.add(client, 1)
            if before is not None or None in self._spare:
                self.release(connection)
            self.clients[connection] = client

    def release(self, connection: Occupant) -> None:
        if self._spare and connection in self.clients:
            self.set_spare(connection, False)
        if (client := self.clients.pop(connection, None)) is not None:
            self._connections.add(client, -1)

    def begin_dial(self, connection: Occupant, client: str) -> bool:
        """Whether it took a second slot, which `end_dial` gives back. Raises `ErrorReply`."""
        if not (self._is_short_of_descriptors and self.is_crowded()):
            return False
        self.set_spare(connection, False)
        self._make_room_for(client, inf)
        self._make_room()
        self._dials.add(client, 1)
        return True

    def end_dial(self, client: str) -> None:
        self._dials.add(client, -1)

    def set_spare(self, connection: Occupant, is_spare: bool) -> None:
        client = self.clients[connection]
        if is_spare:
            self._spare.setdefault(client, {})[connection] = None
        elif spare := self._spare.get(client):
            spare.pop(connection, None)
            if not spare:
                del self._spare[client]

    def _make_room(self) -> None:
        if len(self.clients) + self._dials.total >= self._limits.max_connections:
            full = ErrorReply(503, "connection_limit_reached", "The proxy is at max_connections.")
            self._close_spare(next(filter(None, self._spare), None), full)

    def _make_room_for(self, client: str, most: float) -> None:
        held = self._connections.of.get(client, 0)
        if self._is_shared:
            left = self._limits.max_connections - self._connections.total - self._dials.total - 1
            most = min(most, max(left * _HELD_PER_FREE, 2) - self._dials.of.get(client, 0))
        if held >= most:
            why = "This client is at max_connections_per_client, or its share of max_connections."
            self._close_spare(client, ErrorReply(429, "connection_limit_reached", why))

    def _close_spare(self, client: str | None, full: ErrorReply) -> None:
        if client not in self._spare:
            raise full
        next(iter(self._spare[client])).abort(full)
