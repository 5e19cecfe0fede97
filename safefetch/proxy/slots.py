"""How many connections the proxy and each client hold, and which of them give way to a new one.

A connection is spare if it counts against no client (it has sent no request, or is only being
closed), or if its client has ended its side and the server is silent. Most of those have given up.
"""

from __future__ import annotations

from collections import Counter
from typing import Generic, Protocol, TypeVar

from safefetch.proxy.limits import Limits
from safefetch.proxy.replies import ErrorReply

# Among several clients, each may hold this many connections for every one that it leaves free.
_HELD_PER_FREE = 4


class _Closable(Protocol):
    def turn_away(self, reply: ErrorReply) -> None:
        """Close at once, which releases the slot."""


Occupant = TypeVar("Occupant", bound=_Closable)


class Slots(Generic[Occupant]):
    def __init__(self) -> None:
        self.clients: dict[Occupant, str | None] = {}  # whom each connection counts against
        self._held: Counter[str | None] = Counter()
        self._spare: dict[str | None, dict[Occupant, None]] = {}  # by client, oldest first

    def admit(self, connection: Occupant, limits: Limits) -> None:
        """Raises `ErrorReply` if the proxy is full."""
        if len(self.clients) >= limits.max_connections:
            full = ErrorReply(503, "connection_limit_reached", "The proxy is at max_connections.")
            self._make_room(next(filter(None, self._spare), None), full)
        self.move(connection, None)

    def assign(self, connection: Occupant, client: str, limits: Limits, is_shared: bool) -> None:
        """Count a connection against a client. Raises `ErrorReply` if it has had its share."""
        if self.clients[connection] == client:
            return
        most = limits.max_connections_per_client
        if is_shared:
            free = limits.max_connections - len(self.clients) + self._held[None] - 1
            most = min(most, max(free * _HELD_PER_FREE, 1))
        if self._held[client] >= most:
            why = "This client is at max_connections_per_client, or its share of max_connections."
            self._make_room(client, ErrorReply(429, "connection_limit_reached", why))
        self.move(connection, client)

    def move(self, connection: Occupant, client: str | None) -> None:
        self.release(connection)
        self.clients[connection] = client
        self._held[client] += 1
        if client is None:
            self.set_spare(connection, True)

    def release(self, connection: Occupant) -> None:
        if connection in self.clients:
            self.set_spare(connection, False)
            client = self.clients.pop(connection)
            self._held[client] -= 1
            if client is not None and not self._held[client]:
                self._held.pop(client)

    def set_spare(self, connection: Occupant, is_spare: bool) -> None:
        client = self.clients[connection]
        if is_spare:
            self._spare.setdefault(client, {})[connection] = None
        elif spare := self._spare.get(client):
            spare.pop(connection, None)
            if not spare:
                del self._spare[client]

    def _make_room(self, client: str | None, full: ErrorReply) -> None:
        if client not in self._spare:
            raise full
        next(iter(self._spare[client])).turn_away(full)
