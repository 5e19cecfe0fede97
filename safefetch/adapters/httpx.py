"""The four public classes, for httpx."""

from __future__ import annotations

from typing import Any

import httpx

from safefetch.adapters.base import (
    AsyncTransport,
    Family,
    GuardedClient,
    SyncTransport,
)
from safefetch.fetch.charsets import WebCharsets
from safefetch.fetch.response import AsyncBody, SyncBody
from safefetch.rules.headers import values_of


class Response(WebCharsets, httpx.Response):
    pass


_FAMILY = Family(httpx.ByteStream, Response, SyncBody, AsyncBody, lambda error: error)


class SafeTransport(SyncTransport, httpx.BaseTransport):
    """Guards an `httpx.Client` that is given no `proxy=` or `mounts=` of its own."""

    _family = _FAMILY


class AsyncSafeTransport(AsyncTransport, httpx.AsyncBaseTransport):
    """Guards an `httpx.AsyncClient` that is given no `proxy=` or `mounts=` of its own."""

    _family = _FAMILY


class _Cookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        # httpx spends a seventh of a small request on finding that there are none.
        if values_of(response.headers.raw, b"set-cookie"):
            super().extract_cookies(response)


class _Client(GuardedClient):
    @property
    def cookies(self) -> httpx.Cookies:
        return _Cookies(self._jar)

    @cookies.setter
    def cookies(self, cookies: Any) -> None:
        self._jar = httpx.Cookies(cookies).jar

    def __init__(self, *, cookies: Any = None, **options: Any) -> None:
        super().__init__(**options)
        self.cookies = cookies


class Client(_Client, httpx.Client):
    """An `httpx.Client` on a `SafeTransport`. It takes the options of both."""

    _transport_class = SafeTransport


class AsyncClient(_Client, httpx.AsyncClient):
    """An `httpx.AsyncClient` on an `AsyncSafeTransport`. It takes the options of both."""

    _transport_class = AsyncSafeTransport
