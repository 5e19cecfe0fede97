"""HTML to Markdown."""

from __future__ import annotations

import re
from html import escape, unescape

import html_to_markdown

from safefetch.reader import revealing, tree
from safefetch.reader.characters import one_line
from safefetch.reader.css.cascade import Cascade
from safefetch.reader.findings import Findings
from safefetch.reader.tree import Element
from safefetch.reader.visibility import Visibility
from safefetch.reader.writer import Writer, absolute_url

_OPTIONS = html_to_markdown.ConversionOptions(
    compact_tables=True,
    escape_asterisks=True,
    extract_metadata=False,
    preprocessing=html_to_markdown.PreprocessingOptions(enabled=False),
    sub_symbol="<sub>",
    sup_symbol="<sup>",
)
_OPEN_GRAPH_URLS = {"audio", "image", "secure_url", "url", "video"}
_MAX_OPEN_GRAPH_KEYS = 100
_REFRESH = re.compile(r"""[\d.\s]*+[;,]\s*+(?:url\s*+=\s*+)?+['"]?+([^'"]+)""", re.IGNORECASE)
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


def fragment_to_text(html: str, base_url: str, findings: Findings) -> str:
    """Markdown of all that is seen in a piece of HTML that is no page, such as a feed's entry."""
    elements = tree.parse(tree.within_nesting_limit(html, findings), scripting=True)
    plain = Writer(Visibility(elements, Cascade(elements)), base_url, findings).write(elements[0])
    return (html_to_markdown.convert(plain, _OPTIONS).content or "").strip("\n")


def visible_text(html: str, findings: Findings) -> str:
    """The words that are seen in a piece of HTML, with no markup."""
    if "<" not in html:
        return unescape(html)
    elements = tree.parse(tree.within_nesting_limit(html, findings), scripting=True)
    plain = Writer(Visibility(elements, Cascade(elements)), "", findings).write(elements[0])
    return unescape(re.sub("<[^>]*>", "", re.sub("<(?:br|div|li|p)>", " ", plain)))


def html_to_text(html: str, url: str, findings: Findings, *, whole_page: bool) -> str:
    html = tree.within_nesting_limit(html, findings)
    elements, visibility = _as_seen(html, findings)
    base_url = _read_metadata(elements, url, findings)
    for comment in tree.outer_comments(html):
        findings.hide("comment", comment)
    plain = Writer(visibility, base_url, findings).write(elements[0])
    refresh = _refresh_target(elements, base_url)
    del elements, visibility
    result = html_to_markdown.convert(plain, _OPTIONS)
    if result.warnings:
        findings.notes.append("Part of the page could not be converted and may be missing.")
    markdown = (result.content or "").strip("\n")
    if not markdown:
        if refresh:
            return f"[This page redirects](<{refresh}>)"
        findings.notes.append("The page shows no text. It may need JavaScript.")
    return markdown


def _as_seen(html: str, findings: Findings) -> tuple[list[Element], Visibility]:
    elements = tree.parse(html, scripting=True)
    cascade = Cascade(elements)
    visibility = Visibility(elements, cascade)
    seen = revealing.seen_length(elements, visibility)
    if not revealing.is_nearly_empty(seen):
        return elements, visibility

    if containers := revealing.page_containers(elements, visibility, seen):
        findings.notes.append(
            "The visible page was nearly empty, so the text of a hidden container was used."
        )
        findings.hide("container_used", findings.notes[-1])
        return elements, Visibility(elements, cascade, revealed=containers)

    if any(element.tag == "noscript" for element in elements):
        unscripted = tree.parse(html, scripting=False)
        without_scripts = Visibility(
            unscripted, Cascade(unscripted), revealed={e for e in unscripted if e.tag == "noscript"}
        )
        if revealing.outweighs(revealing.seen_length(unscripted, without_scripts), seen):
            findings.notes.append(
                "The visible page was nearly empty, so its hidden <noscript> text was used."
            )
            findings.hide("container_used", findings.notes[-1])
            return unscripted, without_scripts
    return elements, visibility


def _refresh_target(elements: list[Element], base_url: str) -> str:
    for element in elements:
        is_refresh = element.tag == "meta" and element.keyword("http-equiv") == "refresh"
        if is_refresh and (target := _REFRESH.match(element.get("content"))):
            return absolute_url(base_url, target[1])
    return ""


def _read_metadata(elements: list[Element], url: str, findings: Findings) -> str:
    """Fill in the title, description and OpenGraph data, and return the base URL of links."""
    found = [e for e in elements if e.tag in ("base", "meta", "svg", "title") and e.scope is None]
    bases = [absolute_url(url, e.get("href")) for e in found if e.tag == "base" and e.get("href")]
    base_url = bases[0] if bases and bases[0].startswith("http") else url
    end_of_drawings = 0
    for element in found:
        if element.tag == "svg":
            end_of_drawings = max(end_of_drawings, element.end)
        if element.index < end_of_drawings:
            continue
        if element.tag == "title" and not findings.title:
            findings.title = one_line(element.own_text(), findings.hide)
        name = element.keyword("property") or element.keyword("name")
        if element.keyword("name") == "description" and not findings.description:
            findings.description = one_line(element.get("content"), findings.hide)
        if name.startswith("og:") and len(findings.open_graph) < _MAX_OPEN_GRAPH_KEYS:
            content = one_line(element.get("content"), findings.hide)
            if content and name.rpartition(":")[2] in _OPEN_GRAPH_URLS:
                content = absolute_url(base_url, content)
            if content:
                findings.open_graph.setdefault(one_line(name[3:]), content)
    findings.title = findings.title or findings.open_graph.get("title", "")
    findings.description = findings.description or findings.open_graph.get("description", "")
    return base_url
