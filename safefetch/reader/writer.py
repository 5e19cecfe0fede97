"""A page's visible text, written out as plain HTML for the Markdown converter.

Only tags and attributes named here are written, so the converter's own parser has nothing to
read differently from the first, and no `title` or `aria-label` to carry unseen text in.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from html import escape
from itertools import islice

from safefetch.reader.characters import one_line
from safefetch.reader.findings import Findings
from safefetch.reader.links import Links
from safefetch.reader.revealing import Page
from safefetch.reader.tags import HEADINGS, INLINE, names
from safefetch.reader.tree import Element, walk

# The converter cuts deeper trees short. Past these, structure is given up and the text kept.
_MAX_STRUCTURE_DEPTH = 48
_MAX_DIV_DEPTH = 200
_MAX_SPAN = 50

_TABLE_FRAME = {"table", "tbody", "tfoot", "thead", "tr"}
_TABLE_PARTS = _TABLE_FRAME | {"caption", "td", "th"}
_PHRASES = {"a", "b", "code", "del", "em", "i", "q", "rt", "ruby", "s", "strong", "sub", "sup"}
_MATH = names(
    "math mfenced mfrac mi mn mo mover mroot mrow msqrt msub msubsup msup mtable mtd "
    "mtext mtr munder munderover"
)
_BLOCKS = {"blockquote", "dd", "dl", "dt", "li", "ol", "p", "summary", "ul"}
_WRITTEN_AS = {
    **{tag: tag for tag in HEADINGS | _TABLE_PARTS | _PHRASES | _MATH | _BLOCKS},
    **dict.fromkeys(("listing", "plaintext", "pre", "textarea", "xmp"), "pre"),
    **dict.fromkeys(("kbd", "samp", "tt"), "code"),
    **dict.fromkeys(
        names(
            "address article aside center details dialog div fieldset figcaption figure footer "
            "form header hgroup legend main nav search section"
        ),
        "div",
    ),
    "dir": "ul",
    "menu": "ul",
    "strike": "s",
}
_EMPTY = {"br", "frame", "hr", "iframe", "img", "input"}
_SPACED = {"button", "label", "option", "select", "text"}
_BLOCK_DISPLAYS = {"block", "flex", "flow-root", "grid", "list-item", "table", "table-row"}
_SPACING_DISPLAYS = {"flex", "grid", "inline-flex", "inline-grid", "table-row"}
_PERMALINK_SIGNS = set("#\u00a7\u00b6\u200b\u2191\u21a9\u2693\uf0c1\U0001f517")
# Two characters from each side: the end of one phrase, and the start of another.
_RUN_TOGETHER = re.compile(r"\w[a-z0-9)](?:[A-Z]\w|[$\u00a3\u20ac(]\d)|\w[a-z]\d.")
_LANGUAGE = re.compile(r"(?:^|\s)(?:language|lang|highlight(?:-source)?)-([\w+#-]{1,20})(?!\S)")
_NO_BRACKETS = str.maketrans("[]", "()")
_NOT_LANGUAGES = {"default", "none", "text"}


@dataclass(slots=True)
class _Open:
    """A tag that has been written and not yet closed."""

    tag: str
    position: int  # in the output
    seen_before: int
    url: str
    is_dropped: bool = False


class Writer:
    """Writes what is seen of one page, less the elements in `left_out`."""

    def __init__(
        self, page: Page, links: Links, findings: Findings, left_out: Container[Element] = ()
    ) -> None:
        self._visibility = page.visibility
        self._amounts = page.amounts
        self._links = links
        self._findings = findings
        self._left_out = left_out
        self._out: list[str] = []
        self._seen = 0
        self._open: list[_Open] = []  # all but the divs
        self._div_depth = 0
        self._tables: list[list[int]] = []  # where each open table's tags are
        self._in_pre = False
        self._last = ""  # the text that was shown last
        self._possible_gap: int | None = None  # where a space goes, should a new phrase follow

    def write(self, roots: Iterable[Element]) -> str:
        """The plain HTML of each of `roots` in turn."""
        for root in roots:
            walk(root, self._element)
        # In Markdown, a link straight after "!" would be an image.
        return "".join(self._out).replace("!<a ", "! <a ")

    def _element(self, element: Element) -> Iterator[Element]:
        if element.tag in _EMPTY:
            self._write_empty(element)
        gap, tag = self._shape(element)
        self._write_gap(gap)
        opened = self._start(tag, element) if tag else None
        is_seen = element not in self._amounts.why_unseen
        before: Element | str = ""
        for child in element.children:
            if isinstance(child, str):
                if child.isspace():
                    self._out.append(child)
                elif is_seen:
                    self._show(escape(child, quote=False))
            elif child in self._left_out:
                self._write_gap("" if child.tag in INLINE else "<div></div>")
            elif not self._is_blank(child):
                if not (isinstance(before, str) or element.has_text) and self._may_be_a_box(child):
                    self._possible_gap = len(self._out)
                    self._out.append("")
                yield child
                self._possible_gap = None
            before = child
        if opened:
            self._end(opened)
        self._write_gap(gap)

    def _is_blank(self, element: Element) -> bool:
        """Whether all of it can be passed over."""
        if element.tag == "#comment":
            return True
        if not self._amounts.seen[element]:
            return element.tag == "svg" or self._visibility.is_removed(element)
        is_anchor = element.tag == "a" and self._links.is_sparing and not self._in_pre
        return is_anchor and self._is_permalink_sign(element)

    def _may_be_a_box(self, element: Element) -> bool:
        """Whether a sheet that we have not seen may set it apart from the element before it."""
        return (
            element.tag in ("a", "span")
            and self._visibility.has_foreign_class(element)
            and not (self._in_pre or any(opened.tag == "code" for opened in self._open))
        )

    def _is_permalink_sign(self, link: Element) -> bool:
        if self._amounts.seen[link] > 2 or not self._links.is_on_this_page(link.get("href")):
            return False
        texts = [each.own_text() for each in (link, *link.child_elements())]
        return "".join(texts).strip().rstrip("\ufe0e\ufe0f") in _PERMALINK_SIGNS

    def _show(self, html: str) -> None:
        if self._possible_gap is not None and _RUN_TOGETHER.match(self._last[-2:] + html[:2]):
            self._out[self._possible_gap] = " "
        self._possible_gap, self._last = None, html
        self._out.append(html)
        self._seen += 1

    def _shape(self, element: Element) -> tuple[str, str]:
        """What parts the element from its neighbours, or else the tag that it is written as."""
        tag = _WRITTEN_AS.get(element.tag, "")
        display = self._visibility.display(element)
        is_block = display in _BLOCK_DISPLAYS or (tag and tag not in _PHRASES and tag not in _MATH)
        if self._in_pre:
            return "\n" if is_block and not display.startswith("inline") else "", ""
        is_spaced = (
            element.tag in _SPACED
            or display == "table-cell"
            or (element.parent and self._visibility.display(element.parent) in _SPACING_DISPLAYS)
        )
        gap = " " if is_spaced else ""
        if tag == "div" or (is_block and not tag):
            return ("", "div") if self._div_depth < _MAX_DIV_DEPTH else ("<br>", "")
        if tag in _PHRASES and any(opened.tag == tag for opened in self._open):
            return gap, ""
        if tag in _TABLE_PARTS and tag != "table" and not self._is_between_cells():
            return "<br>", ""
        if len(self._open) >= _MAX_STRUCTURE_DEPTH and tag != "pre":
            return "<br>" if is_block else gap, ""
        return " " if is_block else gap, tag

    def _is_between_cells(self) -> bool:
        return bool(self._open) and self._open[-1].tag in _TABLE_FRAME

    def _write_gap(self, gap: str) -> None:
        if gap and not (gap == "\n" and self._out[-1].endswith(("\n", ">"))):
            self._out.append(gap)

    def _start(self, tag: str, element: Element) -> _Open | None:
        attributes = url = ""
        if tag == "a":
            if not (url := self._target(element, "href")):
                return None
            attributes = f' href="{escape(url)}"'
        elif tag in ("td", "th"):
            attributes = _number(element, "colspan", _MAX_SPAN) + _number(element, "rowspan", 1000)
        elif tag == "ol":
            attributes = _number(element, "start", 10**9)
        elif tag in ("pre", "table") or tag in HEADINGS:
            self._make_room_for(tag)
        opened = _Open(tag, len(self._out), self._seen, url)
        if tag == "div":
            self._div_depth += 1
        else:
            self._open.append(opened)
        if tag == "table":
            self._tables.append([])
        if tag == "pre":
            self._in_pre = True
            self._out.append(f"<pre><code{_language(element)}>")
        else:
            self._write_tag(tag, f"<{tag}{attributes}>")
        return opened

    def _end(self, opened: _Open) -> None:
        tag = opened.tag
        if tag == "div":
            self._div_depth -= 1
        else:
            self._open.pop()
        if tag == "pre":
            self._in_pre = False
            self._out.append("</code></pre>")
        elif opened.is_dropped:
            self._out.append("</div>")
        else:
            self._write_tag(tag, f"</{tag}>")
        if tag == "table":
            self._tables.pop()
        # An empty link would still carry its URL, and an empty item its bullet.
        if self._seen == opened.seen_before and (tag not in _TABLE_PARTS or tag == "table"):
            had_space = any(map(str.isspace, self._out[opened.position :]))
            self._out[opened.position :] = [" " if had_space or tag not in _PHRASES else ""]
        elif opened.url and not opened.is_dropped:
            self._links.mark_written(opened.url)

    def _write_tag(self, tag: str, html: str) -> None:
        if tag in _TABLE_PARTS:
            if self._tables[-1] == [-1]:
                html = "</div>" if html.startswith("</") else "<div>"
            else:
                self._tables[-1].append(len(self._out))
        self._out.append(html)

    def _make_room_for(self, tag: str) -> None:
        """A Markdown cell or link is one line, so one that holds a block must give way to it."""
        if tag in HEADINGS and not any(opened.tag == "td" for opened in self._open):
            return
        for positions in self._tables[-1:]:
            for position in positions if positions != [-1] else ():
                self._out[position] = "</div>" if self._out[position][1] == "/" else "<div>"
            positions[:] = [-1]
        for opened in self._open:
            if opened.tag in _PHRASES or opened.tag in HEADINGS or opened.tag in ("dt", "summary"):
                self._out[opened.position], opened.is_dropped = "<div>", True

    def _write_empty(self, element: Element) -> None:
        tag = element.tag
        if self._visibility.why_label_unseen(element):
            return
        is_checkbox = tag == "input" and element.keyword("type") == "checkbox"
        if tag in ("br", "hr"):
            self._out.append("\n" if self._in_pre else f"<{tag}>")
        elif is_checkbox and self._open and self._open[-1].tag == "li":
            self._out.append("[x] " if "checked" in element.attributes else "[ ] ")
        elif tag in ("frame", "iframe") and (url := self._target(element, "src")):
            self._show(f'<p><a href="{escape(url)}">Embedded page</a></p>')
            self._links.mark_written(url)
        elif text := one_line(element.label(), self._findings.hide):
            url = self._target(element, "src") if tag == "img" and not self._in_pre else ""
            image = f'<img src="{escape(url)}" alt="{escape(text.translate(_NO_BRACKETS))}">'
            self._show(image if url.startswith("http") else f" {escape(text)} ")

    def _target(self, element: Element, attribute: str) -> str:
        return self._links.target(element.get(attribute)) if attribute in element.attributes else ""


def _number(element: Element, name: str, limit: int) -> str:
    digits = re.match(r"[0-9]{1,9}", element.keyword(name))
    return f' {name}="{min(int(digits[0]), limit)}"' if digits else ""


def _language(pre: Element) -> str:
    holders = [*pre.child_elements()[:1], pre, *islice(pre.ancestors(), 2)]
    for holder in holders:
        if (found := _LANGUAGE.search(holder.get("class"))) and found[1] not in _NOT_LANGUAGES:
            return f' class="language-{found[1]}"'
    return ""
