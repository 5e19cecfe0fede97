"""An exchange as a `requests.Response`, with a urllib3 response for its `.raw`."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from copy import copy
from io import BytesIO
from math import inf
from typing import TYPE_CHECKING, Any

import httpx

from safefetch import errors
from safefetch.adapters.cookie_jar import SetCookies
from safefetch.adapters.guard import explaining
from safefetch.adapters.requests_errors import in_the_body
from safefetch.client.exchange import Exchange
from safefetch.http1.text import declared_encoding
from safefetch.net.runtimes import run_blocking
from safefetch.rules.headers import RawHeaders

with errors.needs_extra("requests"):
    import requests
    import urllib3
    from requests.cookies import extract_cookies_to_jar
    from requests.structures import CaseInsensitiveDict
    from requests.utils import get_encoding_from_headers


class RawResponse(urllib3.HTTPResponse):
    """`response.raw`. The body is already decoded, whatever `decode_content` says."""

    is_wanted_whole = False

    def __init__(self, exchange: Exchange, headers: RawHeaders, url: str) -> None:
        self.fields = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]
        table = urllib3.HTTPHeaderDict()
        for name, value in self.fields:
            table.add(name, value)
        version = exchange.extensions.get("http_version", b"HTTP/1.1").decode("latin-1")
        super().__init__(
            headers=table,
            status=exchange.status,
            version=10 if version == "HTTP/1.0" else 11,
            reason=exchange.extensions.get("reason_phrase", b"").decode("latin-1"),
            preload_content=False,
            decode_content=False,
            request_method=exchange.hop.request.method,
            request_url=url,
        )
        self.version_string = version
        self.extensions = exchange.extensions
        self._exchange: Exchange | None = exchange
        self._piece, self._offset, self._given = b"", 0, 0
        self._failure: httpx.RequestError | None = None
        if lines := table.getlist("set-cookie"):  # requests takes cookies from here alone
            path = exchange.hop.request.url.target.partition("?")[0]
            self._original_response = SetCookies(path, lines)  # type: ignore[assignment]

    def read1(self, amt: int | None = None, decode_content: bool | None = None) -> bytes:
        """What has arrived, up to `amt` bytes. It waits only when nothing has."""
        if amt == 0:
            return b""
        if self._offset >= len(self._piece):
            self._piece, self._offset = self._next_piece(), 0
        start = self._offset
        data = self._piece[start : None if amt is None or amt < 0 else start + amt]
        self._offset += len(data)
        self._given += len(data)
        return data

    def read(
        self,
        amt: int | None = None,
        decode_content: bool | None = None,
        cache_content: bool = False,
    ) -> bytes:
        """`amt` bytes, or the rest of the body."""
        data = self.read1(amt)
        wanted = inf if amt is None or amt < 0 else amt
        if not data or len(data) == wanted:
            return data
        with BytesIO() as whole:  # closed, so that a kept error holds no body
            while data:
                wanted -= whole.write(data)
                data = self.read1(None if wanted == inf else int(wanted))
            return whole.getvalue()

    def stream(
        self, amt: int | None = 2**16, decode_content: bool | None = None
    ) -> Generator[bytes]:
        """As in urllib3, a body that is sent in chunks is handed on as they come."""
        read = self.read1 if self.chunked or self.is_wanted_whole else self.read
        amt = None if self.is_wanted_whole else amt
        while data := read(amt):
            yield data

    @property
    def data(self) -> bytes:
        self._body = self._body or self.read()
        return self._body  # type: ignore[return-value]

    @property
    def closed(self) -> bool:
        if not self.auto_close:
            return super().closed
        return self.isclosed()

    def isclosed(self) -> bool:
        return self._exchange is None and self._offset >= len(self._piece)

    def tell(self) -> int:
        return self._given

    def release_conn(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange is not None:
            run_blocking(exchange.aclose())

    drain_conn = release_conn

    def close(self) -> None:
        self._piece = b""
        self.release_conn()
        super().close()

    def _next_piece(self) -> bytes:
        if self._failure is not None:  # a body that was cut off must never seem to have ended
            raise in_the_body(self._failure) from self._failure
        if self._exchange is None:
            return b""
        try:
            piece = run_blocking(self._exchange.read())
        except httpx.RequestError as error:
            self._exchange, self._failure = None, copy(error)  # which has no traceback
            cause = error.__cause__ if isinstance(error, errors.Blocked) else error
            raise in_the_body(error) from cause
        if not piece:
            self._exchange = None
        return piece


class Response(requests.Response):
    """A `requests.Response` that also says how it was fetched."""

    __attrs__ = [*requests.Response.__attrs__, "address", "stripped_headers"]  # noqa: RUF012

    address: str | None
    """The address that served it; None when an upstream proxy resolved the name."""

    stripped_headers: tuple[str, ...]
    """The lower-case names of the caller's headers that were held back, on any hop."""

    def __init__(self, request: requests.PreparedRequest, raw: RawResponse) -> None:
        super().__init__()
        self.status_code, self.reason = raw.status, raw.reason or ""
        has_repeats = len(raw.headers) < len(raw.fields)
        for name, value in raw.headers.itermerged() if has_repeats else raw.fields:
            self.headers[name] = value
        self.encoding = _web_encoding(self.headers)
        self.raw, self.request, self.url = raw, request, request.url or ""
        self.address = raw.extensions["address"]
        self.stripped_headers = raw.extensions["stripped_headers"]
        extract_cookies_to_jar(self.cookies, request, raw)

    if not TYPE_CHECKING:  # so that callers keep requests' own overloads

        def iter_content(self, chunk_size=1, decode_unicode=False):
            """As in requests."""
            return _with_causes(super().iter_content(chunk_size, decode_unicode))

    @property
    def content(self) -> bytes:
        """The body. requests would copy it 10 kB at a time."""
        if isinstance(self.raw, RawResponse):
            self.raw.is_wanted_whole = True
        return super().content

    def raise_for_status(self) -> None:
        """As in requests, and a 401 or 403 names the credentials that were held back."""
        with explaining(self.status_code, self.stripped_headers):
            super().raise_for_status()


def _with_causes(pieces: Iterator[Any]) -> Iterator[Any]:
    """requests wraps urllib3's error, and would lose what `is_retryable` and `phase_of` read."""
    try:
        yield from pieces
    except requests.RequestException as error:
        if isinstance(cause := error.__context__, urllib3.exceptions.HTTPError):
            error.__cause__ = cause
            vars(error).update(phase=errors.Phase.RECEIVE, permanent=not errors.is_retryable(cause))
        raise


def _web_encoding(headers: CaseInsensitiveDict[str]) -> str | None:
    """As requests finds it, but a server cannot name any Python codec, such as punycode."""
    encoding = get_encoding_from_headers(headers)
    if encoding is None or encoding.lower() in ("utf-8", "iso-8859-1"):
        return encoding
    if (known := declared_encoding(headers["content-type"])) is not None:
        return encoding if _is_codec(encoding) else known
    media_type = headers["content-type"].partition(";")[0]
    return get_encoding_from_headers(CaseInsensitiveDict({"content-type": media_type}))


def _is_codec(name: str) -> bool:
    try:
        b"a".decode(name, "replace")
    except (LookupError, ValueError):
        return False
    return True
