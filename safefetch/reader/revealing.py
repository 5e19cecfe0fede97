"""The page as a person would see it once its scripts had run, though none is run.

Some of what arrives hidden is plainly the content: a streamed section, a whole page behind a
loading screen, a post in `<noscript>`, the panel of a tab. Those are shown. Only the element itself
is, so whatever is hidden inside it stays hidden.
"""

from __future__ import annotations

import re
from collections import Counter
from functools import cached_property

from safefetch.reader import tree
from safefetch.reader.css.cascade import Cascade
from safefetch.reader.findings import Findings
from safefetch.reader.panels import openable_panels
from safefetch.reader.streaming import with_sections_in_place
from safefetch.reader.text_amounts import TextAmounts
from safefetch.reader.tree import Element
from safefetch.reader.visibility import Visibility

# In characters, not counting white space.
_PLACEHOLDER = 20  # "Loading, please wait"
_NEARLY_EMPTY = 200
_SMALLEST_PAGE = 150
_MUCH_HIDDEN = 500

_TIMES_LARGER = 10
_MAX_ROUNDS = 6  # of containers inside containers, and of panels inside panels
_SCRIPT_CAN_SHOW = {"display", "hidden_attribute", "opacity", "visibility"}
_FRAME = {"footer", "header", "nav"}
_FRAME_ROLES = {"banner", "contentinfo", "navigation"}
_PAGE_MARKS = {"article", "h1", "h2", "main"}
_REACT_SEGMENT = re.compile(r".*S:[0-9a-f]+")
_TAG_OR_SPACE = re.compile(r"<[^<>]*+>|\s++")
_WAITING = re.compile(r"loading|please wait|javascript|one moment|just a moment", re.IGNORECASE)
_SENTENCE = re.compile(r"\w[.!?](?![.\w])|[\u3002\u0964]")


class Page:
    """A parsed page, with the verdict on each element and the amounts of text that follow."""

    def __init__(self, html: str, *, scripting: bool = True) -> None:
        self.elements = with_sections_in_place(tree.parse(html, scripting=scripting))
        self.visibility = Visibility(self.elements, Cascade(self.elements))
        if not scripting:
            self.visibility.reveal(self.elements.tagged("noscript"))
        self.amounts = TextAmounts(self.elements, self.visibility)

    def reveal(self, chosen: set[Element], *, unfold: bool = False) -> None:
        """Judge `chosen` as shown. With `unfold`, as given their full height too."""
        self.visibility.reveal(chosen, unfold=unfold)
        self.amounts = TextAmounts(self.elements, self.visibility)

    def outside_frame(self, lengths: list[int]) -> int:
        """The sum of `lengths` over all but the page's header, footer and navigation."""
        return sum(lengths) - sum(sum(lengths[each.index : each.end]) for each in self._frame)

    @cached_property
    def _frame(self) -> list[Element]:
        marked = self.elements.tagged(*_FRAME, or_having=["role"])
        frame = _outermost([e for e in marked if e.tag in _FRAME or e.get("role") in _FRAME_ROLES])
        # An article has a header of its own, and a header that is never closed holds the page.
        is_content = [False] * len(self.elements)
        for content in _outermost(self.elements.tagged("article", "main")):
            is_content[content.index : content.end] = [True] * (content.end - content.index)
        return [e for e in frame if e.tag == "nav" or not any(is_content[e.index : e.end])]


def as_seen(html: str, findings: Findings) -> Page:
    """Parse a page and reveal its content, noting in `findings` what was done or is missing."""
    page = Page(html)
    if _reveal_containers(page):
        _note_use(findings, "The visible page was nearly empty, so the text of a hidden container")
    elif unscripted := _without_scripts(html, page):
        page = unscripted
        _note_use(findings, "The visible page was nearly empty, so its hidden <noscript> text")
    for _ in range(_MAX_ROUNDS):
        panels = openable_panels(page.elements, page.amounts, page.visibility)
        panels -= page.visibility.unfolded
        if not panels:
            break
        page.reveal(panels, unfold=True)
    return page


def note_missing_text(page: Page, findings: Findings, *, is_empty: bool) -> None:
    """Say so if the page seems to need its scripts, or hides much of its text."""
    amounts = page.amounts
    seen = page.outside_frame(amounts.seen.own)
    if is_empty:
        findings.notes.append("The page shows no text. It may need JavaScript.")
    elif seen <= 2 * _NEARLY_EMPTY and _is_script_shell(page, seen):
        findings.notes.append("The page shows almost no text. It may need JavaScript.")
    if amounts.unseen[page.elements[0]] >= _MUCH_HIDDEN:
        # Hidden links are menus, which nobody misses.
        pairs = zip(amounts.unseen.own, amounts.is_in_link, strict=True)
        hidden = page.outside_frame([0 if is_link else length for length, is_link in pairs])
        if hidden >= max(_MUCH_HIDDEN, seen / 4):
            findings.notes.append(
                f"About {round(hidden, -2)} characters that the page hides from its readers were "
                "left out."
            )


def _note_use(findings: Findings, subject: str) -> None:
    findings.notes.append(f"{subject} was used.")
    findings.hide("container_used", findings.notes[-1])


def _is_script_shell(page: Page, seen: int) -> bool:
    """Whether it has a script, and shows only menus or a request to wait."""
    if not any("json" not in each.keyword("type") for each in page.elements.tagged("script")):
        return False
    amounts = page.amounts
    plain = [
        element
        for element in page.elements
        if amounts.seen.own[element.index] and not amounts.is_in_link[element.index]
    ]
    unlinked = seen - page.outside_frame(amounts.linked.own)
    if unlinked > _NEARLY_EMPTY:
        return False
    if any(_WAITING.search(element.own_text()) for element in plain):
        return True
    sentences = [0] * len(page.elements)
    for element in plain:
        sentences[element.index] = bool(_SENTENCE.search(element.own_text()))
    return unlinked <= 3 * _PLACEHOLDER and not page.outside_frame(sentences)


def _reveal_containers(page: Page) -> bool:
    """Show the hidden elements that hold the page itself, from the outside in."""
    is_revealed = False
    for _ in range(_MAX_ROUNDS):
        containers = _page_containers(page) - page.visibility.revealed
        if not containers:
            break
        page.reveal(containers)
        is_revealed = True
    return is_revealed


def _page_containers(page: Page) -> set[Element]:
    elements, amounts, why_unseen = page.elements, page.amounts, page.visibility.why_box_unseen
    seen = page.outside_frame(amounts.seen.own)
    if seen > _NEARLY_EMPTY:
        return set()
    containers = [
        element
        for element in elements
        if amounts.unseen[element]
        and why_unseen(element) in _SCRIPT_CAN_SHOW
        and not (element.parent and why_unseen(element.parent))
    ]
    if not containers:
        return set()
    largest = max(containers, key=amounts.unseen.__getitem__)
    if largest.tag in ("html", "body"):
        return {largest}
    # React sends a page as numbered segments.
    segments = [each for each in containers if _REACT_SEGMENT.fullmatch(each.get("id"))]
    chosen = segments if largest in segments else [largest]
    is_blank = amounts.seen[elements[0]] <= _PLACEHOLDER
    is_page = is_blank or chosen is segments or _has_page_structure(elements, chosen)
    length = sum(amounts.unseen[each] for each in chosen)
    return set(chosen) if is_page and length >= max(_SMALLEST_PAGE, seen * _TIMES_LARGER) else set()


def _without_scripts(html: str, page: Page) -> Page | None:
    """The page with scripts off, if that shows its content and the page with them does not."""
    sources = [element.own_text() for element in page.elements.tagged("noscript")]
    at_most = sum(len(_TAG_OR_SPACE.sub("", source)) for source in sources)
    if at_most < _SMALLEST_PAGE:
        return None
    seen = page.outside_frame(page.amounts.seen.own) - page.outside_frame(page.amounts.linked.own)
    if at_most <= seen:
        return None
    unscripted = Page(html, scripting=False)
    holders = _outermost(unscripted.elements.tagged("noscript"))
    length = sum(unscripted.amounts.seen[holder] for holder in holders)
    is_post = length > seen and _has_page_structure(unscripted.elements, holders)
    is_all = seen <= _NEARLY_EMPTY and length >= seen * _TIMES_LARGER
    return unscripted if length >= _SMALLEST_PAGE and (is_post or is_all) else None


def _outermost(elements: list[Element]) -> list[Element]:
    found: list[Element] = []
    for element in elements:
        if not (found and found[-1].holds(element)):
            found.append(element)
    return found


def _has_page_structure(elements: list[Element], containers: list[Element]) -> bool:
    tags = Counter(inner.tag for each in containers for inner in elements[each.index : each.end])
    return tags["p"] + tags["br"] // 2 >= 3 or not _PAGE_MARKS.isdisjoint(tags)
