"""HTML to Markdown."""

from __future__ import annotations

import re
from html import escape, unescape

import html_to_markdown
from ada_url import URL

from safefetch.reader import tree
from safefetch.reader.findings import Findings
from safefetch.reader.hidden_text import report_hidden_text
from safefetch.reader.links import Links
from safefetch.reader.main_content import find_main_content
from safefetch.reader.metadata import find_refresh, read_metadata, without_site_name
from safefetch.reader.page_kinds import kind_of_page
from safefetch.reader.revealing import Page, as_seen, note_missing_text
from safefetch.reader.writer import Writer

_OPTIONS = html_to_markdown.ConversionOptions(
    compact_tables=True,
    escape_asterisks=True,
    extract_metadata=False,
    preprocessing=html_to_markdown.PreprocessingOptions(enabled=False),
    sub_symbol="<sub>",
    sup_symbol="<sup>",
)
_UNCONVERTED = "Part of the page could not be converted and may be missing."
_XML_ONLY = re.compile(
    r"<!--.*?(?:-->|\Z)|<!\[CDATA\[(?P<text>.*?)(?:\]\]>|\Z)"
    r"|<(?!br\b)(?P<empty>[\w:-]++)[^<>]*+(?<=/)>"
    r"|<(?P<raw>script|style)\b.*?(?:</(?P=raw)|\Z)",
    re.DOTALL,
)


def from_xhtml(xhtml: str) -> str:
    """To an HTML parser, CDATA is a comment, and `<script/>` swallows the rest of the page."""
    return _XML_ONLY.sub(_as_html, xhtml)


def _as_html(match: re.Match[str]) -> str:
    if match["text"] is not None:
        return escape(match["text"])
    if match["empty"]:
        return f"{match[0]}</{match['empty']}>"
    return match[0].replace("<![CDATA[", "").replace("]]>", "")


def html_to_text(html: str, url: str, findings: Findings, *, whole_page: bool) -> str:
    """Markdown of what a person would see of a page: all of it, or only its main content."""
    html = tree.within_nesting_limit(html, findings)
    page = as_seen(html, findings)
    base_url = read_metadata(page.elements, url, findings)
    for comment in tree.outer_comments(html):
        findings.hide("comment", comment)
    report_hidden_text(page.elements, page.visibility, page.amounts, findings)
    if whole_page:
        plain = Writer(page, Links(base_url), findings).write(page.elements[:1])
    else:
        plain = _main_content(page, Links(base_url, url, is_sparing=True), url, findings)
    markdown = _markdown(plain, findings)
    findings.refresh = find_refresh(page.elements, base_url, url, is_blank=not markdown)
    if not markdown and findings.refresh:
        return f"[This page redirects](<{findings.refresh.url}>)"
    note_missing_text(page, findings, is_empty=not markdown)
    return markdown


def fragment_to_text(html: str, base_url: str, findings: Findings) -> str:
    """Markdown of all that is seen in a piece of HTML that is no page, such as a feed's entry."""
    return _markdown(_plain_fragment(html, base_url, findings), findings)


def visible_text(html: str, findings: Findings) -> str:
    """The words that are seen in a piece of HTML, with no markup."""
    plain = _plain_fragment(html, "", findings) if "<" in html else html
    return unescape(re.sub("<[^>]*>", "", re.sub("<(?:br|div|li|p)>", " ", plain)))


def _plain_fragment(html: str, base_url: str, findings: Findings) -> str:
    page = Page(tree.within_nesting_limit(f"<body>{html}", findings))
    report_hidden_text(page.elements, page.visibility, page.amounts, findings)
    return Writer(page, Links(base_url), findings).write(page.elements[:1])


def _main_content(page: Page, links: Links, url: str, findings: Findings) -> str:
    kind = kind_of_page(page.elements, url, findings.open_graph.get("type", ""))
    content = find_main_content(page, findings.title, kind)
    findings.is_pruned = content.is_pruned
    headlines = [content.headline, findings.open_graph.get("title", "")]
    site_name = findings.open_graph.get("site_name", "")
    findings.title = without_site_name(findings.title, headlines, site_name, URL(url).hostname)
    return Writer(page, links, findings, content.left_out).write(content.roots)


def _markdown(plain_html: str, findings: Findings) -> str:
    result = html_to_markdown.convert(plain_html, _OPTIONS)
    if result.warnings and _UNCONVERTED not in findings.notes:
        findings.notes.append(_UNCONVERTED)
    return (result.content or "").strip("\n")
