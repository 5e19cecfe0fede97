"""The response that a fetch returns."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import Any

import httpx

from safefetch.client.exchange import Exchange
from safefetch.errors import pickled_as
from safefetch.fetch.charsets import WebCharsets
from safefetch.http1.responses import ResponseHead
from safefetch.net.runtimes import run_blocking
from safefetch.rules.chain import Hop, Request
from safefetch.rules.cookies import ChainJar
from safefetch.rules.headers import held_back_hint

_CONSUMED = httpx.ByteStream(b"")


class SyncBody(httpx.SyncByteStream):
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    def __iter__(self) -> Iterator[bytes]:
        while piece := run_blocking(self._exchange.read()):
            yield piece

    def close(self) -> None:
        run_blocking(self._exchange.aclose())


class AsyncBody(httpx.AsyncByteStream):
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange

    # Not a generator, which would need closing of its own.
    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if piece := await self._exchange.read():
            return piece
        raise StopAsyncIteration

    async def aclose(self) -> None:
        await self._exchange.aclose()


class _URL(httpx.URL):
    @property
    def host(self) -> str:
        try:
            return super().host
        except UnicodeError:  # httpx cannot decode an emoji host
            return self.raw_host.decode("ascii")


def as_httpx_request(request: Request) -> httpx.Request:
    stream: Any = request.body
    is_bytes = isinstance(stream, bytes)
    built = httpx.Request(
        request.method,
        _URL(request.url.origin),
        headers=request.headers,
        stream=httpx.ByteStream(stream) if is_bytes else stream,
    )
    try:
        built.url = _URL(request.url.href)
    except httpx.InvalidURL:  # httpx escapes more than a browser, and may pass its length limit
        built.url = _URL(request.url.origin)
    if is_bytes:
        built.read()
    return built


class _LazyHeaders(httpx.Headers):
    """Looks a header up in the head itself until all are needed, which is a fifth of a fetch."""

    _encoding = None

    def __init__(self, head: ResponseHead) -> None:
        self._head = head

    def __getattr__(self, name: str) -> Any:
        if name != "_list":
            raise AttributeError(name)
        self._list = [(key, key.lower(), value) for key, value in self._head.headers]
        return self._list

    def __getitem__(self, key: str) -> str:
        if "_list" in vars(self) or not self._head.lines.isascii():
            return super().__getitem__(key)
        if not (values := self._head.values(key.lower().encode())):
            raise KeyError(key)
        return b", ".join(values).decode()

    def __repr__(self) -> str:
        return repr(httpx.Headers(self))


class Response(WebCharsets, httpx.Response):
    """An `httpx.Response` that also says how it was fetched."""

    address: str | None
    """The address that served it; None when an upstream proxy resolved the name."""

    stripped_headers: tuple[str, ...]
    """The lower-case names of the caller's headers that were held back, on any hop."""

    _chain: tuple[Hop, ChainJar | None]
    _truncated = False
    # What httpx's constructor would set. Running it is a tenth of a small fetch.
    _request = next_request = None
    is_closed = is_stream_consumed = False
    default_encoding, _num_bytes_downloaded = "utf-8", 0
    stream: httpx.SyncByteStream | httpx.AsyncByteStream = _CONSUMED

    def __init__(self, exchange: Exchange, history: list[httpx.Response]) -> None:
        self.status_code, self.extensions = exchange.status, exchange.extensions
        self.history = history.copy()
        self.address = exchange.extensions["address"]
        self.stripped_headers = exchange.hop.stripped
        self._sent, self.headers = exchange.hop.request, _LazyHeaders(exchange.head)
        self._exchange: Exchange | None = exchange

    @property
    def truncated(self) -> bool:
        """Whether `truncate=True` let a part of the body stand for the whole."""
        return self._truncated if self._exchange is None else self._exchange.truncated

    @property
    def request(self) -> httpx.Request:
        """The request as it was sent. Built on demand, as that costs a tenth of a small fetch."""
        if self._request is None:
            self._request = as_httpx_request(self._sent)
        return self._request

    @request.setter
    def request(self, value: httpx.Request) -> None:
        self._request = value

    def raise_for_status(self) -> Response:
        """As in httpx, but the message shows the origin alone."""
        if self.is_success:
            return self
        phrase = httpx.codes.get_reason_phrase(self.status_code)
        message = f"{self._sent.url.shown} answered {self.status_code} {phrase}".strip() + "."
        raise status_error(message + held_back_hint(self.status_code, self.stripped_headers), self)

    def __getstate__(self) -> dict[str, Any]:
        vars(self).pop("_cookies", None)  # httpx's cache of them holds a lock
        state: dict[str, Any] = {"_request": self.request, "headers": self.headers.copy()}
        state |= {"_exchange": None, "_chain": None, "_truncated": self.truncated}
        return {**super().__getstate__(), **state, "_sent": self._sent._replace(body=b"")}


def settle(response: Response, content: bytes | None) -> Response:
    """Mark a response as over. `content` is None when its body went elsewhere."""
    exchange = response._exchange
    assert exchange is not None
    response._truncated, response._exchange = exchange.truncated, None
    response.is_closed = response.is_stream_consumed = True
    response.elapsed = timedelta(0, monotonic() - exchange.hop.budget.started)
    if content is not None:
        response._content = content
        response._num_bytes_downloaded = len(content)
    return response


@contextmanager
def streaming(response: Response) -> Iterator[None]:
    """For as long as the body is being read by someone else."""
    response.request = response.request  # built now: httpx puts it on the errors of a read
    try:
        yield
    finally:
        settle(response, None)


def status_error(message: str, response: httpx.Response) -> httpx.HTTPStatusError:
    error = httpx.HTTPStatusError(message, request=response.request, response=response)
    # httpx's own cannot be unpickled at all.
    return pickled_as(error, _unpickle_status_error, (message, response.status_code))


def _unpickle_status_error(message: str, status: int) -> httpx.HTTPStatusError:
    return status_error(message, httpx.Response(status, request=httpx.Request("GET", "/")))
