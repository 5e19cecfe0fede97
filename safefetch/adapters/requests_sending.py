"""One prepared request through the engine: its place in the chain, its body and its retries."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx

from safefetch import errors
from safefetch.adapters.call_stacks import callers_named
from safefetch.adapters.redirects import ChainRules, Link, uncacheable
from safefetch.adapters.requests_errors import for_retry
from safefetch.adapters.requests_response import RawResponse
from safefetch.adapters.urls import split_url
from safefetch.client.engine import Engine
from safefetch.client.patches import Patches
from safefetch.errors import Blocked, is_retryable
from safefetch.net.runtimes import BLOCKING, run_blocking
from safefetch.rules.budget import Caps
from safefetch.rules.chain import Body, Hop, Request, is_redirect, redirected, stream_is_spent
from safefetch.rules.headers import RawHeaders
from safefetch.rules.url import Url

with errors.needs_extra("requests"):
    from requests import PreparedRequest
    from requests.structures import CaseInsensitiveDict
    from urllib3 import HTTPConnectionPool, Retry, Timeout
    from urllib3.exceptions import HTTPError, InvalidHeader, MaxRetryError
    from urllib3.util import SKIP_HEADER

_UPLOAD_PIECE = 64 * 1024
_RECORDER = Patches(httpx, is_decoded=True)  # as vcrpy's cassettes of requests are


class _LinkedHeaders(CaseInsensitiveDict[Any]):
    """A request's headers, which carry its `Link` into the copy that a redirect is built from."""

    def __init__(self, headers: Mapping[str, Any], link: Link) -> None:
        super().__init__(headers)
        self.link = link

    def copy(self) -> _LinkedHeaders:
        return _LinkedHeaders(self, self.link)

    def __reduce__(self) -> tuple[Any, ...]:
        return CaseInsensitiveDict, (dict(self),)


class Sender:
    """Stands where `HTTPAdapter.send` expects a urllib3 pool, for one request."""

    def __init__(self, rules: ChainRules, engine: Engine, request: PreparedRequest) -> None:
        self._rules, self._engine, self._request = rules, engine, request
        body: Any = request.body
        self._can_repeat = body is None or isinstance(body, bytes | str | bytearray | memoryview)
        self._rewind: Callable[[], object] = lambda: None
        if not self._can_repeat:
            with suppress(AttributeError, OSError):  # a generator or a pipe is read only once
                self._rewind, self._can_repeat = partial(body.seek, body.tell()), True

    def urlopen(self, *, url: str, retries: Retry, timeout: Timeout, **_: Any) -> RawResponse:
        """Send the request, again if `retries` says so. `url` is its path and query."""
        request = self._request
        method, timeouts = request.method or "GET", _timeouts(timeout)
        caps = self._rules.caps_for(max(filter(None, timeouts.values()), default=None), {})
        previous = self._previous_hop(caps)
        while True:
            try:
                raw = self._send(url, previous, caps, timeouts)
            except httpx.RequestError as error:
                if isinstance(error, Blocked) or not (is_retryable(error) and self._can_repeat):
                    raise
                try:
                    retries = retries.increment(method, url, error=for_retry(error))
                except HTTPError:
                    raise error from error.__cause__
                retries.sleep()
            else:
                raw.retries = retries
                if not (self._can_repeat and _is_worth_retrying(retries, method, raw, caps)):
                    return raw
                try:
                    retries = retries.increment(method, url, response=raw)
                except MaxRetryError:
                    if not retries.raise_on_status:
                        return raw
                    raw.close()
                    raise
                raw.close()
                retries.sleep(raw)
            self._rewind()

    def _send(
        self, target: str, previous: Hop | None, caps: Caps, timeouts: Mapping[str, float | None]
    ) -> RawResponse:
        request, rules = self._request, self._rules
        hop = rules.hop(_read(request, target), previous, caps)
        if previous is not None:
            if not self._can_repeat:  # requests would send what is left of it, which is nothing
                raise stream_is_spent(hop.request.url)
            request.headers = _LinkedHeaders(request.headers, Link(request, previous))
        send = _RECORDER.send if _is_being_recorded() else Engine.send
        exchange = run_blocking(send(self._engine, hop, BLOCKING, {"timeout": timeouts}))
        headers = exchange.headers
        rules.note_cookies(hop, headers)
        if is_redirect(exchange.status, headers):
            request.headers = _LinkedHeaders(request.headers, Link(request, previous, hop))
            headers = uncacheable(hop, _redirect_target(hop, headers), headers)
        return RawResponse(exchange, headers, target)

    def _previous_hop(self, caps: Caps) -> Hop | None:
        """The link alone misses a hop that a cache answered, and one that an auth hook sent as a
        copy. The session's loop has both; its variables are private, so either may be absent."""
        request = self._request
        link: Link | None = getattr(request.headers, "link", None)
        history: list[Any] = []
        for names in callers_named("resolve_redirects"):
            if getattr(names.get("req"), "url", None) == request.url:  # and not a hook's own call
                history = names.get("hist", [])
                break
        if history and not (link and link.is_for(request)):
            last = history[-1].request
            if last.hooks is request.hooks:  # copies share them; a cached request is another's
                link = getattr(last.headers, "link", link)
        earlier = [(response.request, _read_url(response.url, "/")) for response in history]
        return self._rules.previous_hop(request, link, earlier, caps)


def _is_being_recorded() -> bool:
    """vcrpy replaces urllib3's connections, which we never use, but it patches httpx as well."""
    return HTTPConnectionPool.ConnectionCls.__module__ != "urllib3.connection"


def _is_worth_retrying(retries: Retry, method: str, raw: RawResponse, caps: Caps) -> bool:
    if not retries.is_retry(method, raw.status, "Retry-After" in raw.headers):
        return False
    try:  # the server chooses this wait, so the deadline must cover it
        wait = retries.get_retry_after(raw) if retries.respect_retry_after_header else None
    except (InvalidHeader, ValueError, OverflowError):
        return False
    return not wait or caps.budget_seconds is None or wait <= caps.budget_seconds


def _timeouts(timeout: Timeout) -> dict[str, float | None]:
    if timeout.total is not None:  # urllib3 counts the total from here
        (timeout := timeout.clone()).start_connect()
    connect, read = (
        value if isinstance(value, int | float) else None
        for value in (timeout.connect_timeout, timeout.read_timeout)
    )
    return {"connect": connect, "pool": connect, "read": read, "write": read}


def _read_url(text: str, target: str) -> Url:
    parts = urlsplit(text)
    return split_url(parts.scheme, parts.netloc.rpartition("@")[2], target)


def _read(request: PreparedRequest, target: str) -> Request:
    given, body = request.headers, _body(request.body)
    headers = [(_latin1(key), _latin1(text)) for key, text in given.items() if text != SKIP_HEADER]
    is_framed = "Content-Length" in given or "Transfer-Encoding" in given
    if request.body is not None and not is_framed:
        headers.append((b"Transfer-Encoding", b"chunked"))
    return Request(request.method or "GET", _read_url(request.url or "", target), headers, body)


def _latin1(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else str(text).encode("latin-1")


def _body(body: Any) -> Body:
    """requests takes text, anything like bytes, a file, or an iterable of pieces."""
    if body is None or isinstance(body, str):
        return (body or "").encode()
    if hasattr(body, "read"):
        return _pieces(iter(partial(body.read, _UPLOAD_PIECE), None), ends_when_empty=True)
    try:
        return body if isinstance(body, bytes) else memoryview(body).tobytes()
    except TypeError:
        return _pieces(iter(body), ends_when_empty=False)


def _pieces(source: Iterator[Any], *, ends_when_empty: bool) -> Iterator[bytes]:
    for piece in source:
        if piece:
            yield piece.encode() if isinstance(piece, str) else bytes(piece)
        elif ends_when_empty:
            return


def _redirect_target(hop: Hop, headers: RawHeaders) -> Url | None:
    try:
        return redirected(Request("GET", hop.request.url, []), 302, headers).url
    except Blocked:
        return None
