"""Sends one hop through the guard. Every interface that speaks HTTP as a client drives this."""

from __future__ import annotations

import os
import ssl
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import httpx

from safefetch.client.connection import Timeouts, bad_request, open_connection
from safefetch.client.exchange import Exchange
from safefetch.client.pool import Lease, Pool
from safefetch.client.trace import Trace
from safefetch.decisions import OnDecision, report_allow
from safefetch.errors import (
    Phase,
    drop_locals,
    is_descriptor_shortage,
    naming_descriptor_shortage,
    phase_of,
)
from safefetch.http1.decoding import decodable
from safefetch.http1.framing import BadMessage
from safefetch.http1.responses import ResponseHead
from safefetch.http1.writing import RequestWriter
from safefetch.net.backend import Backend
from safefetch.net.dial import Route
from safefetch.net.runtimes import Runtime, TimeUp
from safefetch.net.trust import context_for, without_certificate
from safefetch.net.upstream import check_forwarded, forwarding_headers
from safefetch.rules.chain import IDEMPOTENT_METHODS, Hop, Request
from safefetch.rules.url import parse_url

_NONE: Mapping[str, Any] = {}

Headers = tuple[tuple[bytes, bytes], ...]


@lru_cache(maxsize=32)
def _offering_what_we_decode(headers: Headers) -> Headers:
    return tuple(
        (name, decodable(value) if name.lower() == b"accept-encoding" else value)
        for name, value in headers
    )


class Engine:
    """One set of settings, on a pool that other engines may share."""

    def __init__(self, settings: Mapping[str, Any], pool: Pool) -> None:
        self.route = route = Route.from_settings(settings)
        route.asker = pool.asker
        self.pool = pool
        self.on_decision: OnDecision | None = settings.get("on_decision")
        # These are slow the first time, which is better spent before any deadline starts.
        with naming_descriptor_shortage():
            self._context = context_for(settings.get("verify", True), settings.get("cert"))
            decodable()
            parse_url("http://localhost/")
        resolver: Any = route.resolver
        try:
            hash(resolver)
        except TypeError:
            resolver = resolver.__call__  # a bound method is hashed by its object's identity
        # Equal for two engines only if each may use the other's connections. A frozenset, since
        # that remembers its hash.
        self._identity = frozenset(
            [(route.policy, resolver, route.upstreams, route.socket_settings)]
        )

    async def send(
        self,
        hop: Hop,
        runtime: Runtime,
        extensions: Mapping[str, Any] = _NONE,
        truncate: bool = False,
        is_first_try: bool = True,
    ) -> Exchange:
        """Of httpx's `extensions`, `timeout` and `trace` count. The caller reports a refusal."""
        url, budget, pool = hop.request.url, hop.budget, self.pool
        if pool.is_closed:
            raise RuntimeError("Cannot send a request after close().")
        timeouts = extensions.get("timeout", _NONE)
        trace = Trace(extensions["trace"], hop.request) if extensions.get("trace") else None
        # A client certificate is a credential too.
        context = without_certificate(self._context) if hop.has_left else self._context
        lease = Lease(pool, (self._identity, context, runtime, url.scheme, url.host, url.port))
        try:
            self.route.check(url)
            if signal := pool.admit(lease, runtime):
                until = budget.until(Phase.POOL, timeouts.get("pool"))
                try:
                    await signal.wait(until)
                except TimeUp:
                    raise budget.out_of_time(Phase.POOL, until) from None
            head = await self._send_on(lease, hop, runtime, context, timeouts, trace)
            if trace:
                await trace.complete((head.version, head.status, head.reason, head.headers))
                await trace.start("http11.receive_response_body", request=trace.request)
        except BaseException as error:
            lease.release()
            if phase_of(error) in (Phase.TLS, Phase.RECEIVE):  # others may hold a caller's frames
                drop_locals(error)
            if trace:
                await trace.fail(error)
            if isinstance(error, httpx.ConnectError) and is_descriptor_shortage(error.__cause__):
                pool.close_idle()  # they may be what holds the descriptors
                if is_first_try and isinstance(hop.request.body, bytes):
                    return await self.send(hop, runtime, extensions, truncate, is_first_try=False)
            raise
        exchange = Exchange(hop, head, lease, runtime, self.on_decision, truncate)
        exchange.trace = trace
        stream = exchange.extensions["network_stream"] = lease.connection.stream
        exchange.extensions["address"] = stream.stream.address
        return exchange

    async def _send_on(
        self,
        lease: Lease,
        hop: Hop,
        runtime: Runtime,
        context: ssl.SSLContext,
        timeouts: Timeouts,
        trace: Trace | None,
    ) -> ResponseHead:
        """On a kept connection, or on a new one if there is none or it closes as we use it."""
        request, budget = hop.request, hop.budget
        method, url, _, body = request
        connection = self.pool.reuse(lease)
        while True:
            writer, token = self._writer(request)
            if connection is not None:
                may_repeat = method in IDEMPOTENT_METHODS and isinstance(body, bytes)
                report_allow(self.on_decision, url, connection.stream.stream.address)
            else:
                may_repeat = False
                on_allow = partial(report_allow, self.on_decision)
                backend = Backend(self.route, runtime, budget, on_allow, whole=True)
                connection = await open_connection(backend, url, context, timeouts, trace)
                lease.hold(connection)
            try:
                head = await connection.send(method.encode(), writer, body, budget, timeouts, trace)
            except (httpx.RemoteProtocolError, httpx.ReadError):
                if connection.has_replied or not may_repeat:
                    raise
                connection.close()
                connection = None
                continue
            if token:
                check_forwarded(url, head.status, head.headers, token)
            return head

    def _writer(self, request: Request) -> tuple[RequestWriter, str]:
        """With the token that a proxy's own reply must repeat, if it is handed the request."""
        url, target, token = request.url, request.url.target, ""
        headers = _offering_what_we_decode(tuple(request.headers))
        if self.route.upstreams and (upstream := self.route.forwarder_for(url)):
            target, token = url.origin + target, os.urandom(16).hex()
            headers += tuple(forwarding_headers(upstream, token))
        try:
            return RequestWriter(request.method.encode(), target.encode(), headers), token
        except BadMessage as error:
            raise bad_request(url, error) from None
