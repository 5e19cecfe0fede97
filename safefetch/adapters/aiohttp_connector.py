"""Steps 2 to 4 for aiohttp: its own pool, with every connection opened by `dial`.

This is no `TCPConnector`, so aiohttp's resolver, DNS cache and proxy code are not there to reach.
"""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from math import inf
from time import monotonic
from typing import Any, Self, cast

import httpx

from safefetch.adapters.aiohttp_errors import connect_error
from safefetch.adapters.aiohttp_protocol import Attempt, LimitedProtocol
from safefetch.adapters.aiohttp_tls import TlsProtocol
from safefetch.decisions import report_allow
from safefetch.errors import Blocked, Phase, needs_extra
from safefetch.net.backend import Backend
from safefetch.net.dial import Route, judge
from safefetch.net.resolver import system_resolver
from safefetch.net.runtimes import Runtime, seconds_until
from safefetch.net.runtimes.on_asyncio import RUNTIME
from safefetch.net.tls import TlsStream
from safefetch.net.trust import context_for, without_certificate
from safefetch.net.upstream import Upstreams
from safefetch.rules.budget import Budget
from safefetch.rules.url import Url

with needs_extra("aiohttp"):
    import aiohttp
    from aiohttp.connector import Connection
    from aiohttp.tracing import Trace

# A loop's clock is coarse, and what tells the deadline from a timeout is that it has passed.
_TIMER_DELAY = 0.02
_DNS_CACHE_SECONDS = 10  # as in aiohttp
_DNS_CACHE_NAMES = 1000


class CachingRoute(Route):
    """Remembers answers, never verdicts: `dial` judges them again for each connection."""

    traces: Sequence[Trace] = ()
    is_callers_proxy = False  # whether the upstream came with one request, not the session

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._uncached = Route.from_settings(settings)
        vars(self).update(vars(self._uncached))
        # Only the caller knows how long their own resolver's answers last.
        usual = _DNS_CACHE_SECONDS if self.resolver is system_resolver else 0
        seconds = settings.get("ttl_dns_cache", usual)
        self._seconds: float = inf if seconds is None else seconds
        self._answers: dict[str, tuple[list[str], float]] = {}

    def through(self, upstreams: Upstreams | None) -> Self:
        """This route, by way of a proxy that one request named."""
        route = copy(self)
        route.upstreams, route.is_callers_proxy = upstreams, True
        return route

    async def judge_proxy(self, url: Url, budget: Budget, until: float) -> None:
        """Hold a request's own proxy to the policy, and to the addresses that passed."""
        upstreams, upstream = self.upstreams, self.upstream_for(url)
        assert upstream is not None
        self.upstreams = None
        judged = await judge(self, upstream.url, RUNTIME, budget, until)

        async def judged_addresses(_host: str) -> list[str]:
            return [address.text for address in judged]

        # `look_up` keeps the real resolver, so `dial` asks this one only about the proxy.
        self.upstreams, self.resolver = upstreams, judged_addresses

    async def look_up(self, url: Url, runtime: Runtime, until: float) -> list[str]:
        answers, expiry = self._answers.get(url.host, ([], 0.0))
        if monotonic() < expiry:
            for trace in self.traces:
                await trace.send_dns_cache_hit(url.host)
            return answers
        for trace in self.traces:
            await trace.send_dns_cache_miss(url.host)
            await trace.send_dns_resolvehost_start(url.host)
        answers = await self._uncached.look_up(url, runtime, until)
        for trace in self.traces:
            await trace.send_dns_resolvehost_end(url.host)
        if self._seconds:
            if len(self._answers) >= _DNS_CACHE_NAMES:
                del self._answers[next(iter(self._answers))]
            self._answers[url.host] = answers, monotonic() + self._seconds
        return answers


class _ConnectTimeout:
    """What `BaseConnector` reads of a timeout, and only when it has no kept connection.

    It also brings the attempt to `_create_connection`. The request cannot, as a middleware may be
    sending it twice at once.
    """

    __slots__ = ("attempt", "given")
    ceil_threshold = inf

    def __init__(self, attempt: Attempt, given: aiohttp.ClientTimeout) -> None:
        self.attempt, self.given = attempt, given

    @property
    def connect(self) -> float:
        """It covers the wait for the pool, so it ends at the deadline."""
        seconds = seconds_until(self.attempt.deadline) + _TIMER_DELAY
        return min(seconds, self.given.connect or seconds)


class GuardedConnector(aiohttp.BaseConnector):
    """Serves only requests that the session's rules have passed."""

    def __init__(self, context: ssl.SSLContext, **pool_settings: Any) -> None:
        super().__init__(**pool_settings)
        self._context = context

    async def connect(self, req: Any, traces: list[Trace], timeout: Any) -> Connection:
        """The innermost middleware has just left the attempt on the request."""
        attempt: Attempt | None = getattr(req, "safefetch_attempt", None)
        if attempt is None:
            raise RuntimeError("This connector serves only a safefetch.aiohttp.ClientSession.")
        req.safefetch_attempt, timeout = None, _ConnectTimeout(attempt, timeout)
        connection = await super().connect(req, traces, timeout)
        protocol: Any = connection.protocol
        is_kept = protocol.attempt is not attempt
        protocol.serve(attempt)
        if is_kept:
            try:
                report_allow(attempt.on_decision, attempt.verdict.request.url, protocol.address)
            except BaseException:
                connection.close()
                raise
        attempt.address, attempt.phase = protocol.address, Phase.RECEIVE
        return connection

    async def _create_connection(
        self, req: aiohttp.ClientRequest, traces: list[Trace], timeout: Any
    ) -> LimitedProtocol:
        """The method that aiohttp's manual has every connector provide."""
        try:
            return await self._open(
                req, timeout.attempt, traces, timeout.given.sock_connect or None
            )
        except Blocked:
            raise
        except httpx.RequestError as error:
            raise connect_error(error, req) from error

    async def _open(
        self,
        request: aiohttp.ClientRequest,
        attempt: Attempt,
        traces: list[Trace],
        timeout: float | None,
    ) -> LimitedProtocol:
        url, budget, route = attempt.hop.request.url, attempt.hop.budget, copy(attempt.route)
        assert isinstance(route, CachingRoute)
        attempt.phase, route.traces = Phase.CONNECT, traces
        if route.is_callers_proxy:
            await route.judge_proxy(url, budget, budget.until(Phase.LOOKUP, timeout))
        context = self._context_for(request, attempt) if url.scheme == "https" else None
        on_allow = partial(report_allow, attempt.on_decision)
        backend = Backend(route, RUNTIME, budget, on_allow, whole=bool(request.proxy))
        opened = await backend.connect_tcp(url.host, url.port, timeout)
        layers = [opened.stream] if isinstance(opened.stream, TlsStream) else []  # to a proxy
        if context is not None:
            await opened.start_tls(context, url.name, timeout)
            layers.insert(0, cast(TlsStream, opened.stream))
        loop = asyncio.get_running_loop()
        protocol = LimitedProtocol(loop, attempt, opened.stream.address)
        outermost = TlsProtocol(protocol, layers) if layers else protocol
        await loop.create_connection(lambda: outermost, sock=opened.stream.socket)
        if context is not None and isinstance(request.ssl, aiohttp.Fingerprint):
            try:
                request.ssl.check(cast(asyncio.Transport, protocol.transport))
            except BaseException:
                protocol.abort()
                raise
        return protocol

    def _context_for(self, request: aiohttp.ClientRequest, attempt: Attempt) -> ssl.SSLContext:
        if request.ssl is True:
            context = self._context
        elif request.ssl is False or isinstance(request.ssl, aiohttp.Fingerprint):
            context = context_for(False)
        else:
            return request.ssl
        # A client certificate is a credential too.
        context = without_certificate(context) if attempt.hop.has_left else context
        context.set_alpn_protocols(["http/1.1"])  # some servers hang up on no offer
        return context
