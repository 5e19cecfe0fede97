"""A body's bytes to text. The same bytes give the same text, whole or in any pieces."""

from __future__ import annotations

import codecs
import re
from functools import lru_cache

_HTML_TYPES = ("text/html", "application/xhtml+xml")
_XML_DECLARATION = re.compile(rb"<\?xml[ -=?-~\s]{0,200}+>")
_UNFINISHED_DECLARATION = re.compile(rb"<\?xml[ -=?-~\s]{0,200}+\Z")
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"<\0?\0", b"\0<\0?")
# No character of several bytes, in any web encoding but UTF-16 and ISO-2022-JP, has one below "0".
_WHOLE_CHARACTERS = re.compile(rb"(?s).*[\0-/]")
_SAME_IN_ALL_ENCODINGS = re.compile(rb"[\1-\x1a\x1c-\x7f]*+")


@lru_cache(maxsize=64)
def declared_encoding(content_type: str | None) -> str | None:
    """The codec that a Content-Type names, if it is one of the web's encodings."""
    from w3lib.encoding import http_content_type_encoding

    return http_content_type_encoding(content_type)


def decode_text(content_type: str | None, body: bytes) -> tuple[str, str]:
    """The codec and the text of a whole body. It never raises."""
    encoding, start = _encoding_of(content_type, body)
    return encoding, _to_text(body[start:], encoding)


def _encoding_of(content_type: str | None, body: bytes) -> tuple[str, int]:
    """The codec, and where the text starts.

    A BOM decides, then the header's charset, then what HTML or XML declares inside. HTML that
    declares nothing is guessed at, as in a browser, and all else is UTF-8.
    """
    markup = _undeclared_markup(content_type)
    if body.startswith(_MARKS):
        evidence = body[:6]
    elif markup == "html":
        evidence = body + b" " * body[-1:].isalpha()  # w3lib 2.6 panics on a final "<meta"
    elif markup == "xml" and (declaration := _XML_DECLARATION.match(body)):
        evidence = declaration[0]
    else:
        return _usable(declared_encoding(content_type)), 0
    from w3lib.encoding import html_encoding

    bom = next((bom for bom in _MARKS[:3] if body.startswith(bom)), b"")
    return _usable(html_encoding(None, evidence)), len(bom)


@lru_cache(maxsize=64)
def _undeclared_markup(content_type: str | None) -> str | None:
    media_type = (content_type or "").partition(";")[0].strip().lower()
    if declared_encoding(content_type) is not None:
        return None
    return "html" if media_type in _HTML_TYPES else "xml" if media_type.endswith("xml") else None


def _usable(encoding: str | None) -> str:
    return "utf-8" if encoding is None or encoding == "replacement" else encoding


def _to_text(data: bytes, encoding: str) -> str:
    if encoding.startswith("utf"):  # as the incremental decoder does
        return data.decode(encoding, "replace")
    from w3lib.encoding import to_unicode

    return to_unicode(data, encoding)


class TextDecoder:
    """`decode_text` for a body that arrives in pieces."""

    def __init__(self, content_type: str | None) -> None:
        self._content_type = content_type
        self._encoding = ""
        self._held = bytearray()
        self._given_early = 0
        self._unicode: codecs.IncrementalDecoder | None = None

    def decode(self, data: bytes, final: bool = False) -> str:
        """The text that `data` completes."""
        held, searched = self._held, len(self._held)
        held += data
        if not self._encoding:
            if not final and (early := self._text_before_deciding()) is not None:
                return early
            self._encoding, start = _encoding_of(self._content_type, bytes(held))
            del held[: start + self._given_early]
            searched = 0
            if self._encoding.startswith("utf"):
                self._unicode = codecs.getincrementaldecoder(self._encoding)("replace")
        if self._unicode is not None:
            self._held = bytearray()
            return self._unicode.decode(held, final)
        whole = None if self._encoding == "iso2022_jp" else _WHOLE_CHARACTERS.match(held, searched)
        end = len(held) if final else whole.end() if whole else 0
        self._held = held[end:] if end else held
        return _to_text(bytes(held[:end]), self._encoding)

    def _text_before_deciding(self) -> str | None:
        """None once the encoding can be told. Bare HTML needs all its bytes, but ASCII is ASCII."""
        held, markup = self._held, _undeclared_markup(self._content_type)
        if len(held) < 6 and any(mark.startswith(held) for mark in (*_MARKS, b"<?xml")):
            return ""
        if markup == "html" and not held.startswith(_MARKS):
            same = _SAME_IN_ALL_ENCODINGS.match(held, self._given_early)
            assert same is not None
            self._given_early = same.end()
            return same[0].decode()
        return "" if markup == "xml" and _UNFINISHED_DECLARATION.match(held) else None
