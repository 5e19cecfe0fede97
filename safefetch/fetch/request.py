"""The first request of a fetch, from the caller's arguments."""

from __future__ import annotations

from collections.abc import AsyncIterable, Iterable, Mapping
from functools import cache
from typing import Any

import httpx

from safefetch.fetch.options import Plan, UrlLike, merged
from safefetch.rules.chain import Body, Request, with_basic_auth
from safefetch.rules.decoding import decodable
from safefetch.rules.headers import RawHeaders, values_of
from safefetch.rules.url import Url, parse_url

USER_AGENT = b"safefetch/0.1"


@cache
def _default_headers() -> RawHeaders:
    return [(b"Accept", b"*/*"), (b"Accept-Encoding", decodable()), (b"User-Agent", USER_AGENT)]


def read_url(url: UrlLike) -> Url:
    if isinstance(url, bytes) or url is None:
        raise TypeError(f"the URL must be a string, not {type(url).__name__}")
    return parse_url(str(url))


def build_request(text: UrlLike, plan: Plan, options: Mapping[str, Any], is_async: bool) -> Request:
    url, headers = read_url(text), _default_headers()
    if plan.headers:
        if values_of(plan.headers, b"range"):  # part of a compressed body cannot be decoded
            headers = merged(headers, [(b"Accept-Encoding", b"identity")])
        headers = merged(headers, plan.headers)
    method = options.get("method", "GET").strip().upper()
    if options.get("params"):
        url = _with_params(url, options["params"])
    body: Body = b""
    content = {key: options[key] for key in ("content", "json", "data") if key in options}
    if content or method != "GET":
        headers, body = _encoded(method, headers, content, is_async)
    request = Request(method, url, headers, body)
    return with_basic_auth(request) if plan.send_credentials else request


def _with_params(url: Url, params: Any) -> Url:
    path, _, query = url.target.partition("?")
    query = "&".join(part for part in (query, str(httpx.QueryParams(params))) if part)
    return parse_url(f"{url.origin}{path}?{query}{url.fragment}")._replace(userinfo=url.userinfo)


def _encoded(
    method: str, headers: RawHeaders, content: Mapping[str, Any], is_async: bool
) -> tuple[RawHeaders, Body]:
    """httpx encodes the body. It is given no host, as it would parse one differently."""
    request = httpx.Request(method, "/", headers=headers, **content)
    if isinstance(request.stream, httpx.ByteStream):
        return request.headers.raw, request.content
    if not isinstance(request.stream, AsyncIterable if is_async else Iterable):
        raise TypeError(
            f"content must be bytes or {'an async' if is_async else 'a plain'} iterable"
        )
    return request.headers.raw, request.stream
