"""`fetch_all`: many URLs at bounded concurrency, overall and for each host."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from functools import partial
from math import inf
from typing import Any, NamedTuple, cast

import httpx

from safefetch.errors import Blocked, Phase, Reason, failure
from safefetch.fetch.request import read_url
from safefetch.fetch.response import Response
from safefetch.net.runtimes import Runtime, Signal
from safefetch.net.workers import NoThread
from safefetch.settings import UrlLike

DEFAULT_CONCURRENCY = 20
DEFAULT_PER_HOST = 6
# How many URLs to read ahead, for each unit of concurrency, in search of a host with room.
_LOOKAHEAD = 4
_NONE_YET: Any = object()


class FetchResult(NamedTuple):
    """Exactly one of `response` and `error` is set."""

    url: UrlLike  # as it was given
    response: Response | None
    error: httpx.RequestError | None


class _Job:
    def __init__(self, url: UrlLike) -> None:
        self.url, self.host = url, ""
        self.outcome: Response | BaseException | None = None
        try:
            self.host = read_url(url).name
        except Blocked:
            pass  # its fetch will say what is wrong with it
        except TypeError as error:  # such as an empty cell in a column of URLs
            self.outcome = Blocked(f"Refused the URL: {error}.", Reason.INVALID_URL)


class _Pulled:
    """A plain iterable, read in the caller's own thread."""

    def __init__(self, urls: Iterable[UrlLike]) -> None:
        self._urls = iter(urls)
        self.has_ended = False

    def take(self, runtime: Runtime) -> UrlLike:
        url = _NONE_YET if self.has_ended else next(self._urls, _NONE_YET)
        self.has_ended = url is _NONE_YET
        return url

    def cancel(self) -> None:
        pass


class _Fed:
    """An async iterable, read by a task of its own: its next URL may depend on a result."""

    def __init__(self, urls: AsyncIterable[UrlLike], wake: Callable[[], None]) -> None:
        self._urls, self._wake = urls, wake
        self._offer: tuple[UrlLike, Signal] | None = None
        self._error: Exception | None = None
        self._cancel: Callable[[], object] | None = None
        self.has_ended = False

    def take(self, runtime: Runtime) -> UrlLike:
        if self._cancel is None:
            self._cancel = runtime.spawn(partial(self._feed, runtime))
        if self._error is not None:
            raise self._error
        offer, self._offer = self._offer, None
        if offer is None:
            return cast(UrlLike, _NONE_YET)
        offer[1].set()
        return offer[0]

    def cancel(self) -> None:
        if self._cancel is not None:
            self._cancel()

    async def _feed(self, runtime: Runtime) -> None:
        try:
            async for url in self._urls:
                self._offer = (url, taken := runtime.signal())
                self._wake()
                await taken.wait(inf)
        except Exception as error:
            self._error = error
        finally:
            self.has_ended = True
            self._wake()


class Batch:
    """Starts fetches only while results are being taken, so nothing piles up."""

    def __init__(
        self,
        urls: Iterable[UrlLike] | AsyncIterable[UrlLike],
        fetch: Callable[[UrlLike, Runtime], Awaitable[Response]],
        concurrency: int,
        per_host: int | None,
    ) -> None:
        if isinstance(urls, str | bytes):
            raise TypeError("fetch_all takes a collection of URLs, not one URL")
        if concurrency < 1 or (per_host is not None and per_host < 1):
            raise ValueError("concurrency and per_host must be 1 or more")
        self._source = _Pulled(urls) if isinstance(urls, Iterable) else _Fed(urls, self._wake)
        self._fetch = fetch
        self._concurrency, self._per_host = concurrency, per_host or concurrency
        self._cancellers: dict[_Job, Callable[[], object]] = {}
        self._running_by_host: Counter[str] = Counter()
        self._held_by_host: dict[str, deque[_Job]] = {}
        self._held = 0
        # Only these are touched from the fetches' own threads.
        self._finished: deque[_Job] = deque()
        self._waiter: Signal | None = None
        self._is_stirred = False
        self._lock = threading.Lock()

    async def next(self, runtime: Runtime) -> FetchResult | None:
        while True:
            self._is_stirred = False
            self._fill(runtime)
            if self._finished:
                return self._collect(self._finished.popleft(), runtime)
            if self._source.has_ended and not self._cancellers:
                return None
            signal = runtime.signal()
            with self._lock:
                if self._is_stirred:
                    continue
                self._waiter = signal
            await signal.wait(inf)

    def _collect(self, job: _Job, runtime: Runtime) -> FetchResult:
        del self._cancellers[job]
        self._running_by_host[job.host] -= 1
        if held := self._held_by_host.get(job.host):
            self._held -= 1
            self._start(held.popleft(), runtime)
        elif not self._running_by_host[job.host]:
            del self._running_by_host[job.host]
            self._held_by_host.pop(job.host, None)
        outcome, job.outcome = job.outcome, None  # an error's traceback refers to its job
        if isinstance(outcome, Response):
            return FetchResult(job.url, outcome, None)
        if isinstance(outcome, httpx.RequestError):
            return FetchResult(job.url, None, outcome)
        raise outcome or RuntimeError("a fetch was cancelled from outside its batch")

    def cancel(self) -> None:
        self._source.cancel()
        for cancel in self._cancellers.values():
            cancel()

    def _fill(self, runtime: Runtime) -> None:
        while (
            len(self._cancellers) < self._concurrency
            and self._held < _LOOKAHEAD * self._concurrency
            and (url := self._source.take(runtime)) is not _NONE_YET
        ):
            if self._running_by_host[(job := _Job(url)).host] < self._per_host:
                self._start(job, runtime)
            else:
                self._held_by_host.setdefault(job.host, deque()).append(job)
                self._held += 1

    def _start(self, job: _Job, runtime: Runtime) -> None:
        self._running_by_host[job.host] += 1
        try:
            self._cancellers[job] = runtime.spawn(partial(self._run, job, runtime))
        except NoThread as error:
            message = f"Could not start the fetch: {error.strerror}."
            job.outcome = failure(httpx.ConnectError, message, phase=Phase.POOL)
            self._cancellers[job] = lambda: None
            self._finished.append(job)

    async def _run(self, job: _Job, runtime: Runtime) -> None:
        try:
            job.outcome = job.outcome or await self._fetch(job.url, runtime)
        except Exception as error:
            job.outcome = error
        finally:
            self._finished.append(job)
            self._wake()

    def _wake(self) -> None:
        with self._lock:
            waiter, self._waiter, self._is_stirred = self._waiter, None, True
        if waiter is not None:
            waiter.set()
