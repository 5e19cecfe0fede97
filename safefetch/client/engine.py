"""Sends one hop through the guard. Every interface that speaks HTTP as a client drives this."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import httpx

from safefetch.client.exchange import Exchange
from safefetch.client.pool import Pool
from safefetch.net.faults import timeout_error
from safefetch.net.route import Route
from safefetch.net.runtime import Runtime, TimeUp
from safefetch.net.upstream import check_forwarded, forwarding_headers
from safefetch.rules.chain import IDEMPOTENT_METHODS, Hop
from safefetch.rules.decision import OnDecision, report_allow

if TYPE_CHECKING:
    import httpcore

    from safefetch.client.connection import Connection

_NO_EXTENSIONS: Mapping[str, Any] = {}


@cache
def _connection_class() -> type[Connection]:
    """httpcore is slow to import, so this waits until an engine is made."""
    from safefetch.client.connection import Connection

    return Connection


class Engine:
    def __init__(self, route: Route, pool: Pool, on_decision: OnDecision | None) -> None:
        self.route, self.pool, self.on_decision = route, pool, on_decision
        # Both are slow the first time, which is better spent before any deadline starts.
        self._identity = route.identity
        self._new_connection = _connection_class()

    async def send(
        self,
        hop: Hop,
        runtime: Runtime,
        extensions: Mapping[str, Any] = _NO_EXTENSIONS,
        truncate: bool = False,
    ) -> Exchange:
        """`extensions` are httpcore's. The caller reports a refusal that this raises."""
        url, budget, pool = hop.request.url, hop.budget, self.pool
        if pool.is_closed:
            raise RuntimeError("Cannot send a request after close().")
        self.route.check(url)
        until = budget.until(extensions.get("timeout", _NO_EXTENSIONS).get("pool"))
        try:
            slot = await pool.take_slot(runtime, until)
        except TimeUp:
            doing = "waiting for a connection to"
            raise timeout_error(httpx.PoolTimeout, doing, budget, until) from None
        origin = (self._identity, runtime, url.scheme, url.name, url.port)
        connection = None
        try:
            response = None
            if connection := pool.reuse(origin):
                response = await self._send_on_used(connection, hop, extensions)
            if connection is None or response is None:
                connection = self._new_connection(self.route, url, runtime)
                response = await self._send_on(connection, hop, extensions)
        except BaseException:
            if connection is not None:
                connection.close()
            pool.free_slot(slot)
            raise
        release = partial(pool.free_slot, slot, origin)
        return Exchange(hop, response, connection, release, self.on_decision, truncate)

    async def _send_on_used(
        self, connection: Connection, hop: Hop, extensions: Mapping[str, Any]
    ) -> httpcore.Response | None:
        """None if the server closed the connection as we used it, and the request can go again."""
        try:
            return await self._send_on(connection, hop, extensions)
        except (httpx.RemoteProtocolError, httpx.ReadError):
            request = hop.request
            can_repeat = request.method in IDEMPOTENT_METHODS and isinstance(request.body, bytes)
            if connection.wire.framing.received or not can_repeat:
                raise
        connection.close()
        return None

    async def _send_on(
        self, connection: Connection, hop: Hop, extensions: Mapping[str, Any]
    ) -> httpcore.Response:
        request, url, upstream = hop.request, hop.request.url, self.route.upstream
        connection.wire.begin(hop.budget, partial(report_allow, self.on_decision, url))
        if upstream is None or not self.route.forwards(url):
            return await connection.send(request, url.target, extensions)
        token = os.urandom(16).hex()
        request = request._replace(headers=request.headers + forwarding_headers(upstream, token))
        response = await connection.send(request, url.origin + url.target, extensions)
        check_forwarded(url, response.status, response.headers, token)
        return response
