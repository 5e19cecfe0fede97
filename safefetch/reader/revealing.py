"""Pages that arrive inside a hidden container, for a script to show."""

from __future__ import annotations

import re
from collections.abc import Collection
from itertools import accumulate

from safefetch.reader.tree import Element
from safefetch.reader.visibility import Visibility

# In characters, not counting white space.
_PLACEHOLDER = 20  # "Loading, please wait"
_NEARLY_EMPTY = 200
_SMALLEST_PAGE = 150
_TIMES_LARGER = 10

_SCRIPT_CAN_SHOW = {"display", "hidden_attribute", "opacity", "visibility"}
_NOT_TEXT = {"noscript", "script", "style", "template", "title"}
_FRAME = {"footer", "header", "nav"}
_PAGE_MARKS = {"article", "h1", "h2", "main"}
_REACT_SEGMENT = re.compile(r".*S:[0-9a-f]+")


def seen_length(
    elements: list[Element], visibility: Visibility, outside: Collection[str] = _FRAME
) -> int:
    """How much text is seen outside the page's frame. Counting stops once it is plenty."""
    total = at = 0
    while at < len(elements) and total <= _NEARLY_EMPTY * _TIMES_LARGER:
        element = elements[at]
        if element.tag in outside:
            at = element.end
            continue
        if (length := _length(element)) and not visibility.why_unseen(element):
            total += length
        at += 1
    return total


def is_nearly_empty(seen: int) -> bool:
    return seen <= _NEARLY_EMPTY


def outweighs(length: int, seen: int) -> bool:
    return length >= max(_SMALLEST_PAGE, seen * _TIMES_LARGER)


def page_containers(elements: list[Element], visibility: Visibility, seen: int) -> set[Element]:
    """The hidden elements that hold the page itself, if there are any."""
    lengths = [0] * (len(elements) + 1)
    at = 0
    while at < len(elements):
        element = elements[at]
        lengths[at + 1] = 0 if element.tag in _NOT_TEXT else _length(element)
        at = element.end if element.tag in _NOT_TEXT else at + 1
    before = list(accumulate(lengths))

    def length(container: Element) -> int:
        return before[container.end] - before[container.index]

    containers = [
        element
        for element in elements
        if visibility.why_box_unseen(element) in _SCRIPT_CAN_SHOW
        and not (element.parent and visibility.why_box_unseen(element.parent))
    ]
    if not containers:
        return set()
    largest = max(containers, key=length)
    if largest.tag in ("html", "body"):
        return {largest} if length(largest) and not seen else set()
    # React sends a page as numbered segments.
    segments = [each for each in containers if _REACT_SEGMENT.fullmatch(each.get("id"))]
    chosen = segments if largest in segments else [largest]
    inside = [element for each in chosen for element in elements[each.index : each.end]]
    is_blank = seen_length(elements, visibility, outside=()) <= _PLACEHOLDER
    is_page = is_blank or chosen is segments or _has_page_structure(inside)
    return set(chosen) if is_page and outweighs(sum(map(length, chosen)), seen) else set()


def _has_page_structure(elements: list[Element]) -> bool:
    tags = [element.tag for element in elements]
    return tags.count("p") >= 3 or not _PAGE_MARKS.isdisjoint(tags)


def _length(element: Element) -> int:
    return sum(map(len, element.own_text().split()))
