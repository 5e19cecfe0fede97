"""Turning what a server or a stranger wrote into text that stays text."""

from __future__ import annotations

_HTML_TYPES = ("text/html", "application/xhtml+xml")


def printable(text: str, limit: int | None = None) -> str:
    """`text` on one line, with control and invisible characters escaped."""
    if limit is not None and len(text) > limit:
        text = text[:limit] + "..."
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def declared_encoding(content_type: str | None) -> str | None:
    """The codec that a Content-Type names, if it is one of the web's encodings."""
    from w3lib.encoding import http_content_type_encoding

    return http_content_type_encoding(content_type)


def decode_text(content_type: str | None, body: bytes) -> tuple[str, str]:
    """The codec and the text of a body. Only HTML may name its encoding from within."""
    from w3lib.encoding import html_to_unicode

    media_type = (content_type or "").partition(";")[0].strip().lower()
    if media_type not in _HTML_TYPES and declared_encoding(content_type) is None:
        content_type = "text/plain; charset=utf-8"
    return html_to_unicode(content_type, body)
