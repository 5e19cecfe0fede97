"""The response that a fetch returns."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import Any

import httpx

from safefetch.client.exchange import Exchange
from safefetch.fetch.charsets import WebCharsets
from safefetch.net.runtime import run_blocking
from safefetch.rules.chain import Request
from safefetch.rules.text import decode_text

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


class Response(WebCharsets, httpx.Response):
    """An `httpx.Response` that also says how it was fetched."""

    address: str | None
    """The address that served it; None when an upstream proxy resolved the name."""

    stripped_headers: tuple[str, ...]
    """The lower-case names of the caller's headers that were held back, on any hop."""

    def __init__(self, exchange: Exchange, history: list[httpx.Response]) -> None:
        super().__init__(
            exchange.status,
            headers=exchange.headers,
            stream=_CONSUMED,
            extensions=exchange.extensions,
            history=history,
        )
        self.address = exchange.extensions["address"]
        self.stripped_headers = exchange.hop.stripped
        self._sent = exchange.hop.request
        self._exchange: Exchange | None = exchange
        self._truncated = False

    @property
    def truncated(self) -> bool:
        """Whether `truncate=True` cut the body at `budget_bytes`."""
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

    @property
    def encoding(self) -> str | None:
        if hasattr(self, "_encoding"):
            return self._encoding
        if hasattr(self, "_content"):
            return decode_text(self.headers.get("Content-Type"), self._content)[0]
        return self.charset_encoding or "utf-8"

    @encoding.setter
    def encoding(self, value: str) -> None:
        vars(self).pop("_text", None)
        self._encoding = value

    @property
    def text(self) -> str:
        if not hasattr(self, "_text") and not hasattr(self, "_encoding"):
            self._encoding, self._text = decode_text(self.headers.get("Content-Type"), self.content)
        return super().text

    def raise_for_status(self) -> Response:
        """As in httpx, but the message shows the origin alone."""
        if self.is_success:
            return self
        phrase = httpx.codes.get_reason_phrase(self.status_code)
        message = f"{self._sent.url.shown} answered {self.status_code} {phrase}".strip() + "."
        raise status_error(message, self)

    def __getstate__(self) -> dict[str, Any]:
        state = {"_request": self.request, "_exchange": None, "_truncated": self.truncated}
        return {**super().__getstate__(), **state, "_sent": self._sent._replace(body=b"")}


def settle(response: Response, content: bytes | None) -> Response:
    """Mark a response as over. `content` is None when its body went elsewhere."""
    exchange = response._exchange
    assert exchange is not None
    response._truncated, response._exchange = exchange.truncated, None
    response.is_closed = response.is_stream_consumed = True
    response.elapsed = timedelta(seconds=monotonic() - exchange.hop.budget.started)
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
    reduced = (_unpickle_status_error, (message, response.status_code))
    vars(error)["__reduce_ex__"] = lambda _protocol: reduced
    return error


def _unpickle_status_error(message: str, status: int) -> httpx.HTTPStatusError:
    return status_error(message, httpx.Response(status, request=httpx.Request("GET", "/")))
