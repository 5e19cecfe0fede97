"""The transports and clients for httpx2, on the same engine."""

from __future__ import annotations

from collections.abc import Iterator

import httpx

from safefetch import errors
from safefetch.adapters.httpx_clients import BoundedCookies, GuardedClient
from safefetch.adapters.httpx_response import CheckedHeaders, TransportResponse
from safefetch.adapters.httpx_transports import AsyncTransport, Family, SyncTransport
from safefetch.client.patches import Patches
from safefetch.fetch.response import AsyncBody, SyncBody

with errors.needs_extra("httpx2"):
    import httpx2

__all__ = ["AsyncClient", "AsyncSafeTransport", "Client", "SafeTransport"]


class Blocked(errors.Blocked, httpx2.TransportError):  # type: ignore[misc]
    """A `safefetch.Blocked` that is also httpx2's error."""


class BudgetExceeded(errors.BudgetExceeded, Blocked):  # type: ignore[misc]
    pass


class DeadlineExceeded(errors.DeadlineExceeded, BudgetExceeded, httpx2.TimeoutException):  # type: ignore[misc]
    pass


_REFUSALS: dict[type[Exception], type[errors.Blocked]] = {
    errors.Blocked: Blocked,
    errors.BudgetExceeded: BudgetExceeded,
    errors.DeadlineExceeded: DeadlineExceeded,
}


def _translated(error: httpx.RequestError) -> Exception:
    if type(error) in _REFUSALS:
        return _REFUSALS[type(error)](*error.__reduce__()[1])
    kind: type[Exception] = getattr(httpx2, type(error).__name__, httpx2.TransportError)
    return errors.restated(kind, error)


class Headers(CheckedHeaders, httpx2.Headers):
    """A response's headers."""


class Response(TransportResponse, httpx2.Response):  # type: ignore[misc]
    """What the transports return."""

    _headers_class, _request_error = Headers, httpx2.RequestError


class _SyncBody(SyncBody, httpx2.SyncByteStream):
    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from super().__iter__()
        except httpx.RequestError as error:
            raise _translated(error) from error.__cause__


class _AsyncBody(AsyncBody, httpx2.AsyncByteStream):
    async def __anext__(self) -> bytes:
        try:
            return await super().__anext__()
        except httpx.RequestError as error:
            raise _translated(error) from error.__cause__


_FAMILY = Family(Patches(httpx2), Response, _SyncBody, _AsyncBody, _translated)


class SafeTransport(SyncTransport, httpx2.BaseTransport):
    """Guards an `httpx2.Client` that is given no `proxy=` or `mounts=` of its own."""

    _family = _FAMILY


class AsyncSafeTransport(AsyncTransport, httpx2.AsyncBaseTransport):
    """Guards an `httpx2.AsyncClient` that is given no `proxy=` or `mounts=` of its own."""

    _family = _FAMILY


class _Cookies(BoundedCookies, httpx2.Cookies):
    pass


class Client(GuardedClient, httpx2.Client):
    """An `httpx2.Client` on a `SafeTransport`. It takes the options of both."""

    _transport_class, _cookies_class = SafeTransport, _Cookies


class AsyncClient(GuardedClient, httpx2.AsyncClient):
    """An `httpx2.AsyncClient` on an `AsyncSafeTransport`. It takes the options of both."""

    _transport_class, _cookies_class = AsyncSafeTransport, _Cookies
