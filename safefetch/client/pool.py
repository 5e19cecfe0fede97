"""Idle connections by origin, and a cap on busy ones. Every operation takes constant time.

No connection is tied to a thread or an event loop while it is idle, so one pool serves them all.
"""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

import httpx

from safefetch.net.runtime import Runtime, Signal
from safefetch.net.workers import after_fork

if TYPE_CHECKING:
    from safefetch.client.connection import Connection

DEFAULT_LIMITS = httpx.Limits(max_keepalive_connections=100, keepalive_expiry=15)
_DEFAULT_IDLE_PER_ORIGIN = 64

_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


class Pool:
    def __init__(self, limits: httpx.Limits | None = None) -> None:
        self._may_widen, self._extra_room = limits is None, 0
        self._max_idle_per_origin = _DEFAULT_IDLE_PER_ORIGIN if limits is None else inf
        limits = limits or DEFAULT_LIMITS
        self._max_open = _or_infinite(limits.max_connections)
        self._max_idle = _or_infinite(limits.max_keepalive_connections)
        self._idle_seconds = _or_infinite(limits.keepalive_expiry)
        self.is_closed = False
        # Oldest first, each with its origin and the time at which it expires.
        self._idle: OrderedDict[Connection, tuple[object, float]] = OrderedDict()
        self._by_origin: dict[object, deque[Connection]] = {}
        self._start_afresh()
        weakref.finalize(self, _close_all, self._idle, self._by_origin)
        _pools.add(self)

    def _start_afresh(self) -> None:
        _close_all(self._idle, self._by_origin)
        self._busy = 0
        self._waiters: OrderedDict[Signal, None] = OrderedDict()
        # Re-entrant, since the collector may free an abandoned response's slot at any moment.
        self._lock = threading.RLock()

    async def take_slot(self, runtime: Runtime, until: float) -> object:
        """Wait for room, first come first served. Pass the result to `free_slot`."""
        with self._lock:
            if self._busy < self._max_open:
                self._busy += 1
                return self._lock
            signal = runtime.signal()
            self._waiters[signal] = None
            if self._busy < self._max_open:  # making the signal set off the collector
                self._busy += 1
                self.free_slot(self._lock)
        try:
            await signal.wait(until)
        except BaseException:
            with self._lock:
                if signal in self._waiters:
                    del self._waiters[signal]
                else:
                    self.free_slot(self._lock)
            raise
        return self._lock

    def free_slot(
        self, slot: object, origin: object = None, reusable: Connection | None = None
    ) -> None:
        """Give a slot back, and with it a connection that another request may use."""
        with self._lock:
            is_ours = slot is self._lock  # or else it was taken before a fork
            if reusable is not None:
                if is_ours and not self.is_closed:
                    self._keep(origin, reusable)
                else:
                    reusable.close()
            if is_ours and self._waiters:
                self._waiters.popitem(last=False)[0].set()
            elif is_ours:
                self._busy -= 1

    def reuse(self, origin: object) -> Connection | None:
        """The live connection that was used last, if there is one."""
        while True:
            with self._lock:
                self._trim(self._max_idle)
                connections = self._by_origin.get(origin)
                if not connections:
                    # A batch's extra room is for its own connections, busy or idle.
                    in_use = min(self._busy, self._extra_room)
                    self._trim(min(self._max_open - self._busy, self._max_idle - in_use))
                    return None
                connection = connections.pop()
                self._forget(connection, origin, connections)
            if not connection.is_stale():
                return connection
            connection.close()

    @contextmanager
    def room_for(self, connections: int) -> Iterator[None]:
        """Keep this many more idle for a while, unless the caller chose the limits.

        A batch's fetches end in waves, and each wave would close what the next is about to use.
        """
        self._widen(connections)
        try:
            yield
        finally:
            self._widen(-connections)

    def _widen(self, by: int) -> None:
        if self._may_widen:
            with self._lock:
                self._extra_room += by
                self._max_idle += by
                self._max_idle_per_origin += by
                self._trim(self._max_idle)

    def close(self) -> None:
        """Close what is idle now, and the rest as it comes back."""
        self.is_closed = True
        self.close_idle()

    def close_idle(self) -> None:
        """As httpx's transports do on closing: another client may still be using this one."""
        with self._lock:
            self._trim(0)

    def _keep(self, origin: object, connection: Connection) -> None:
        connections = self._by_origin.setdefault(origin, deque())
        connections.append(connection)
        self._idle[connection] = (origin, monotonic() + self._idle_seconds)
        if len(connections) > self._max_idle_per_origin:
            self._evict_oldest_of(origin)
        if len(self._idle) > self._max_idle:
            self._trim(self._max_idle)

    def _trim(self, most: float) -> None:
        while self._idle:
            origin, expires = next(iter(self._idle.values()))
            if len(self._idle) <= most and monotonic() < expires:
                return
            self._evict_oldest_of(origin)

    def _evict_oldest_of(self, origin: object) -> None:
        connections = self._by_origin[origin]
        connection = connections.popleft()
        self._forget(connection, origin, connections)
        connection.close()

    def _forget(self, connection: Connection, origin: object, rest: deque[Connection]) -> None:
        del self._idle[connection]
        if not rest:
            del self._by_origin[origin]


def _or_infinite(limit: float | None) -> float:
    return inf if limit is None else limit


def _close_all(idle: dict[Connection, Any], by_origin: dict[object, Any]) -> None:
    by_origin.clear()
    while idle:
        idle.popitem()[0].close()


def _forget_the_parents_connections() -> None:
    for pool in list(_pools):
        pool._start_afresh()


after_fork(_forget_the_parents_connections)
