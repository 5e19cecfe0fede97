"""What the connections of one proxy share: its settings, its counts and its one timer."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any

from safefetch.proxy.gate import Gates
from safefetch.proxy.journal import Journal
from safefetch.proxy.limits import Limits
from safefetch.proxy.poller import BestPoller, Poller
from safefetch.proxy.splice import Splicer

if TYPE_CHECKING:
    from safefetch.proxy.connection import Connection


class Hub:
    def __init__(self, gates: Gates, limits: Limits, journal: Journal) -> None:
        self.gates, self.limits, self.journal = gates, limits, journal
        self.connections: dict[Connection, str | None] = {}  # to the client it counts against
        self.splicer = Splicer()
        self.tasks: set[asyncio.Task[None]] = set()
        self.bytes_up = self.bytes_down = self.accepted = 0
        self.is_draining = False
        self.emptied = asyncio.Event()  # once it is draining
        self._per_client: dict[str, int] = {}
        # Those that have sent no request yet, or are only lingering: they too make room.
        self._spare: dict[Connection, None] = {}
        # By client, those that have ended their side and gone quiet. Most have given up.
        self._abandoned: dict[str, dict[Connection, None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    @cached_property
    def poller(self) -> Poller:
        """Made on the loop, by the first listener."""
        return BestPoller()

    @property
    def is_crowded(self) -> bool:
        """Whether each connection should make do with one to a server, to spare descriptors."""
        return len(self.connections) * 16 > self.limits.max_connections

    def admit(self, connection: Connection) -> bool:
        if len(self.connections) >= self.limits.max_connections:
            expendable = next(iter(self._abandoned.values()), self._spare)
            if not expendable:
                return False
            next(iter(expendable)).turn_away()
        self.accepted += 1
        self.connections[connection] = self._spare[connection] = None
        if self._timer is None:
            self._schedule()
        return True

    def assign(self, connection: Connection, client: str) -> bool:
        """Count a connection against a client, if the client has room for it."""
        if self.connections[connection] == client:
            return True
        if self._per_client.get(client, 0) >= self.limits.max_connections_per_client:
            if client not in self._abandoned:
                return False
            next(iter(self._abandoned[client])).turn_away()
        self._unassign(connection)
        self.connections[connection] = client
        self._per_client[client] = self._per_client.get(client, 0) + 1
        return True

    def mark_spare(self, connection: Connection) -> None:
        if connection in self.connections:
            self._unassign(connection)
            self.connections[connection] = self._spare[connection] = None

    def set_abandoned(self, connection: Connection, is_abandoned: bool) -> None:
        client = self.connections.get(connection)
        if client is None:
            return
        if is_abandoned:
            self._abandoned.setdefault(client, {})[connection] = None
        elif client in self._abandoned:
            self._abandoned[client].pop(connection, None)
            if not self._abandoned[client]:
                del self._abandoned[client]

    def release(self, connection: Connection) -> None:
        if connection in self.connections:
            self._unassign(connection)
            del self.connections[connection]
            if self.is_draining and not self.connections:
                self.emptied.set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for connection in list(self.connections):
            connection.abort()
        for task in self.tasks:
            task.cancel()
        self.splicer.close()
        if "poller" in vars(self):
            self.poller.close()

    def _unassign(self, connection: Connection) -> None:
        if self._abandoned:
            self.set_abandoned(connection, False)
        client = self.connections[connection]
        if client is None:
            del self._spare[connection]
        elif self._per_client[client] > 1:
            self._per_client[client] -= 1
        else:
            del self._per_client[client]

    def _schedule(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self.limits.tick_seconds, self._tick)

    def _tick(self) -> None:
        # One sweep costs less than a timer that moves with every read.
        self._timer = None
        if self.connections:
            self._schedule()
        now = monotonic()
        for connection in list(self.connections):
            connection.check_time(now)
