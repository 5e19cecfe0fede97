"""How much text each part of a page shows and hides, counted once for every later stage."""

from __future__ import annotations

from collections.abc import Collection
from itertools import accumulate

from safefetch.reader.tree import Element, Elements
from safefetch.reader.visibility import Visibility

# Their text is a program or a label of the window, which no script would put on the page.
NOT_CONTENT = frozenset({"noscript", "script", "style", "template", "title"})


class Totals:
    """A number for each element, and its sum over any element's subtree in constant time."""

    def __init__(self, own: list[int]) -> None:
        self.own = own
        self._before = list(accumulate(own, initial=0))

    def __getitem__(self, element: Element) -> int:
        return self._before[element.end] - self._before[element.index]

    def having_any(self, elements: list[Element]) -> list[Element]:
        """Those of `elements` whose total is not nought."""
        before = self._before
        return [each for each in elements if before[each.end] != before[each.index]]

    def between(self, start: int, end: int) -> int:
        """The sum over the elements numbered from `start` up to `end`."""
        return self._before[end] - self._before[start]

    def without(self, left_out: Collection[Element]) -> Totals:
        """These totals, with nothing counted inside `left_out`."""
        if not left_out:
            return self
        own, done = self.own.copy(), 0
        for start, end in sorted([(element.index, element.end) for element in left_out]):
            if start >= done:
                own[start:end], done = [0] * (end - start), end
        return Totals(own)


class TextAmounts:
    """Lengths of text, in characters other than white space.

    Attributes:
        seen: Text that a person would see.
        linked: The part of `seen` that is inside links.
        unseen: Text that is hidden, apart from scripts, styles and the like.
        why_unseen: The reason, for each element whose own text is left out.
        is_in_link: By element number, whether it is a link or inside one.
    """

    def __init__(self, elements: Elements, visibility: Visibility) -> None:
        seen, linked, unseen = ([0] * len(elements) for _ in range(3))
        self.why_unseen: dict[Element, str] = {}
        self.is_in_link = [False] * len(elements)
        for link in elements.tagged("a"):
            if "href" in link.attributes and not self.is_in_link[link.index]:
                self.is_in_link[link.index : link.end] = [True] * (link.end - link.index)
        for element in [each for each in elements if each.has_text]:
            at = element.index
            if why := visibility.why_unseen(element):
                self.why_unseen[element] = why
                if element.tag not in NOT_CONTENT and why not in ("not_rendered", "template"):
                    unseen[at] = _length(element)
            else:
                seen[at] = _length(element)
                if self.is_in_link[at]:
                    linked[at] = seen[at]
        self.seen, self.linked, self.unseen = Totals(seen), Totals(linked), Totals(unseen)


def _length(element: Element) -> int:
    return len("".join(element.own_text().split()))
