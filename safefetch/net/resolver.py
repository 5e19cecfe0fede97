"""Step 2: name lookups that end on time.

A blocking lookup cannot be interrupted, so it runs on a daemon thread that can be abandoned.
"""

from __future__ import annotations

import inspect
import socket
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable
from contextvars import copy_context
from math import inf
from time import monotonic
from typing import Any

from safefetch.net.runtime import NeedsEventLoop, Runtime, Signal, TimeUp
from safefetch.net.workers import after_fork, start_on_thread

Answer = Iterable[str] | Awaitable[Iterable[str]]
Settled = list[str] | Awaitable[Iterable[str]]
Resolver = Callable[[str], Answer]

MAX_LOOKUPS = 512
# One zone can make up any number of silent names, but it gets only this share of the threads.
MAX_LOOKUPS_PER_SITE = 256
# A lookup is shared while it is this young. An older one may be stuck, and a new one succeed.
_SHARE_SECONDS = 1.0


class NoAddress(Exception):
    """The name has no address. `__cause__` is the resolver's own error, if it raised one."""


def system_resolver(host: str) -> list[str]:
    if host == "localhost" or host.endswith(".localhost"):
        return ["127.0.0.1", "::1"]  # RFC 6761: these never go to DNS
    # As bytes, or Python would put the name through its own, older IDNA.
    answers = socket.getaddrinfo(host.encode("ascii"), None, type=socket.SOCK_STREAM)
    return [str(sockaddr[0]) for *_, sockaddr in answers]


def _settled(answer: Any) -> Settled:
    """Run a generator here, on the thread that may block."""
    if isinstance(answer, str):
        return [answer]
    return answer if hasattr(answer, "__await__") else list(map(str, answer))


class _Lookup:
    def __init__(self, resolver: Resolver, host: str) -> None:
        self.resolver, self.host = resolver, host
        self.key = (id(resolver), host)
        self.site = tuple(host.rsplit(".", 2)[-2:])
        self.context = copy_context()
        self.asked_at = monotonic()
        self.waiters: set[Signal] = set()
        self.outcome: Settled | Exception = []


class _Lookups:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[object, _Lookup] = {}
        self._running = 0
        self._running_by_site: Counter[object] = Counter()
        self._queued_by_site: dict[object, dict[_Lookup, None]] = {}

    async def look_up(
        self, resolver: Resolver, host: str, runtime: Runtime, until: float
    ) -> Settled:
        signal = runtime.signal()
        with self._lock:
            lookup = self._latest.get((id(resolver), host))
            # An awaitable can be awaited only once, and any other resolver might return one.
            is_shared = resolver is system_resolver and lookup is not None
            if lookup is None or not is_shared or monotonic() - lookup.asked_at > _SHARE_SECONDS:
                lookup = _Lookup(resolver, host)
                self._latest[lookup.key] = lookup
                self._queued_by_site.setdefault(lookup.site, {})[lookup] = None
            lookup.waiters.add(signal)
            admitted = self._admit([lookup.site])
        try:
            if admitted is not None:
                self._start(admitted)
            await signal.wait(until)
        except BaseException:
            self._give_up(lookup, signal)
            raise
        if isinstance(lookup.outcome, Exception):
            raise lookup.outcome
        return lookup.outcome

    def _admit(self, sites: Iterable[object]) -> _Lookup | None:
        """Take the next queued lookup that has room to run."""
        if self._running < MAX_LOOKUPS:
            for site in sites:
                queue = self._queued_by_site.get(site)
                if queue and self._running_by_site[site] < MAX_LOOKUPS_PER_SITE:
                    lookup = next(iter(queue))
                    self._dequeue(lookup)
                    self._running += 1
                    self._running_by_site[site] += 1
                    return lookup
        return None

    def _start(self, lookup: _Lookup) -> None:
        try:
            start_on_thread(lambda: self._run(lookup))
        except RuntimeError as error:  # the process may have no more threads
            lookup.outcome = error
            self._finish(lookup, next_from=())

    def _run(self, first: _Lookup) -> None:
        lookup: _Lookup | None = first
        while lookup is not None:
            try:
                lookup.outcome = _settled(lookup.context.run(lookup.resolver, lookup.host))
            except Exception as error:
                lookup.outcome = error
            lookup = self._finish(lookup, next_from=self._queued_by_site)

    def _finish(self, lookup: _Lookup, next_from: Iterable[object]) -> _Lookup | None:
        with self._lock:
            self._running -= 1
            self._running_by_site[lookup.site] -= 1
            if not self._running_by_site[lookup.site]:
                del self._running_by_site[lookup.site]
            self._forget(lookup)
            waiters = list(lookup.waiters)
            admitted = self._admit(next_from)
        for signal in waiters:
            signal.set()
        return admitted

    def _give_up(self, lookup: _Lookup, signal: Signal) -> None:
        with self._lock:
            lookup.waiters.discard(signal)
            if not lookup.waiters and lookup in self._queued_by_site.get(lookup.site, ()):
                self._dequeue(lookup)
                self._forget(lookup)

    def _dequeue(self, lookup: _Lookup) -> None:
        queue = self._queued_by_site[lookup.site]
        del queue[lookup]
        if not queue:
            del self._queued_by_site[lookup.site]

    def _forget(self, lookup: _Lookup) -> None:
        if self._latest.get(lookup.key) is lookup:
            del self._latest[lookup.key]


_lookups = _Lookups()
after_fork(_lookups.reset)


async def resolve(
    resolver: Resolver, host: str, runtime: Runtime, until: float, asker: Hashable = None
) -> list[str]:
    """Raises `TimeUp` or `NoAddress`."""
    try:
        if (until == inf and not runtime.is_async) or inspect.iscoroutinefunction(resolver):
            answer = _settled(resolver(host))
        else:
            answer = await _lookups.look_up(resolver, host, runtime, until)
        while not isinstance(answer, list):
            answer = _settled(await runtime.finish(answer, until))
    except (TimeUp, NeedsEventLoop):
        raise
    except Exception as error:  # a caller's resolver may fail in any way
        raise NoAddress from error
    if not answer:
        raise NoAddress
    return answer
