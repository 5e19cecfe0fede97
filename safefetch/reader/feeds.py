"""An RSS or Atom feed to Markdown: a heading, a link, a date and some text for each entry."""

from __future__ import annotations

import io
from html import escape
from typing import Any

import feedparser  # type: ignore[import-untyped]

from safefetch.reader.characters import one_line
from safefetch.reader.findings import Findings
from safefetch.reader.html import fragment_to_text, visible_text
from safefetch.reader.links import absolute_url

Fields = Any  # a feedparser dictionary; the package has no types


def feed_to_text(
    xml: str, url: str, findings: Findings, *, whole_page: bool
) -> tuple[str, str] | None:
    """The feed's media type and its entries, or `None` if `xml` turns out to be no feed.

    An entry gives its summary, or with `whole_page` its full text; either stands in for the other.
    """
    parsed = feedparser.parse(
        io.BytesIO(xml.encode()),  # a string might be taken for a URL or a file's name
        response_headers={"content-type": "application/xml; charset=utf-8"},
        # Its sanitizer would drop the styles that show which text is hidden.
        sanitize_html=False,
        resolve_relative_uris=False,
    )
    if not parsed.get("version") or not (parsed.entries or parsed.feed.get("title")):
        return None
    findings.title = _plain(parsed.feed.get("title_detail"), findings)
    findings.description = _plain(parsed.feed.get("subtitle_detail"), findings)
    if parsed.bozo:
        findings.notes.append("The feed is not valid XML, so entries may be missing.")
    elif not parsed.entries:
        findings.notes.append("The feed has no entries.")
    heading = f"<h1>{escape(findings.title)}</h1><p>{escape(findings.description)}</p>"
    parts = [fragment_to_text(heading, url, findings)]
    for entry in parsed.entries:
        link = absolute_url(url, entry["link"]) if entry.get("link") else ""
        # Each is converted alone, so that one entry's open tags and styles cannot hide the next.
        parts.append(fragment_to_text(_heading(entry, link, url, findings), url, findings))
        parts.append(fragment_to_text(_body(entry, findings, whole_page), link or url, findings))
    family = "atom" if parsed.version.startswith("atom") else "rss"
    return f"application/{family}+xml", "\n\n".join(filter(None, parts))


def _heading(entry: Fields, link: str, feed_url: str, findings: Findings) -> str:
    title = escape(_plain(entry.get("title_detail"), findings) or "Untitled")
    date = entry.get("published") or dict.get(entry, "updated")
    facts = [escape(fact) for fact in (date, entry.get("author")) if fact]
    for enclosure in entry.get("enclosures", ()):
        if enclosure.get("href") and (target := absolute_url(feed_url, enclosure["href"])):
            facts.append(f'<a href="{escape(target)}">Attachment</a>')
    if link:
        title = f'<a href="{escape(link)}">{title}</a>'
    return f"<h2>{title}</h2><p>{' · '.join(facts)}</p>"


def _body(entry: Fields, findings: Findings, whole_page: bool) -> str:
    summary = _as_html(entry.get("summary_detail"))
    content = max(map(_as_html, entry.get("content", ())), key=len, default="")
    if whole_page or not summary.strip():
        return content or summary
    findings.is_pruned |= len(content) > len(summary)
    return summary


def _as_html(detail: Fields) -> str:
    if not detail:
        return ""
    text = str(detail["value"])
    return text if "html" in detail["type"] else escape(text).replace("\n\n", "<p>")


def _plain(detail: Fields, findings: Findings) -> str:
    html = _as_html(detail)
    return one_line(visible_text(html, findings), findings.hide) if html else ""
