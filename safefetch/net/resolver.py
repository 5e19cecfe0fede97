"""Step 2: name lookups that end on time, and that nobody can keep from anyone else.

A blocking lookup cannot be interrupted, so it runs on a daemon thread that can be abandoned.
Until it really ends it counts against three shares of the threads: its asker's, its site's, and
that asker's share for that site. A share is a fraction of the threads that are still free, so
each greedy holder gets less than the one before it. A lookup with no room waits its turn.
"""

from __future__ import annotations

import errno
import inspect
import socket
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Hashable, Iterable
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import Any

from safefetch.net.runtimes import NeedsEventLoop, Runtime, Signal, TimeUp
from safefetch.net.workers import NoThread, after_fork, is_from_signal_handler, start_or_run
from safefetch.settings import Resolver

Settled = list[str] | Awaitable[Iterable[str]]

MAX_LOOKUPS = 512
# The last of the threads go only to an asker and a site that have no lookup running.
RESERVED_LOOKUPS = 64
# One asker may hold, for one site, one thread for every so many that are free.
_FREE_PER_SITE_LOOKUP = 12
_EVERYONE = "everyone"
# A lookup is joined while it is this young. An older one may be stuck, and a new one succeed.
_JOIN_SECONDS = 1.0
# Labels under which registries sell names, as in co.uk and com.br.
_REGISTRY_LABELS = frozenset({
    "ac", "biz", "co", "com", "edu", "go", "gob", "gouv", "gov", "govt", "gr", "gv", "in", "info",
    "lg", "ltd", "me", "mil", "ne", "net", "nhs", "nic", "or", "org", "plc", "sch", "web",
})  # fmt: skip
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


class NoAddress(Exception):
    """The name has no address. `__cause__` is the resolver's own error, if it raised one."""


async def resolve(
    resolver: Resolver, host: str, runtime: Runtime, until: float, asker: Hashable = None
) -> list[str]:
    """Look up a name. An error that is not the resolver's own passes through untouched.

    Args:
        resolver: `system_resolver`, or the caller's own, which is never shown a final dot.
        host: An ASCII name. A final dot keeps the system from trying its search domains.
        runtime: How to wait.
        until: When to give up.
        asker: Whose share of the threads the lookup counts against.

    Returns:
        At least one address, not yet judged.

    Raises:
        TimeUp: `until` has passed.
        NoAddress: The resolver failed, or its answer was empty.
        OSError: This process has run out of threads, descriptors or memory.
    """
    if resolver is not system_resolver:
        host = host.removesuffix(".")
    elif _is_localhost(host):
        return system_resolver(host)
    if resolver is not system_resolver and inspect.iscoroutinefunction(resolver):
        answer = _ask(resolver, host)
    else:
        answer = await _lookups.look_up(_Lookup(resolver, host, asker), runtime.signal(), until)
    while not isinstance(answer, list):
        try:
            answer = _settled(await runtime.finish(answer, until))
        except (TimeUp, NeedsEventLoop):
            raise
        except Exception as error:
            _raise_if_not_about_the_name(error)
            raise NoAddress from error
    if not answer:
        raise NoAddress
    return answer


def system_resolver(host: str) -> list[str]:
    """The addresses that the operating system gives for a name. It blocks."""
    if _is_localhost(host):
        return ["127.0.0.1", "::1"]  # RFC 6761: these never go to DNS
    try:
        # As bytes, or Python would put the name through its own, older IDNA.
        answers = socket.getaddrinfo(host.encode("ascii"), None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        socket.socket().close()  # with no descriptor to ask by, glibc says the name is unknown
        raise
    return [str(sockaddr[0]) for *_, sockaddr in answers]


def _is_localhost(host: str) -> bool:
    return f".{host}".endswith((".localhost", ".localhost."))


def _ask(resolver: Resolver, host: str) -> Settled:
    try:
        return _settled(resolver(host))
    except Exception as error:  # a caller's resolver may fail in any way
        _raise_if_not_about_the_name(error)
        raise NoAddress from error


def _settled(answer: Any) -> Settled:
    """Run a generator here, on the thread that may block."""
    if isinstance(answer, str):
        return [answer]
    return answer if hasattr(answer, "__await__") else list(map(str, answer))


def _raise_if_not_about_the_name(error: Exception) -> None:
    # Exactly OSError: a gaierror's numbers are not errno's.
    if (type(error) is OSError and error.errno in _SHORTAGES) or is_from_signal_handler(error):
        raise error


def _site(host: str) -> tuple[str, ...]:
    """The part of a name that someone registered, near enough to divide threads by."""
    labels = host.removesuffix(".").split(".")
    return tuple(labels[-3:] if labels[-2:][0] in _REGISTRY_LABELS else labels[-2:])


class _Lookup:
    def __init__(self, resolver: Resolver, host: str, asker: Hashable) -> None:
        self.resolver, self.host = resolver, host
        site = _site(host)
        # Each share, with how many threads must be free for every one that it holds.
        self.shares: dict[Hashable, int] = {
            ("both", asker, site): _FREE_PER_SITE_LOOKUP,
            ("asker", asker): 1,
            ("site", site): 1,
            _EVERYONE: 0,
        }
        self.context = copy_context()
        self.asked_at = monotonic()
        self.waiters: set[Signal] = set()
        self.has_begun = self.has_ended = False
        self.outcome: Settled | BaseException = []


class _Lookups:
    """Shares are sets, not counts, so `_end` tidies up wherever an interrupt fell."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()  # the collector may close a waiting coroutine at any time
        self._running: defaultdict[Hashable, set[_Lookup]] = defaultdict(set)
        self._queued: defaultdict[Hashable, OrderedDict[_Lookup, None]] = defaultdict(OrderedDict)
        self._joinable: dict[str, _Lookup] = {}

    async def look_up(self, new: _Lookup, signal: Signal, until: float) -> Settled:
        # An awaitable can be awaited only once, and any other resolver might return one.
        is_joinable, lookup = new.resolver is system_resolver, new
        try:
            with self._lock:
                other = self._joinable.get(new.host) if is_joinable else None
                if other and not other.has_ended and new.asked_at - other.asked_at < _JOIN_SECONDS:
                    lookup = other
                lookup.waiters.add(signal)
                has_room = lookup is new and self._admit(new)
            if has_room:
                self._start([new])
                if is_joinable:  # never a queued one, which waits on another asker's share
                    self._joinable[new.host] = new
            await signal.wait(until)
        finally:
            with self._lock:
                lookup.waiters.discard(signal)
                if self._joinable.get(new.host) is new:
                    del self._joinable[new.host]
                admitted = [] if lookup.waiters or lookup.has_begun else self._end(lookup)
            self._start(admitted)
        if isinstance(lookup.outcome, BaseException):
            raise lookup.outcome
        return lookup.outcome

    def _full_share(self, lookup: _Lookup) -> Hashable | None:
        free = MAX_LOOKUPS - len(self._running.get(_EVERYONE, ()))
        if MAX_LOOKUPS - free < (free - RESERVED_LOOKUPS) / _FREE_PER_SITE_LOOKUP:
            return None  # the usual case: all that are running would not fill the smallest share
        for share, weight in lookup.shares.items():
            held = len(self._running.get(share, ())) * weight
            if held and held >= free - RESERVED_LOOKUPS:
                return share
        return None if free else _EVERYONE

    def _admit(self, lookup: _Lookup) -> bool:
        """Count a lookup as running, or queue it behind the share that has no room."""
        if full := self._full_share(lookup):
            self._queued[full][lookup] = None
            return False
        for share in lookup.shares:
            self._running[share].add(lookup)
        return True

    def _start(self, admitted: list[_Lookup]) -> None:
        while admitted:
            lookup = admitted.pop()
            try:
                start_or_run(partial(self._run, lookup))
            except NoThread as error:
                admitted += self._settle(lookup, error)

    def _run(self, lookup: _Lookup) -> None:
        """Run a lookup, and then on the same thread each one that it makes room for."""
        outcome: Settled | BaseException
        while self._begin(lookup):
            try:
                outcome = lookup.context.run(_ask, lookup.resolver, lookup.host)
            except BaseException as error:
                outcome = error
            if not (admitted := self._settle(lookup, outcome)):
                return
            lookup = admitted.pop()
            self._start(admitted)

    def _begin(self, lookup: _Lookup) -> bool:
        """False if everyone gave up while the thread was starting."""
        with self._lock:
            lookup.has_begun = not lookup.has_ended
        return lookup.has_begun

    def _settle(self, lookup: _Lookup, outcome: Settled | BaseException) -> list[_Lookup]:
        with self._lock:
            lookup.outcome = outcome
            admitted, waiters = self._end(lookup), list(lookup.waiters)
        for signal in waiters:
            signal.set()
        return admitted

    def _end(self, lookup: _Lookup) -> list[_Lookup]:
        """Give back whatever a lookup holds, and return the queued ones that now have room."""
        lookup.has_ended = True
        for share in lookup.shares:
            if not lookup.has_begun and share in self._queued:
                self._queued[share].pop(lookup, None)
            (holders := self._running[share]).discard(lookup)
            if not holders:
                del self._running[share]
        admitted = []
        for share, queue in list(self._queued.items()):
            while queue and self._full_share(next(iter(queue))) != share:
                if self._admit(first := queue.popitem(last=False)[0]):
                    admitted.append(first)
            if not queue:
                del self._queued[share]
        return admitted


_lookups = _Lookups()
after_fork(_lookups.reset)
