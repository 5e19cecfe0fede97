"""The response that the transports return, apart from whether it is httpx's or httpx2's.

Once the engine is fast, most of a small fetch is spent in the client's own `Headers` and in its
layers of decoding and chunking, which have nothing to do here. These mixins go round both, and
set the private fields that httpx itself would. The differential tests hold them to its results.
"""

from __future__ import annotations

from io import BytesIO
from typing import Any, ClassVar, Self

from safefetch.adapters.guard import explaining
from safefetch.client.exchange import Exchange
from safefetch.fetch.charsets import WebCharsets
from safefetch.rules.headers import RawHeaders


class CheckedHeaders:
    """Mixed into each family's `Headers`, for names and values that the codec has checked."""

    _list: list[tuple[bytes, bytes, bytes]]
    _encoding: str | None
    encoding: Any

    @classmethod
    def of(cls, headers: RawHeaders, is_ascii: bool) -> Any:
        made = cls.__new__(cls)
        made._list = [(name, name.lower(), value) for name, value in headers]
        made._encoding = "ascii" if is_ascii else None
        return made

    def multi_items(self) -> list[tuple[str, str]]:
        """A stock client calls this twice for each response, in search of cookies."""
        encoding = self.encoding
        return [(name.decode(encoding), value.decode(encoding)) for _, name, value in self._list]


class TransportResponse(WebCharsets):
    """Mixed into each family's `Response`."""

    _headers_class: ClassVar[type[CheckedHeaders]]
    _request_error: ClassVar[Any]
    _may_be_coded = True

    @classmethod
    def of(cls, exchange: Exchange, headers: RawHeaders, stream: Any) -> Self:
        response = cls(exchange.status, stream=stream)
        response.headers = cls._headers_class.of(headers, exchange.head.lines.isascii())
        response.extensions = exchange.extensions
        response._may_be_coded = b"\ncontent-encoding:" in exchange.head.lower_lines
        return response

    def read(self) -> bytes:
        """Read and return the response content."""
        stream: Any = self.stream
        if not self._claim_stream(hasattr(stream, "__iter__")):
            return super().read()
        try:
            with BytesIO() as body:
                body.writelines(stream)
                return self._keep(body)
        except self._request_error as error:
            error.request = self._request
            raise
        finally:
            self.close()

    async def aread(self) -> bytes:
        """Read and return the response content."""
        stream: Any = self.stream
        if not self._claim_stream(hasattr(stream, "__aiter__")):
            return await super().aread()
        try:
            with BytesIO() as body:
                async for piece in stream:
                    body.write(piece)
                return self._keep(body)
        except self._request_error as error:
            error.request = self._request
            raise
        finally:
            await self.aclose()

    def raise_for_status(self) -> Self:
        """As in httpx, and a 401 or 403 names the credentials that were held back."""
        with explaining(self.status_code, self.extensions.get("stripped_headers", ())):
            super().raise_for_status()
        return self

    def _claim_stream(self, is_right_kind: bool) -> bool:
        """False for every case that is not a first, plain read, which httpx then handles."""
        if self.is_stream_consumed or self.is_closed or self._may_be_coded or not is_right_kind:
            return False
        self.is_stream_consumed = True
        return True

    def _keep(self, body: BytesIO) -> bytes:
        self._content, self._num_bytes_downloaded = body.getvalue(), body.tell()
        return self._content
