"""Idle connections by origin, and a cap on busy ones. Every operation takes constant time.

No connection is tied to a thread or an event loop while it is idle, so one pool serves them all.
"""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from math import inf
from time import monotonic
from typing import Any

import httpx

from safefetch.client.connection import Connection
from safefetch.net.runtimes import Runtime, Signal
from safefetch.net.workers import after_fork

DEFAULT_LIMITS = httpx.Limits(max_keepalive_connections=100, keepalive_expiry=15)
_DEFAULT_IDLE_PER_ORIGIN = 64
_SECONDS_BETWEEN_EXPIRIES = 0.01

_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


class Lease:
    """One request's place in the pool, and the connection that it is using.

    The pool refers to it weakly. So if a response is abandoned, or an interrupt strikes where
    nothing can catch it, the place is freed with the lease.
    """

    __slots__ = ("__weakref__", "connection", "key", "origin", "pool")
    connection: Connection

    def __init__(self, pool: Pool, origin: object) -> None:
        self.pool, self.origin = pool, origin
        self.key = weakref.ref(self, pool.free)

    def hold(self, connection: Connection) -> None:
        self.connection = self.pool.busy[self.key] = connection

    def read_body(self) -> Coroutine[Any, Any, bytes | None]:
        return self.connection.read_body()

    def release(self, may_reuse: bool = False) -> None:
        reusable = may_reuse and self.connection.end_response()
        self.pool.free(self.key, self.origin if reusable else None)
        del self.key  # or its callback would run again


class Pool:
    """Each change is safe to cut short, since `KeyboardInterrupt` can strike between any lines."""

    def __init__(self, limits: httpx.Limits | None = None) -> None:
        self._may_widen, self._extra_room = limits is None, 0
        self._max_idle_per_origin = _DEFAULT_IDLE_PER_ORIGIN if limits is None else inf
        limits = limits or DEFAULT_LIMITS
        self._max_open = _or_infinite(limits.max_connections)
        self._max_idle = _or_infinite(limits.max_keepalive_connections)
        self._idle_seconds = _or_infinite(limits.keepalive_expiry)
        self.is_closed, self._next_expiry = False, 0.0
        self.asker = object()  # whom its lookups count against
        self.busy: dict[object, Connection | None] = {}  # by their leases' keys
        # Oldest first, each with its origin and the time at which it expires.
        self._idle: OrderedDict[Connection, tuple[object, float]] = OrderedDict()
        self._by_origin: dict[object, dict[Connection, None]] = {}
        self._start_afresh()
        weakref.finalize(self, _close_all, self._idle, self._by_origin)
        _pools.add(self)

    def _start_afresh(self) -> None:
        _close_all(self._idle, self._by_origin)
        self._inherited, self.busy = self.busy, {}  # a forked child closes these, and keeps none
        self._waiters: OrderedDict[object, Signal] = OrderedDict()
        # Re-entrant, since the collector may free an abandoned lease at any moment.
        self._lock = threading.RLock()

    def admit(self, lease: Lease, runtime: Runtime) -> Signal | None:
        """What to wait on if there is no room yet. It is first come, first served."""
        with self._lock:
            if len(self.busy) < self._max_open and not self._waiters:
                self.busy[lease.key] = None
                return None
            signal = self._waiters[lease.key] = runtime.signal()
            self._admit_waiters()  # making the signal may have set off the collector
        return signal

    def free(self, key: object, keep_for: object = None) -> None:
        """Take a place back. Its connection is kept for that origin if given, or else closed."""
        with self._lock:
            if (connection := self.busy.pop(key, None)) is None:
                self._waiters.pop(key, None)
                if connection := self._inherited.pop(key, None):
                    connection.close()
            elif keep_for is None or self.is_closed:
                connection.close()
            else:
                self._keep(keep_for, connection)
            if self._waiters:
                self._admit_waiters()

    def reuse(self, lease: Lease) -> Connection | None:
        """Give a lease the live connection that was used last, if there is one."""
        while True:
            with self._lock:
                if (now := monotonic()) >= self._next_expiry:
                    self._trim(self._max_idle)
                    self._next_expiry = now + min(self._idle_seconds, _SECONDS_BETWEEN_EXPIRIES)
                if not (connections := self._by_origin.get(lease.origin)):
                    # A batch's extra room is for its own connections, busy or idle.
                    in_use = min(len(self.busy), self._extra_room)
                    self._trim(min(self._max_open - len(self.busy), self._max_idle - in_use))
                    return None
                lease.hold(connection := next(reversed(connections)))
                self._forget(connection, lease.origin)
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

    def _admit_waiters(self) -> None:
        while self._waiters and len(self.busy) < self._max_open:
            key, signal = self._waiters.popitem(last=False)
            self.busy[key] = None
            signal.set()

    def _keep(self, origin: object, connection: Connection) -> None:
        self._idle[connection] = (origin, monotonic() + self._idle_seconds)
        connections = self._by_origin.setdefault(origin, {})
        connections[connection] = None
        if len(connections) > self._max_idle_per_origin:
            self._forget(oldest := next(iter(connections)), origin)
            oldest.close()
        if len(self._idle) > self._max_idle:
            self._trim(self._max_idle)

    def _trim(self, most: float) -> None:
        while self._idle:
            connection, (origin, expires) = next(iter(self._idle.items()))
            if len(self._idle) <= most and monotonic() < expires:
                return
            self._forget(connection, origin)
            connection.close()

    def _forget(self, connection: Connection, origin: object) -> None:
        if (connections := self._by_origin.get(origin)) is not None:
            connections.pop(connection, None)
            if not connections:
                self._by_origin.pop(origin, None)
        self._idle.pop(connection, None)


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
