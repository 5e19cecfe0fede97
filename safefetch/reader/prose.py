"""Which of a page's blocks read as prose, and which as links, labels or teasers of other pages."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from safefetch.reader.revealing import Page
from safefetch.reader.tags import HEADINGS, INLINE, names
from safefetch.reader.text_amounts import Totals
from safefetch.reader.tree import Element

# Lengths are in characters other than white space.
_SHORTEST_PROSE = 50
_SHORTEST_TEASER_TITLE = 15
_LONGEST_TEASER = 700
_LONGEST_CELL = 500  # if it is also most of its table, that table is a page's layout
_MOST_ELEMENTS_READ = 200  # or reading each of many nested elements would be quadratic
_A_FEW = 6  # elements
_FEWEST_TEASERS = 3
_MOSTLY_LINKS = 0.7
_LABEL_WEIGHT = 0.3  # a short text in no paragraph counts this much against its container

_TEXT_BLOCKS = HEADINGS | names("blockquote dd dt li p td th")
_PREFORMATTED = names("listing pre xmp")
_IN_PAGE = re.compile("#.")
_DENSE_SCRIPT = re.compile("[\u3040-\u9fff\uac00-\ud7af]")  # a character says as much as two


class Blocks:
    """The text of a page, credited to the paragraph, cell or other block that holds it.

    Attributes:
        shown: The elements that hold seen text, in document order.
        prose: The length of the text that is in sentences, code blocks and tables of data.
        clutter: The length of links and labels, which count against a container.
        code: The number of code blocks.
        verbatim: The number of code blocks and tables of data, which are kept whole.
        inseparable: The elements that are part of a sentence, a code block or a table of data.
    """

    def __init__(self, page: Page) -> None:
        self._elements, self.amounts = page.elements, page.amounts
        seen, linked = page.amounts.seen, page.amounts.linked
        self.shown = seen.having_any(page.elements)
        self.inseparable: set[Element] = set()
        self._text, self._links = self._zeros(), self._zeros()
        block_of: dict[Element, Element] = {}
        for element in self.shown:
            block = element
            if element.tag in INLINE and element.parent:
                block = block_of[element] = block_of.get(element.parent, element.parent)
            if length := seen.own[element.index]:
                self._text[block.index] += length
                self._links[block.index] += linked.own[element.index]
        self._classify()
        for inline, block in block_of.items():
            is_sentence = self.prose.own[block.index] or (
                block.tag in _TEXT_BLOCKS and block.has_text
            )
            if is_sentence and (seen[inline] < self._text[block.index] / 2 or inline.tag != "span"):
                self.inseparable.add(inline)

    def _zeros(self) -> list[int]:
        return [0] * len(self._elements)

    def _classify(self) -> None:
        prose, clutter, code, verbatim = (self._zeros() for _ in range(4))
        end_of_verbatim = 0
        for element in self.shown:
            at, tag = element.index, element.tag
            if at < end_of_verbatim:
                self.inseparable.add(element)
            elif tag in _PREFORMATTED or (tag == "table" and self._is_data(element)):
                verbatim[at], end_of_verbatim = 1, element.end
            if tag in _PREFORMATTED:
                code[at] = 1
            if text := self._text[at]:
                links = self._links[at]
                if at < end_of_verbatim or _is_prose(element, text - links, links):
                    prose[at] = text - links
                else:
                    labels = 0 if tag in _TEXT_BLOCKS else text - links
                    clutter[at] = links + round(labels * _LABEL_WEIGHT)
        self.prose, self.clutter = Totals(prose), Totals(clutter)
        self.code, self.verbatim = Totals(code), Totals(verbatim)

    @cached_property
    def link_count(self) -> Totals:
        """The number of links that have text."""
        counts = self._zeros()
        for link in self.amounts.seen.having_any(self._elements.tagged("a")):
            counts[link.index] = 1
        return Totals(counts)

    @cached_property
    def plain_lines(self) -> Totals:
        """The number of blocks whose text is mostly outside links."""
        pairs = zip(self._text, self._links, strict=True)
        return Totals([text > 2 * links for text, links in pairs])

    @cached_property
    def controls(self) -> Totals:
        """The number of things to click or fill in, less links to places on the page."""
        counts = self._zeros()
        for element in self._elements.tagged("a", "button", "iframe", "input", "select"):
            counts[element.index] = not _IN_PAGE.match(element.get("href"))
        return Totals(counts)

    def opening_heading(self, element: Element) -> Element | None:
        """The heading with which its seen text starts, if any."""
        for each in self._elements[element.index : min(element.index + _A_FEW, element.end)]:
            if each.tag in HEADINGS and self.amounts.seen[each]:
                return each
            first = each.children[0] if self.amounts.seen.own[each.index] else None
            if isinstance(first, str) and not first.isspace():
                break
        return None

    def is_mostly_links(self, element: Element) -> bool:
        """Whether little of its text is outside links."""
        return self.amounts.linked[element] > _MOSTLY_LINKS * self.amounts.seen[element]

    def _is_data(self, table: Element) -> bool:
        """Whether it has rows and columns of its own, rather than laying out other things."""
        rows = cells = 0
        for element in self.inside(table):
            if element.tag == "table" and element is not table:
                return False
            rows += element.tag == "tr"
            if element.tag in ("td", "th"):
                cells += 1
                if self.amounts.seen[element] > max(_LONGEST_CELL, self.amounts.seen[table] / 2):
                    return False
        return cells > rows > 1 and table.keyword("role") != "presentation"

    def inside(self, element: Element) -> list[Element]:
        """`element` and all that it holds."""
        return self._elements[element.index : element.end]

    def teasers(self) -> Iterator[Element]:
        """Like siblings that each hold a linked title and a few lines about another page."""
        seen, linked = self.amounts.seen, self.amounts.linked
        titles = Totals(
            [
                links >= _SHORTEST_TEASER_TITLE and links > 0.9 * text
                for links, text in zip(self._links, self._text, strict=True)
            ]
        )
        alike: dict[tuple[Element | None, str, str], list[Element]] = defaultdict(list)
        for element in titles.having_any(self.shown):
            if (
                linked[element] < seen[element] < _LONGEST_TEASER
                and element.tag not in ("dl", "p", "section", "td", "tr", "ul")
                and not (self.verbatim[element] or element in self.inseparable)
                and not self.is_title_and_list(element)
            ):
                alike[element.parent, element.tag, element.get("class")[:6]].append(element)
        for group in alike.values():
            if len(group) >= _FEWEST_TEASERS:
                yield from group

    def is_title_and_list(self, element: Element) -> bool:
        """Whether it is a heading and then plain items, as a release in a changelog is."""
        heading = self.opening_heading(element)
        return heading is not None and self.is_over_plain_list(heading)

    def is_over_plain_list(self, heading: Element) -> bool:
        """Whether a list that is not all links comes right after `heading`."""
        end = heading.parent.end if heading.parent else 0
        return any(
            each.tag in ("ol", "ul") and each.parent is heading.parent and self.plain_lines[each]
            for each in self._elements[heading.end : min(heading.end + _A_FEW, end)]
        )

    def text_of(self, element: Element) -> str:
        """The seen text of a small element, such as a heading; nothing for a large one."""
        if element.end - element.index > _MOST_ELEMENTS_READ:
            return ""
        parts: list[str] = []
        pending: list[Element | str] = [element]
        while pending:
            node = pending.pop()
            if isinstance(node, str):
                parts.append(node)
            elif node.tag != "#comment" and self.amounts.seen[node]:
                is_seen = node not in self.amounts.why_unseen
                pending += [c for c in node.children[::-1] if is_seen or not isinstance(c, str)]
        return " ".join("".join(parts).split())


def _is_prose(block: Element, plain: int, links: int) -> bool:
    """Whether a block with this much text outside and inside links reads as sentences."""
    if 2 * plain < _SHORTEST_PROSE or block.tag in HEADINGS:
        return False
    is_long = plain >= _SHORTEST_PROSE or bool(_DENSE_SCRIPT.search(block.own_text()))
    return is_long and (links < 2 * plain or plain >= 2 * _SHORTEST_PROSE)
