"""Text from a response of either httpx family, without the server choosing a Python codec."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

import httpx

from safefetch.http1.text import TextDecoder, declared_encoding, decode_text

if TYPE_CHECKING:
    _Response = httpx.Response
else:
    _Response = object


class WebCharsets(_Response):
    """Decodes as a browser does, unless the caller set `encoding` or `default_encoding`."""

    _found_encoding: str | None = None

    @property
    def charset_encoding(self) -> str | None:
        """The codec that the Content-Type names, if it is one of the web's encodings."""
        return declared_encoding(self.headers.get("Content-Type"))

    @property
    def encoding(self) -> str | None:
        """The codec that `text` uses. Set it to choose another."""
        if self._is_callers_choice():
            return super().encoding
        if self._found_encoding is None and hasattr(self, "_content"):
            self._found_encoding = decode_text(self.headers.get("Content-Type"), self._content)[0]
        return self._found_encoding or self.charset_encoding or "utf-8"

    @encoding.setter
    def encoding(self, value: str) -> None:
        vars(self).pop("_text", None)
        self._encoding = value

    @property
    def text(self) -> str:
        """The body as text. Bytes that make no sense become U+FFFD."""
        if not hasattr(self, "_text") and not self._is_callers_choice():
            content_type = self.headers.get("Content-Type")
            self._found_encoding, self._text = decode_text(content_type, self.content)
        return super().text

    def iter_text(self, chunk_size: int | None = None) -> Iterator[str]:
        """The same text as `text`, as it arrives, in pieces of `chunk_size` if that is given."""
        if self._is_callers_choice():
            yield from super().iter_text(chunk_size)
            return
        pieces = _TextPieces(self.headers.get("Content-Type"), chunk_size)
        for data in self.iter_bytes():
            yield from pieces.after(data)
        yield from pieces.after(b"", final=True)

    async def aiter_text(self, chunk_size: int | None = None) -> AsyncIterator[str]:
        """`iter_text` for `async for`."""
        if self._is_callers_choice():
            async for text in super().aiter_text(chunk_size):
                yield text
            return
        pieces = _TextPieces(self.headers.get("Content-Type"), chunk_size)
        async for data in self.aiter_bytes():
            for text in pieces.after(data):
                yield text
        for text in pieces.after(b"", final=True):
            yield text

    def _is_callers_choice(self) -> bool:
        return hasattr(self, "_encoding") or (
            self.default_encoding != "utf-8" and self.charset_encoding is None
        )


class _TextPieces:
    def __init__(self, content_type: str | None, size: int | None) -> None:
        self._decoder, self._size, self._rest = TextDecoder(content_type), size, ""

    def after(self, data: bytes, final: bool = False) -> list[str]:
        text = self._rest + self._decoder.decode(data, final)
        size = self._size or len(text) or 1
        end = len(text) if final else len(text) - len(text) % size
        self._rest = text[end:]
        return [text[start : start + size] for start in range(0, end, size)]
