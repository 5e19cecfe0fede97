"""Step 5: the redirect loop, written once for the blocking and the async interfaces."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping
from copy import copy
from typing import Any

import httpx

from safefetch.client.engine import Engine
from safefetch.client.exchange import Exchange
from safefetch.client.patches import HTTPX
from safefetch.client.pool import Pool
from safefetch.decisions import report_refusal
from safefetch.errors import Blocked
from safefetch.fetch.download import FilePath, Progress, replacing, save
from safefetch.fetch.request import Plan, build_request
from safefetch.fetch.response import Response, as_httpx_request, settle
from safefetch.net.runtimes import Runtime
from safefetch.rules.chain import (
    REDIRECT_STATUSES,
    Hop,
    first_hop,
    is_redirect,
    later_hop,
    redirected,
    with_cookies,
)
from safefetch.rules.content_types import check_content_type
from safefetch.rules.cookies import ChainJar
from safefetch.rules.headers import RawHeaders, values_of
from safefetch.settings import RequestOptions, UrlLike, check_names

Options = Mapping[str, Any]
_DEFAULT_PLAN = Plan()


class FetchSession:
    """Settings and an engine. It keeps nothing from one fetch to the next but connections."""

    def __init__(self, pool: Pool, settings: Options) -> None:
        self._plan = _DEFAULT_PLAN.overridden(settings)
        self.engine = Engine(settings, pool)

    def plan_for(self, options: Options) -> Plan:
        if not options:
            return self._plan
        check_names(options, RequestOptions)
        return self._plan.overridden(options)

    async def fetch(
        self, url: UrlLike, options: Options, runtime: Runtime, after: Response | None = None
    ) -> Response:
        """With `after`, go on from that response as if it had been a 303 redirect to `url`."""
        response, exchange = await self.open(url, options, runtime, after)
        try:
            return settle(response, await exchange.read_all())
        except httpx.RequestError as error:
            error.request = response.request
            raise

    async def download(
        self,
        url: UrlLike,
        path: FilePath,
        progress: Progress | None,
        options: Options,
        runtime: Runtime,
    ) -> Response:
        with replacing(path) as file:
            response, exchange = await self.open(url, options, runtime)
            try:
                response.raise_for_status()
                await save(exchange, file, progress)
            except httpx.RequestError as error:
                error.request = response.request
                raise
            finally:
                await exchange.aclose()
        return settle(response, None)

    async def open(
        self, url: UrlLike, options: Options, runtime: Runtime, after: Response | None = None
    ) -> tuple[Response, Exchange]:
        """Follow the chain to its last response, and leave that one's body unread."""
        plan = self.plan_for(options)
        history: list[httpx.Response] = []
        hop = exchange = jar = None
        try:
            if after is None:
                request = build_request(url, plan, options, runtime.is_async)
                hop = first_hop(request, plan.caps, send_credentials=plan.send_credentials)
            else:
                history, (hop, jar) = [*after.history, after], after._chain
                headers = [(b"Location", str(url).encode(errors="replace")), *after.headers.raw]
                hop, jar = _follow(hop, jar, 303, headers, plan)
            while True:
                sent = hop if jar is None else with_cookies(hop, jar)
                if plan.auth is None or hop.has_left:
                    exchange = await self._send(sent, url, plan, runtime)
                else:
                    exchange = await self._send_with_auth(plan.auth, sent, url, plan, runtime)
                status = exchange.status
                may_follow = plan.follow_redirects and status in REDIRECT_STATUSES
                if not (may_follow and is_redirect(status, exchange.headers)):
                    break
                await exchange.aclose()
                history.append(settle(Response(exchange, history), b""))
                hop, jar = _follow(hop, jar, status, exchange.headers, plan)
                url = values_of(exchange.headers, b"location")[0].decode("latin-1")
            if plan.content_types is not None and status not in (204, 304):
                check_content_type(plan.content_types, hop.request.url, status, exchange.headers)
        except httpx.RequestError as error:
            if exchange is not None:
                await exchange.aclose()
            error.request = as_httpx_request(hop.request) if hop else httpx.Request("GET", "/")
            if isinstance(error, Blocked):
                report_refusal(self.engine.on_decision, error)
            raise
        response = Response(exchange, history)
        response._chain = hop, jar
        return response, exchange

    def _send(self, hop: Hop, typed: UrlLike, plan: Plan, runtime: Runtime) -> Awaitable[Exchange]:
        return HTTPX.send(self.engine, hop, runtime, truncate=plan.truncate, as_typed=typed)

    async def _send_with_auth(
        self, auth: httpx.Auth, hop: Hop, typed: UrlLike, plan: Plan, runtime: Runtime
    ) -> Exchange:
        """Run an httpx auth flow. It may change the headers, and answer a challenge."""
        request = as_httpx_request(hop.request)
        url = request.url
        # It remembers a challenge: it would answer one site's at the next, or fail on it for ever.
        if is_digest := isinstance(auth, httpx.DigestAuth):
            auth = copy(auth)
        flow: Any = (auth.async_auth_flow if runtime.is_async else auth.sync_auth_flow)(request)
        request = await anext(flow) if runtime.is_async else next(flow)
        while True:
            if request.url != url:
                raise TypeError("an auth= that changes the URL needs safefetch.Client")
            signed = hop.request._replace(headers=request.headers.raw)
            signed = first_hop(signed, plan.caps, send_credentials=True).request
            exchange = await self._send(hop._replace(request=signed), typed, plan, runtime)
            if exchange.status != 401 or not isinstance(signed.body, bytes):
                return exchange
            challenge = httpx.Response(401, headers=exchange.headers, request=request)
            try:
                request = await flow.asend(challenge) if runtime.is_async else flow.send(challenge)
            except (StopIteration, StopAsyncIteration):
                return exchange
            except (ValueError, LookupError, NotImplementedError, httpx.ProtocolError):
                if not is_digest:
                    raise
                return exchange  # a challenge that cannot be answered leaves the 401
            await exchange.aclose()
            hop = later_hop(hop, hop.request, send_credentials=plan.send_credentials)


def _follow(
    hop: Hop, jar: ChainJar | None, status: int, headers: RawHeaders, plan: Plan
) -> tuple[Hop, ChainJar | None]:
    if set_cookies := values_of(headers, b"set-cookie"):
        jar = jar or ChainJar()
        jar.store(hop.request.url, set_cookies)
    request = redirected(hop.request, status, headers)
    return later_hop(hop, request, send_credentials=plan.send_credentials), jar
