"""A body's bytes to text. The same bytes give the same text, whole or in any pieces."""

from __future__ import annotations

import codecs
import re

_HTML_TYPES = ("text/html", "application/xhtml+xml")
_XML_DECLARATION = re.compile(rb"<\?xml[ -=?-~\s]{0,200}+>")
_UNFINISHED_DECLARATION = re.compile(rb"<\?xml[ -=?-~\s]{0,200}+\Z")
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"<\0?\0x\0", b"\0<\0?\0x")
# No character of several bytes, in any web encoding but UTF-16 and ISO-2022-JP, has one below "0".
_WHOLE_CHARACTERS = re.compile(rb"(?s).*[\0-/]")
_SAME_IN_ALL_ENCODINGS = re.compile(rb"[\1-\x1a\x1c-\x7f]*+")


def declared_encoding(content_type: str | None) -> str | None:
    """The codec that a Content-Type names, if it is one of the web's encodings."""
    from w3lib.encoding import http_content_type_encoding

    return http_content_type_encoding(content_type)


def decode_text(content_type: str | None, body: bytes) -> tuple[str, str]:
    """The codec and the text of a whole body."""
    decoder = TextDecoder(content_type)
    text = decoder.decode(body, final=True)
    return decoder.encoding or "utf-8", text


class TextDecoder:
    """Decodes by the BOM, then the header's charset, then what HTML or XML declares inside.

    HTML that declares nothing is guessed at, as in a browser. All else is UTF-8. It never raises.
    """

    def __init__(self, content_type: str | None) -> None:
        media_type = (content_type or "").partition(";")[0].strip().lower()
        is_labelled = declared_encoding(content_type) is not None
        self._content_type = content_type if is_labelled else None
        self._is_bare_html = not is_labelled and media_type in _HTML_TYPES
        self._is_bare_xml = not is_labelled and media_type.endswith("xml")
        self.encoding: str | None = None
        self._held = bytearray()
        self._given_early = 0
        self._unicode: codecs.IncrementalDecoder | None = None

    def decode(self, data: bytes, final: bool = False) -> str:
        """The text that `data` completes."""
        held, searched = self._held, len(self._held)
        held += data
        if self.encoding is None:
            if not final and (early := self._text_before_deciding()) is not None:
                return early
            self._decide()
            searched = 0
        assert self.encoding is not None
        if self._unicode is not None:
            self._held = bytearray()
            return self._unicode.decode(held, final)
        whole = None if self.encoding == "iso2022_jp" else _WHOLE_CHARACTERS.match(held, searched)
        end = len(held) if final else whole.end() if whole else 0
        ready = bytes(held[:end])
        del held[:end]
        from w3lib.encoding import to_unicode

        return to_unicode(ready, self.encoding)

    def _text_before_deciding(self) -> str | None:
        """None once the encoding can be told. Bare HTML needs all its bytes, but ASCII is ASCII."""
        held = self._held
        if len(held) < 6 and any(mark.startswith(held) for mark in (*_MARKS, b"<?xml")):
            return ""
        if held.startswith(_MARKS):
            return None
        if self._is_bare_html:
            same = _SAME_IN_ALL_ENCODINGS.match(held, self._given_early)
            assert same is not None
            self._given_early = same.end()
            return same[0].decode()
        return "" if self._is_bare_xml and _UNFINISHED_DECLARATION.match(held) else None

    def _decide(self) -> None:
        from w3lib.encoding import html_encoding

        held, label = self._held, self._content_type
        declaration = _XML_DECLARATION.match(held) if self._is_bare_xml else None
        if self._is_bare_html:
            evidence = held + b" " * held[-1:].isalpha()  # w3lib 2.6 panics on a final "<meta"
        elif declaration:
            evidence = held[: declaration.end()]
        else:
            evidence, label = held[:6], label or "text/plain; charset=utf-8"
        encoding = html_encoding(label, bytes(evidence))
        self.encoding = "utf-8" if encoding == "replacement" else encoding
        if self.encoding.startswith("utf"):
            self._unicode = codecs.getincrementaldecoder(self.encoding)("replace")
        bom = next((bom for bom in _MARKS[:3] if held.startswith(bom)), b"")
        del held[: len(bom) + self._given_early]
