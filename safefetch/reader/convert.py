"""A response body to the fields of a `Document`. This runs in the worker process."""

from __future__ import annotations

import re
from typing import Any

from safefetch.http1.text import decode_text
from safefetch.reader.characters import without_unseen
from safefetch.reader.document import Unreadable
from safefetch.reader.findings import Findings
from safefetch.reader.formats import format_of, media_type_of
from safefetch.reader.html import from_xhtml, html_to_text
from safefetch.reader.images import without_images

# Links made absolute and spanned cells can make far more Markdown than there was HTML.
_MIN_TEXT_LIMIT = 10_000_000
_LOOKS_LIKE_PDF = re.compile(rb"(?:\xef\xbb\xbf)?\s{0,1024}%PDF-\d")
_LOOKS_LIKE_HTML = re.compile(
    r"\s*(?:<\?xml[^>]*>\s*)?<(?:!--|!doctype\s+html|(?:html|head|body|title|meta|link|script|style"
    r"|div|span|p|h1|table|a|b|br|font|iframe|main|article|section)[\s>])",
    re.IGNORECASE,
)
_LOOKS_LIKE_FEED = re.compile(
    r"(?:\s|<\?[^>]*+>|<!--.*?-->|<!DOCTYPE[^>\[]*+(?:\[[^\]]*+\]\s*+)?>)*+<(?:rss|(?:atom:)?feed|rdf:RDF)[\s>]",
    re.DOTALL,
)
_NOT_TEXT = re.compile("[\x00-\x08\x0e-\x1a\ufffd]")


def convert(body: bytes, content_type: str, url: str, *, whole_page: bool) -> dict[str, Any]:
    """The fields of the `Document`, as JSON can hold them. Raises `Unreadable`."""
    findings = Findings()
    media_type, text = _text_of(body, content_type, url, findings, whole_page)
    limit = max(_MIN_TEXT_LIMIT, 2 * len(body))
    if len(text) > limit:
        findings.notes.append(f"The text was cut after {limit} of its {len(text)} characters.")
    markdown = without_unseen(text[:limit], findings.hide)
    model_text = without_images(markdown, media_type)
    return {
        "markdown": markdown,
        "model_text": None if model_text == markdown else model_text,
        "content_type": media_type,
        "title": findings.title,
        "description": findings.description,
        "open_graph": findings.open_graph,
        "hidden": findings.hidden(),
        "notes": findings.notes,
        "is_pruned": findings.is_pruned,
        "refresh": findings.refresh,
    }


def _text_of(
    body: bytes, content_type: str, url: str, findings: Findings, whole_page: bool
) -> tuple[str, str]:
    """The media type that the body was read as, and its text."""
    media_type = media_type_of(content_type)
    kind = format_of(media_type)
    if _LOOKS_LIKE_PDF.match(body) or kind == "pdf":
        from safefetch.reader.pdf import pdf_to_text  # a tenth of a second that most reads save

        return "application/pdf", pdf_to_text(body, findings)

    # XML, like HTML, may name its encoding from within.
    declared = content_type if kind == "text" else f"text/html;{content_type.partition(';')[2]}"
    _, text = decode_text(declared, body)
    sample = text[:1024]
    if "\0" in sample and len(_NOT_TEXT.findall(sample)) > 4 + len(sample) // 20:
        raise Unreadable("the body is binary data, not text")
    if kind != "text" and _LOOKS_LIKE_FEED.match(text):
        from safefetch.reader.feeds import feed_to_text

        if feed := feed_to_text(text, url, findings, whole_page=whole_page):
            return feed
    if kind == "unknown":
        is_html = _LOOKS_LIKE_HTML.match(sample)
        kind, media_type = ("html", "text/html") if is_html else ("text", "text/plain")
    if kind != "html":
        return media_type, text
    html = text if media_type == "text/html" else from_xhtml(text)
    return media_type, html_to_text(html, url, findings, whole_page=whole_page)
