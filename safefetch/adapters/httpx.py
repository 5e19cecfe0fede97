"""The four public classes, for httpx."""

from __future__ import annotations

import httpx

from safefetch.adapters.httpx_clients import BoundedCookies, GuardedClient
from safefetch.adapters.httpx_response import CheckedHeaders, TransportResponse
from safefetch.adapters.httpx_transports import AsyncTransport, Family, SyncTransport
from safefetch.client.patches import HTTPX
from safefetch.fetch.response import AsyncBody, SyncBody


class Headers(CheckedHeaders, httpx.Headers):
    """A response's headers."""


class Response(TransportResponse, httpx.Response):
    """What the transports return."""

    _headers_class, _request_error = Headers, httpx.RequestError


_FAMILY = Family(HTTPX, Response, SyncBody, AsyncBody, lambda error: error)


class SafeTransport(SyncTransport, httpx.BaseTransport):
    """Guards an `httpx.Client` that is given no `proxy=` or `mounts=` of its own."""

    _family = _FAMILY


class AsyncSafeTransport(AsyncTransport, httpx.AsyncBaseTransport):
    """Guards an `httpx.AsyncClient` that is given no `proxy=` or `mounts=` of its own."""

    _family = _FAMILY


class _Cookies(BoundedCookies, httpx.Cookies):
    pass


class Client(GuardedClient, httpx.Client):
    """An `httpx.Client` on a `SafeTransport`. It takes the options of both."""

    _transport_class, _cookies_class = SafeTransport, _Cookies


class AsyncClient(GuardedClient, httpx.AsyncClient):
    """An `httpx.AsyncClient` on an `AsyncSafeTransport`. It takes the options of both."""

    _transport_class, _cookies_class = AsyncSafeTransport, _Cookies
