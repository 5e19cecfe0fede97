"""What a page says about itself: its title, description, base URL and refresh."""

from __future__ import annotations

import re

from safefetch.reader.characters import one_line
from safefetch.reader.findings import Findings
from safefetch.reader.links import absolute_url
from safefetch.reader.refresh import Refresh, parse_refresh
from safefetch.reader.tree import Element, Elements, parse

_OPEN_GRAPH_URLS = {"audio", "image", "secure_url", "url", "video"}
_MAX_OPEN_GRAPH_KEYS = 100
_SEPARATOR = re.compile(r"( [-|:/~\u00b7\u00ab\u00bb\u2013\u2014\u2022<>]{1,2} | ?[|\uff5c] ?)")
_NOT_WORD = re.compile(r"[\W_]+")
_LONGEST_TITLE = 500  # characters


def read_metadata(elements: Elements, url: str, findings: Findings) -> str:
    """Fill in the title, description and OpenGraph data, and return the base URL of links."""
    found = [e for e in elements.tagged("base", "meta", "svg", "title") if e.scope is None]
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


def find_refresh(elements: Elements, base_url: str, url: str, *, is_blank: bool) -> Refresh | None:
    """The page's meta refresh. One in `<noscript>` counts only if there is nothing to read."""
    done = 0
    for element in elements.tagged("meta", "noscript"):
        if element.scope is not None or element.index < done:
            continue
        metas: list[Element] = [element]
        if element.tag == "noscript":
            done = element.end
            source = element.own_text()
            metas = (
                parse(source, scripting=True) if is_blank and "refresh" in source.lower() else []
            )
        for meta in metas:
            if meta.tag == "meta" and meta.keyword("http-equiv") == "refresh":
                return parse_refresh(meta.get("content"), base_url, url)
    return None


def without_site_name(title: str, headlines: list[str], site_name: str, host: str) -> str:
    """`title` less the parts, before or after a separator, that are not the article's own.

    A part goes if the rest is one of the page's `headlines`, or if it names the site or the host.
    """
    pieces = _SEPARATOR.split(title)  # the parts, with the separators between them
    if len(pieces) == 1 or len(title) > _LONGEST_TITLE:
        return title
    known = [letters(headline) for headline in headlines]
    site_names = {letters(site_name), letters(host), *map(letters, host.split(".")[:-1])} - {""}

    def is_site(part: str) -> bool:
        name = letters(part)
        return not site_names.isdisjoint((name, name.removeprefix("the"), f"www{name}"))

    cuts = range(1, len(pieces), 2)
    shorter = ["".join(pieces[:cut]) for cut in cuts]
    # The site's name is seldom first, and then it is the shorter part.
    ends = ["".join(pieces[cut + 1 :]) for cut in cuts]
    shorter += [end for end in ends if len(end) > 0.55 * len(title)]
    for headline in filter(None, known):
        for candidate in shorter:
            if letters(candidate) == headline and not is_site(candidate):
                return candidate
    if is_site(pieces[-1]):
        return "".join(pieces[:-2]) or title
    if is_site(pieces[0]):
        return "".join(pieces[2:]) or title
    if known[:1] == [letters(title)]:
        return title
    # A bar is never punctuation, as a dash may be.
    is_suffix = "|" in pieces[-2] and len(pieces[-1]) < len(title) / 2
    return "".join(pieces[:-2]) if is_suffix else title


def letters(text: str) -> str:
    """`text` as it is compared: letters and digits only, in one case."""
    return _NOT_WORD.sub("", text).casefold()
