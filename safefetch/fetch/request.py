"""The first request of a fetch, from the caller's arguments."""

from __future__ import annotations

from collections.abc import AsyncIterable, Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple, Self

import httpx

from safefetch import __version__
from safefetch.http1.decoding import decodable
from safefetch.rules.budget import Caps
from safefetch.rules.chain import Body, Request, with_basic_auth
from safefetch.rules.content_types import parse_content_types
from safefetch.rules.headers import RawHeaders, values_of
from safefetch.rules.url import Url, parse_url
from safefetch.settings import UrlLike, caps_from

USER_AGENT = f"safefetch/{__version__}".encode()
_MAX_HELD_FORM_BYTES = 10_000_000  # held so that a 307 can send it again; larger ones are streamed
_BODY_OPTIONS = ("content", "json", "data", "files")


class Plan(NamedTuple):
    """How to fetch, apart from the URL and the body."""

    caps: Caps = Caps()
    send_credentials: bool = False
    headers: RawHeaders = []  # noqa: RUF012 (never changed in place)
    auth: httpx.Auth | None = None
    follow_redirects: bool = True
    content_types: frozenset[str] | None = None
    truncate: bool = False

    def overridden(self, options: Mapping[str, Any]) -> Self:
        changes = {name: value for name, value in options.items() if name in self._fields}
        if not changes and options.keys().isdisjoint(Caps._fields):
            return self
        changes["caps"] = caps_from(options, self.caps)
        if changes.get("content_types") is not None:
            changes["content_types"] = parse_content_types(changes["content_types"])
        if isinstance(changes.get("auth"), tuple | list):
            changes["auth"] = httpx.BasicAuth(*changes["auth"])
        elif not isinstance(changes.get("auth"), httpx.Auth | None):
            raise TypeError("auth must be (user, password) or an httpx.Auth")
        if "headers" in changes:
            given = httpx.Headers(changes["headers"], encoding="utf-8").raw
            trimmed = [(name.strip(), value.strip()) for name, value in given]
            changes["headers"] = merged(self.headers, trimmed)
        return self._replace(**changes)


def merged(defaults: RawHeaders, given: RawHeaders) -> RawHeaders:
    replaced = {name.lower() for name, _ in given}
    return [header for header in defaults if header[0].lower() not in replaced] + given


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
    if not options and not url.userinfo:
        return Request("GET", url, headers, b"")
    content = {key: options[key] for key in _BODY_OPTIONS if options.get(key) is not None}
    method = (options.get("method") or ("POST" if content else "GET")).strip().upper()
    if options.get("params"):
        url = _with_params(url, options["params"])
    body: Body = b""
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
    size = int(request.headers.get("Content-Length", -1)) if "files" in content else -1
    if isinstance(request.stream, httpx.ByteStream) or 0 <= size <= _MAX_HELD_FORM_BYTES:
        return request.headers.raw, request.read()
    if not isinstance(request.stream, AsyncIterable if is_async else Iterable):
        raise TypeError(
            f"content must be bytes or {'an async' if is_async else 'a plain'} iterable"
        )
    return request.headers.raw, request.stream
