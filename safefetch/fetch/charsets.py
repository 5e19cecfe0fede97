"""Text from a response of either httpx family, without the server choosing a Python codec."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, ClassVar

import httpx

from safefetch.errors import failure
from safefetch.rules.text import declared_encoding

if TYPE_CHECKING:
    _Response = httpx.Response
else:
    _Response = object


class WebCharsets(_Response):
    _decoding_error: ClassVar[type[Exception]] = httpx.DecodingError

    @property
    def charset_encoding(self) -> str | None:
        return declared_encoding(self.headers.get("Content-Type"))

    @property
    def text(self) -> str:
        encoding = self.encoding
        if not hasattr(self, "_text") and encoding and encoding == self.charset_encoding:
            from w3lib.encoding import to_unicode

            self._text = to_unicode(self.content, encoding)
        return super().text

    # Python's incremental ISO-2022-JP decoder can fail even when told to replace bad input.

    def iter_text(self, chunk_size: int | None = None) -> Iterator[str]:
        try:
            yield from super().iter_text(chunk_size)
        except UnicodeError as error:
            raise self._undecodable() from error

    async def aiter_text(self, chunk_size: int | None = None) -> AsyncIterator[str]:
        try:
            async for text in super().aiter_text(chunk_size):
                yield text
        except UnicodeError as error:
            raise self._undecodable() from error

    def _undecodable(self) -> Exception:
        return failure(self._decoding_error, f"The body is not valid {self.encoding}.")
