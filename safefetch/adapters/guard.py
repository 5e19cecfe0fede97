"""A client's request put through the engine, with the chain's rules kept across its redirects."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import httpx

from safefetch.client.engine import Engine
from safefetch.client.exchange import Exchange
from safefetch.client.pool import Pool
from safefetch.errors import Blocked, Reason
from safefetch.fetch.options import Settings, caps_from, check_names, route_from
from safefetch.net.connect import SocketOptions
from safefetch.net.runtime import Runtime
from safefetch.net.trust import Certificate
from safefetch.rules.budget import Caps
from safefetch.rules.chain import Hop, Request, first_hop, is_redirect, later_hop
from safefetch.rules.cookies import CookieLedger
from safefetch.rules.decision import report_refusal
from safefetch.rules.headers import values_of
from safefetch.rules.url import Url, parse_url

# httpx copies a request's extensions to the request that a redirect asks for.
CHAIN_KEY = "safefetch.chain"
_PASSED_ON = ("timeout", "trace")
# httpx keeps only 20 idle, because its pool slows down with each one. Ours does not.
_DEFAULT_LIMITS = httpx.Limits(max_connections=100, max_keepalive_connections=100)


class TransportOptions(Settings, total=False):
    limits: Any  # httpx's or httpx2's Limits
    cert: Certificate | None
    local_address: str | None
    socket_options: SocketOptions | None


class _Link(NamedTuple):
    """The last hop that was sent with these extensions."""

    hop: Hop
    request: weakref.ref[Any]
    was_redirected: bool

    def __repr__(self) -> str:
        return f"<hop {self.hop.number}>"


@lru_cache(maxsize=256)
def _origin(scheme: str, netloc: bytes) -> Url:
    """httpx has split the URL already. Only the host and port are read again, into canonical
    form, and a character that would move the split makes the host invalid."""
    authority = netloc.decode("ascii").replace("\\", "%5C")
    return parse_url(f"{scheme}://{authority}" if scheme else "/")


class Guard:
    def __init__(self, options: Mapping[str, Any], byte_stream: type[Any]) -> None:
        check_names(options, TransportOptions)
        self._caps = caps_from(options, Caps())
        self._send_credentials = options.get("send_credentials", True)
        self._byte_stream = byte_stream
        self._ledger = CookieLedger()
        self.pool = Pool(options.get("limits") or _DEFAULT_LIMITS)
        self._engine = Engine(route_from(options), self.pool, options.get("on_decision"))

    async def send(self, request: Any, runtime: Runtime) -> Exchange:
        """`request` is httpx's or httpx2's."""
        extensions = request.extensions
        try:
            hop = self._next_hop(request)
            extensions[CHAIN_KEY] = link = _Link(hop, weakref.ref(request), False)
            passed_on = {name: extensions[name] for name in _PASSED_ON if name in extensions}
            exchange = await self._engine.send(hop, runtime, passed_on)
        except Blocked as error:
            report_refusal(self._engine.on_decision, error)
            raise
        if set_cookies := values_of(exchange.headers, b"set-cookie"):
            self._ledger.record(hop.request.url, set_cookies)
        if is_redirect(exchange.status, exchange.headers):
            extensions[CHAIN_KEY] = link._replace(was_redirected=True)
        return exchange

    def _next_hop(self, original: Any) -> Hop:
        request = self._read(original)
        link = original.extensions.get(CHAIN_KEY)
        if isinstance(link, _Link):
            is_retry = link.request() is original or not link.was_redirected
            # A later hop that began a new chain would be its first origin, and be sent the keys.
            if not is_retry or link.hop.number > 1:
                return later_hop(
                    link.hop,
                    request,
                    send_credentials=self._send_credentials,
                    ledger=self._ledger,
                    is_retry=is_retry,
                )
        return first_hop(request, self._caps, send_credentials=self._send_credentials)

    def _read(self, request: Any) -> Request:
        given = request.url
        url = _origin(given.scheme, given.netloc)._replace(target=given.raw_path.decode("ascii"))
        server_name = request.extensions.get("sni_hostname")
        if server_name is not None and server_name not in (url.host, url.name):
            why = "the sni_hostname extension would change the name that TLS verifies."
            raise url.refusal(Reason.UNSAFE_REQUEST, why)
        stream = request.stream
        body = b"".join(stream) if isinstance(stream, self._byte_stream) else stream
        return Request(request.method, url, request.headers.raw, body)
