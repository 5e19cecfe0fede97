"""A page's visible text, written out as plain HTML for the Markdown converter.

Only tags and attributes named here are written, so the converter's own parser has nothing to
read differently from the first, and no `title` or `aria-label` to carry unseen text in.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import islice

from ada_url import join_url

from safefetch.reader.characters import one_line
from safefetch.reader.findings import Findings
from safefetch.reader.names import names
from safefetch.reader.tree import Element
from safefetch.reader.visibility import Visibility

# The converter cuts deeper trees short. Past these, structure is given up and the text kept.
_MAX_STRUCTURE_DEPTH = 48
_MAX_DIV_DEPTH = 200
_MAX_SPAN = 50

_HEADINGS = {"h1", "h2", "h3", "h4", "h5", "h6"}
_TABLE_FRAME = {"table", "tbody", "tfoot", "thead", "tr"}
_TABLE_PARTS = _TABLE_FRAME | {"caption", "td", "th"}
_INLINE = {"a", "b", "code", "del", "em", "i", "q", "rt", "ruby", "s", "strong", "sub", "sup"}
_MATH = names(
    "math mfenced mfrac mi mn mo mover mroot mrow msqrt msub msubsup msup mtable mtd "
    "mtext mtr munder munderover"
)
_BLOCKS = {"blockquote", "dd", "dl", "dt", "li", "ol", "p", "summary", "ul"}
_WRITTEN_AS = {
    **{tag: tag for tag in _HEADINGS | _TABLE_PARTS | _INLINE | _MATH | _BLOCKS},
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
_VALUE_NOT_SHOWN = {"checkbox", "color", "file", "image", "password", "radio", "range"}
_SPACED = {"button", "label", "option", "select", "text"}
_BLOCK_DISPLAYS = {"block", "flex", "flow-root", "grid", "list-item", "table", "table-row"}
_SPACING_DISPLAYS = {"flex", "grid", "inline-flex", "inline-grid", "table-row"}
_LINK_SCHEMES = ("http:", "https:", "mailto:", "tel:", "ftp:")
_LANGUAGE = re.compile(r"(?:^|\s)(?:language|lang|highlight(?:-source)?)-([\w+#-]{1,20})(?!\S)")
_NO_BRACKETS = str.maketrans("[]", "()")
_NOT_LANGUAGES = {"default", "none", "text"}


@dataclass(slots=True)
class _Open:
    """A tag that has been written and not yet closed."""

    tag: str
    position: int  # in the output
    seen_before: int
    is_dropped: bool = False


class Writer:
    def __init__(self, visibility: Visibility, base_url: str, findings: Findings) -> None:
        self._visibility = visibility
        self._base_url = base_url
        self._findings = findings
        self._out: list[str] = []
        self._seen = 0
        self._open: list[_Open] = []  # all but the divs
        self._div_depth = 0
        self._tables: list[list[int]] = []  # where each open table's tags are
        self._in_pre = False
        self._unseen: list[str] = []
        self._unseen_kind = ""
        self._urls: dict[str, str] = {}

    def write(self, root: Element) -> str:
        # A stack of generators in place of recursion: the page chooses the depth.
        stack = [self._element(root)]
        while stack:
            if (child := next(stack[-1], None)) is None:
                stack.pop()
            else:
                stack.append(self._element(child))
        self._hide("", "")
        # In Markdown, a link straight after "!" would be an image.
        return "".join(self._out).replace("!<a ", "! <a ")

    def _element(self, element: Element) -> Iterator[Element]:
        if element.tag == "#comment":
            self._findings.hide("comment", element.own_text())
            return
        if element.tag == "title" and element.parent and element.parent.tag == "head":
            return
        if element.tag in _EMPTY:
            self._write_empty(element)
        is_removed = self._visibility.is_removed(element)
        gap, tag = ("", "") if is_removed else self._shape(element)
        self._write_gap(gap)
        opened = self._start(tag, element) if tag else None
        why_unseen = None
        for child in element.children:
            if not isinstance(child, str):
                yield child
                continue
            if why_unseen is None:
                why_unseen = self._visibility.why_unseen(element)
            if child.isspace():
                self._out.append("" if is_removed else child)
                self._hide(self._unseen_kind, child)
            elif why_unseen:
                self._hide(why_unseen, child)
            else:
                self._show(escape(child, quote=False))
        if opened:
            self._end(opened)
        self._write_gap(gap)
        if self._unseen and _WRITTEN_AS.get(element.tag, "a") not in _INLINE:
            self._unseen.append(" ")
        if is_removed and not (element.parent and self._visibility.is_removed(element.parent)):
            self._hide("", "")

    def _show(self, html: str) -> None:
        self._out.append(html)
        self._seen += 1
        if self._unseen:
            self._hide("", "")

    def _hide(self, kind: str, text: str) -> None:
        """Gather unseen text, and report each run of one kind as a piece."""
        if kind != self._unseen_kind or not kind:
            if self._unseen and self._unseen_kind != "style":
                self._findings.hide(self._unseen_kind, "".join(self._unseen))
            self._unseen, self._unseen_kind = [], kind
        if kind:
            self._unseen.append(text)

    def _shape(self, element: Element) -> tuple[str, str]:
        """What parts the element from its neighbours, or else the tag that it is written as."""
        tag = _WRITTEN_AS.get(element.tag, "")
        display = self._visibility.display(element)
        is_block = display in _BLOCK_DISPLAYS or (tag and tag not in _INLINE and tag not in _MATH)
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
        if tag in _INLINE and any(opened.tag == tag for opened in self._open):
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
        attributes = ""
        if tag == "a":
            if not (url := self._absolute(element, "href")):
                return None
            attributes = f' href="{escape(url)}"'
        elif tag in ("td", "th"):
            attributes = _number(element, "colspan", _MAX_SPAN) + _number(element, "rowspan", 1000)
        elif tag == "ol":
            attributes = _number(element, "start", 10**9)
        elif tag in ("pre", "table") or tag in _HEADINGS:
            self._make_room_for(tag)
        opened = _Open(tag, len(self._out), self._seen)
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
            self._out[opened.position :] = [" " if had_space or tag not in _INLINE else ""]

    def _write_tag(self, tag: str, html: str) -> None:
        if tag in _TABLE_PARTS:
            if self._tables[-1] == [-1]:
                html = "</div>" if html.startswith("</") else "<div>"
            else:
                self._tables[-1].append(len(self._out))
        self._out.append(html)

    def _make_room_for(self, tag: str) -> None:
        """A Markdown cell or link is one line, so one that holds a block must give way to it."""
        if tag in _HEADINGS and not any(opened.tag == "td" for opened in self._open):
            return
        for positions in self._tables[-1:]:
            for position in positions if positions != [-1] else ():
                self._out[position] = "</div>" if self._out[position][1] == "/" else "<div>"
            positions[:] = [-1]
        for opened in self._open:
            if opened.tag in _INLINE or opened.tag in _HEADINGS or opened.tag in ("dt", "summary"):
                self._out[opened.position], opened.is_dropped = "<div>", True

    def _write_empty(self, element: Element) -> None:
        tag = element.tag
        kind = element.keyword("type")
        text = element.get("alt") if tag == "img" else ""
        if tag == "input" and kind not in _VALUE_NOT_SHOWN:
            text = element.get("value")
        why_unseen = self._visibility.why_box_unseen(element)
        if tag == "input":
            why_unseen = (
                "not_rendered" if kind == "hidden" else self._visibility.why_unseen(element)
            )
        text = one_line(text, self._findings.hide)
        if why_unseen:
            self._hide(why_unseen, f" {text} ")
        elif tag in ("br", "hr"):
            self._out.append("\n" if self._in_pre else f"<{tag}>")
        elif tag == "input" and kind == "checkbox" and self._open and self._open[-1].tag == "li":
            self._out.append("[x] " if "checked" in element.attributes else "[ ] ")
        elif tag in ("frame", "iframe") and (url := self._absolute(element, "src")):
            self._show(f'<p><a href="{escape(url)}">Embedded page</a></p>')
        elif text:
            url = self._absolute(element, "src") if tag == "img" and not self._in_pre else ""
            image = f'<img src="{escape(url)}" alt="{escape(text.translate(_NO_BRACKETS))}">'
            self._show(image if url.startswith("http") else f" {escape(text)} ")

    def _absolute(self, element: Element, attribute: str) -> str:
        if attribute not in element.attributes:
            return ""
        reference = element.get(attribute)
        if (url := self._urls.get(reference)) is None:
            url = self._urls[reference] = absolute_url(self._base_url, reference)
        return url


def absolute_url(base: str, reference: str) -> str:
    """Empty if `reference` is not a URL, or is one like `javascript:` that leads nowhere."""
    try:
        url = join_url(base, reference)
    except ValueError:
        return ""
    return url if url.startswith(_LINK_SCHEMES) else ""


def _number(element: Element, name: str, limit: int) -> str:
    digits = re.match(r"[0-9]{1,9}", element.keyword(name))
    return f' {name}="{min(int(digits[0]), limit)}"' if digits else ""


def _language(pre: Element) -> str:
    holders = [*pre.child_elements()[:1], pre, *islice(pre.ancestors(), 2)]
    for holder in holders:
        if (found := _LANGUAGE.search(holder.get("class"))) and found[1] not in _NOT_LANGUAGES:
            return f' class="language-{found[1]}"'
    return ""
