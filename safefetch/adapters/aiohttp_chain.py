"""Steps 1 and 5 for aiohttp: the innermost middleware, which sees each hop as it will be sent."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping
from contextvars import ContextVar
from functools import lru_cache, partial
from http.cookies import SimpleCookie
from math import inf
from time import monotonic
from typing import Any

import httpx

from safefetch.adapters.aiohttp_connector import CachingRoute
from safefetch.adapters.aiohttp_errors import connect_error, refusal
from safefetch.adapters.aiohttp_protocol import Attempt
from safefetch.adapters.aiohttp_response import BudgetedBody
from safefetch.adapters.redirects import ChainRules
from safefetch.adapters.urls import split_url
from safefetch.decisions import OnDecision, report_refusal
from safefetch.errors import Blocked, Phase, Reason, needs_extra
from safefetch.http1.decoding import content_codings, decodable
from safefetch.net.upstream import check_forwarded, forwarding_headers, parse_upstreams
from safefetch.rules.budget import Budget, Caps
from safefetch.rules.chain import REDIRECT_STATUSES, Hop, Request
from safefetch.rules.cookies import MAX_COOKIE_BYTES
from safefetch.rules.headers import RawHeaders
from safefetch.rules.url import Url

with needs_extra("aiohttp"):
    import aiohttp
    from aiohttp import hdrs
    from multidict import CIMultiDict
    from yarl import URL

_HTTP_SCHEMES = {"ws": "http", "wss": "https"}
# aiohttp's own part of a WebSocket handshake, which every hop needs.
_HANDSHAKE_HEADERS = frozenset(
    {b"upgrade", b"sec-websocket-key", b"sec-websocket-version", b"sec-websocket-extensions"}
)
_SOME_BODY = (b"",)  # the rules ask only whether there is one
# A hop's own timers go first, since they know which step ran out of time.
_MIDDLEWARE_GRACE = 0.25
# All that the rules look at in a first request: its method, scheme, authority and headers, whether
# it opens a WebSocket, and whether its response will be decoded.
_Head = tuple[str, str, str, tuple[tuple[str, str], ...], bool, bool]
# While the caller's middlewares have a redirected request: its URL, and the hop that led to it.
_REDIRECTED_TO: ContextVar[tuple[URL, Hop] | None] = ContextVar("redirected_to", default=None)


class SessionRules:
    """What the chains of one session share."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.chain = ChainRules(settings)
        self.route = CachingRoute(settings)
        self.on_decision: OnDecision | None = settings.get("on_decision")
        # A session sends the same head again and again, and judging it is a fifth of a fetch.
        self.first_verdict = lru_cache(maxsize=256)(partial(_verdict, self.chain))

    def reported(self, error: Blocked) -> Blocked:
        """Tell `on_decision` of a refusal, and make it aiohttp's error too."""
        report_refusal(self.on_decision, error)
        return refusal(error)


def _verdict(
    rules: ChainRules,
    head: _Head,
    target: str = "/",
    previous: Hop | None = None,
    has_body: bool = False,
) -> tuple[Hop, list[tuple[str, str]] | None]:
    """A request's hop, and its headers if they must change."""
    method, scheme, authority, fields, is_websocket, decodes = head
    raw = [(name.encode(), value.encode(errors="surrogateescape")) for name, value in fields]
    given, handshake = raw, []
    if is_websocket:
        scheme = _HTTP_SCHEMES.get(scheme, scheme)
        handshake = [header for header in raw if header[0].lower() in _HANDSHAKE_HEADERS]
        raw = [header for header in raw if header not in handshake]
    url = split_url(scheme, authority, target)
    hop = rules.hop(Request(method, url, raw, _SOME_BODY if has_body else b""), previous, Caps())
    kept = [
        (name, decodable(value) if decodes and name.lower() == b"accept-encoding" else value)
        for name, value in hop.request.headers + handshake
    ]
    hop = hop._replace(request=hop.request._replace(headers=[]))  # a response may outlive them
    return hop, None if kept == given else _as_text(kept)


class Chain:
    """The middlewares of one call, made anew for each so that they can remember the last hop."""

    attempt: Attempt | None = None  # the latest
    authorization: str | None = None  # from the `user:password@` of the first URL
    _redirected: Hop | None = None  # the last hop that a redirect answered

    def __init__(
        self, rules: SessionRules, caps: Caps, decodes: bool, options: Mapping[str, Any]
    ) -> None:
        self._rules, self._caps, self._decodes = rules, caps, decodes
        self._follows = options.get("allow_redirects", True)
        # How ws_connect calls. Headers alone cannot say so, as the URL's author may choose them.
        self._is_websocket = options.get("read_until_eof") is False and (
            hdrs.SEC_WEBSOCKET_KEY in (options.get("headers") or ())
        )
        seconds = caps.budget_seconds
        self._deadline = inf if seconds is None else monotonic() + seconds

    async def outermost(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Hold the caller's middlewares to the deadline, and count a redirect that they gave.

        One that retries may sleep for as long as a server tells it to. A cache's redirect, unseen,
        would make the next request a first one, which is sent the credentials.
        """
        theirs = request.url
        previous = self._previous(theirs)
        left = self._deadline - monotonic() + _MIDDLEWARE_GRACE
        token = _REDIRECTED_TO.set((theirs, previous) if previous else _REDIRECTED_TO.get())
        try:
            async with asyncio.timeout(None if left == inf else left) as timer:
                response = await send(request)
        except TimeoutError:
            if not timer.expired():
                raise
            error = Budget(self._caps, _origin_of(theirs)).past_deadline(Phase.RECEIVE)
            raise self._rules.reported(error) from None
        finally:
            _REDIRECTED_TO.reset(token)
        if response.status in REDIRECT_STATUSES and self._redirected is previous:
            try:
                unseen = Request("GET", _origin_of(theirs), [])
                self._redirected = hop = self._rules.chain.hop(unseen, previous, self._caps)
            except Blocked as error:
                raise self._rules.reported(error) from None
            hop.budget.deadline = self._deadline
        return response

    async def innermost(
        self, request: Any, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Judge a request as it will be sent, send it, and bound its response."""
        try:
            self.attempt = request.safefetch_attempt = attempt = self._checked(request)
        except Blocked as error:
            raise self._rules.reported(error) from None
        try:
            if not request.proxy and attempt.route.upstreams is None:
                response = await send(request)
            else:
                response = await self._send_by_proxy(request, send, attempt)
        except Exception as error:
            attempt.fail(error)
        self._take(response, attempt)
        return response

    def _previous(self, url: URL) -> Hop | None:
        """The hop that led to a request, if any did.

        A middleware may send a redirected request again as a new call of the session. That keeps
        its place in the chain, or it would be a first request and be sent the credentials.
        """
        if self._redirected is None and (outer := _REDIRECTED_TO.get()) is not None:
            target, hop = outer
            if (url.origin(), url.path) == (target.origin(), target.path):
                self._redirected = hop._replace(budget=Budget(self._caps, hop.request.url))
                self._redirected.budget.deadline = self._deadline
        return self._redirected

    def _checked(self, request: aiohttp.ClientRequest) -> Attempt:
        """Apply the rules, and leave the request with the headers that they let through.

        The policy is left to `dial`: the pool is this session's alone, so a kept connection to a
        host and port has passed it.
        """
        rules, theirs, headers = self._rules, request.url, request.headers
        if self.authorization is not None:
            headers.setdefault(hdrs.AUTHORIZATION, self.authorization)
        head = (
            request.method,
            theirs.scheme,
            theirs.raw_authority,
            tuple(headers.items()),
            self._is_websocket,
            self._decodes,
        )
        if (previous := self._previous(theirs)) is None:
            hop, kept = rules.first_verdict(head)
        else:
            has_body = bool(request.body and request.body.size != 0)
            hop, kept = _verdict(rules.chain, head, theirs.raw_path_qs, previous, has_body)
        attempt = Attempt(
            hop, theirs, self._caps, self._deadline, rules.route, rules.on_decision, self._follows
        )
        if hop.has_left:
            # aiohttp keeps connections apart by this name, and one that has shown a client
            # certificate must not carry a chain that has left its first origin.
            request.server_hostname = hop.request.url.name
        elif request.server_hostname is not None:
            url = attempt.hop.request.url
            if request.server_hostname not in (url.name, url.host):
                why = "its server_hostname names another host than its URL."
                raise url.refusal(Reason.UNSAFE_REQUEST, why)
            request.server_hostname = None
        if monotonic() >= self._deadline:
            raise attempt.hop.budget.past_deadline(Phase.POOL)
        if kept is not None:
            headers.clear()
            headers.extend(kept)
        return attempt

    async def _send_by_proxy(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType, attempt: Attempt
    ) -> aiohttp.ClientResponse:
        """`dial` makes the tunnel, so aiohttp is told of a proxy only to write it a whole URL."""
        url, route, token = attempt.hop.request.url, self._rules.route, ""
        given = request.url, request.headers, request.proxy, request.proxy_headers
        own_proxy = None
        if request.proxy and route.upstreams is None:
            own_proxy = proxy_setting(request.proxy, request.proxy_auth, request.proxy_headers)
            attempt.route = route = route.through(parse_upstreams(own_proxy, resolves=False))
        request.proxy = None
        # With no proxy these are never sent, but they still keep connections apart.
        label = repr([(each.url, each.headers) for each in [route.upstream_for(url)] if each])
        request.proxy_headers = CIMultiDict(upstream=label) if own_proxy else None
        if not self._is_websocket and (forwarder := route.forwarder_for(url)):
            token = os.urandom(16).hex()
            request.proxy = URL(forwarder.url.origin)
            request.url = URL(url.origin + url.target, encoded=True)
            request.headers = request.headers.copy()
            request.headers.extend(_as_text(forwarding_headers(forwarder, token)))
        try:
            response = await send(request)
        finally:
            request.url, request.headers, request.proxy, request.proxy_headers = given
        if token:
            try:
                check_forwarded(url, response.status, list(response.raw_headers), token)
            except httpx.TransportError as error:
                response.close()
                if isinstance(error, Blocked):
                    raise
                raise connect_error(error, request) from error
        return response

    def _take(self, response: Any, attempt: Attempt) -> None:
        """Note a response's place in the chain, and put its body under the budgets."""
        status, headers, body = response.status, response.headers, response.content
        if is_redirect := status in REDIRECT_STATUSES:
            self._redirected = attempt.hop
        elif status == 101 and not self._is_websocket:
            response.close()
            why = "The server switched protocols, which nothing asked for"
            raise aiohttp.ClientResponseError(response.request_info, (), status=101, message=why)
        if hdrs.SET_COOKIE in headers:
            self._note_cookies(response, attempt.hop)
        response.address, response.stripped_headers = attempt.address, attempt.verdict.stripped
        coded = self._decodes and hdrs.CONTENT_ENCODING in headers
        codings = content_codings(_joined(headers.getall(hdrs.CONTENT_ENCODING))) if coded else []
        is_whole, size = body.is_eof() and attempt.refusal is None, body.total_bytes
        if is_whole and not (codings and size) and attempt.spend(size, is_redirect):
            return  # all here, and nothing to decode
        response.content = BudgetedBody(response, attempt, codings)

    def _note_cookies(self, response: aiohttp.ClientResponse, hop: Hop) -> None:
        """aiohttp's jar bounds all of a cookie but the path that it takes from the URL."""
        if len(response.url.raw_path) > MAX_COOKIE_BYTES:
            response.cookies = SimpleCookie()
        else:
            self._rules.chain.note_cookies(hop, list(response.raw_headers))


def proxy_setting(proxy: str | URL, auth: Any, headers: Any = None) -> httpx.Proxy:
    """aiohttp's three proxy arguments as our one. It adds the session's headers to `headers`."""
    meant = [each for each in (headers or {}).items() if each[0].lower().startswith("proxy-")]
    if auth is not None:
        meant.append(("Proxy-Authorization", auth.encode()))
    return httpx.Proxy(str(proxy), headers=meant)


def _origin_of(url: URL) -> Url:
    return split_url(_HTTP_SCHEMES.get(url.scheme, url.scheme), url.raw_authority, "/")


def _as_text(headers: RawHeaders) -> list[tuple[str, str]]:
    return [(name.decode(), value.decode(errors="surrogateescape")) for name, value in headers]


def _joined(values: list[str]) -> bytes:
    return ",".join(values).encode(errors="surrogateescape")
