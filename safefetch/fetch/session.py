"""The redirect loop, written once for the blocking and the async interfaces."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import httpx

from safefetch.client.engine import Engine
from safefetch.client.exchange import Exchange
from safefetch.client.pool import Pool
from safefetch.errors import Blocked
from safefetch.fetch.download import FilePath, Progress, replacing, save
from safefetch.fetch.options import Plan, RequestOptions, UrlLike, check_names, route_from
from safefetch.fetch.request import build_request
from safefetch.fetch.response import Response, as_httpx_request, settle
from safefetch.net.runtime import Runtime
from safefetch.rules.chain import first_hop, is_redirect, later_hop, redirected, with_cookies
from safefetch.rules.content_types import check_content_type
from safefetch.rules.cookies import ChainJar
from safefetch.rules.decision import report_refusal
from safefetch.rules.headers import values_of

Options = Mapping[str, Any]
_DEFAULT_PLAN = Plan()


class Session:
    def __init__(self, pool: Pool, settings: Options) -> None:
        self._plan = _DEFAULT_PLAN.overridden(settings) if settings else _DEFAULT_PLAN
        self.engine = Engine(route_from(settings), pool, settings.get("on_decision"))

    def plan_for(self, options: Options) -> Plan:
        if not options:
            return self._plan
        check_names(options, RequestOptions)
        return self._plan.overridden(options)

    async def fetch(self, url: UrlLike, options: Options, runtime: Runtime) -> Response:
        response, exchange = await self.open(url, options, runtime)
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
        self, url: UrlLike, options: Options, runtime: Runtime
    ) -> tuple[Response, Exchange]:
        """Follow the chain to its last response, and leave that one's body unread."""
        plan = self.plan_for(options)
        credentials = plan.send_credentials
        history: list[httpx.Response] = []
        hop = exchange = jar = None
        try:
            request = build_request(url, plan, options, runtime.is_async)
            hop = first_hop(request, plan.caps, send_credentials=credentials)
            while True:
                sent = hop if jar is None else with_cookies(hop, jar)
                exchange = await self.engine.send(sent, runtime, truncate=plan.truncate)
                status, headers = exchange.status, exchange.headers
                if not (plan.follow_redirects and is_redirect(status, headers)):
                    break
                await exchange.aclose()
                history.append(settle(Response(exchange, history), b""))
                if set_cookies := values_of(headers, b"set-cookie"):
                    jar = jar or ChainJar()
                    jar.store(hop.request.url, set_cookies)
                request = redirected(hop.request, status, headers)
                hop = later_hop(hop, request, send_credentials=credentials)
            if plan.content_types is not None and status not in (204, 304):
                check_content_type(plan.content_types, hop.request.url, status, headers)
        except httpx.RequestError as error:
            if exchange is not None:
                await exchange.aclose()
            error.request = as_httpx_request(hop.request) if hop else httpx.Request("GET", "/")
            if isinstance(error, Blocked):
                report_refusal(self.engine.on_decision, error)
            raise
        return Response(exchange, history), exchange
