"""Finding the elements that a selector matches, in time linear in the page at worst.

lexbor has a matcher, but it misses `:is(.a) p` when `.a` is not the parent, and a chain of
descendant combinators takes it exponential time.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

from safefetch.reader.css.index import Candidates, Index
from safefetch.reader.tree import Element

Test = Callable[[Element], bool]

_FEW = 3  # candidates, which are quicker to test than to narrow down
_position = attrgetter("index")
_STEP_BACK: dict[str, Callable[[Element], Element | None]] = {
    " ": attrgetter("parent"),
    ">": attrgetter("parent"),
    "~": attrgetter("previous"),
    "+": attrgetter("previous"),
}


@dataclass
class Compound:
    """Conditions on one element, and the combinator that ties it to the compound before."""

    combinator: str
    candidates: Candidates
    tests: list[Test] = field(default_factory=list)

    def require(self, test: Test, candidates: Candidates | None = None) -> None:
        """Add a test. `candidates`, if given, are all the elements that can pass it."""
        self.tests.append(test)
        if candidates is not None and len(candidates) < len(self.candidates):
            self.candidates = candidates

    def accepts(self, element: Element) -> bool:
        """Whether `element` passes every test."""
        for test in self.tests:  # noqa: SIM110 (the hottest loop; `all` takes twice as long)
            if not test(element):
                return False
        return True


@dataclass
class Selector:
    """A chain of compounds, of which the last describes the element that is styled."""

    index: Index
    compounds: list[Compound] = field(default_factory=list)
    specificity: int = 0
    pseudo_element: str = ""
    _reached: dict[tuple[int, Element], bool] = field(default_factory=dict)
    _selected: list[Element] | None = None

    def select(self) -> list[Element]:
        """The elements that match, in document order."""
        if self._selected is None:
            self._selected = self._select()
        return self._selected

    def _select(self) -> list[Element]:
        if not all([compound.candidates for compound in self.compounds]):  # noqa: C419
            return []
        if len(self.compounds) == 1:
            passing: Iterable[Element] = self.compounds[0].candidates
            for test in self.compounds[0].tests:
                passing = list(filter(test, passing))
            return list(passing)
        found = list(filter(self.matches, self._candidates()))
        self._reached.clear()
        return found

    def matches(self, element: Element) -> bool:
        """Whether the whole chain holds, ending at `element`."""
        return self._matches_at(len(self.compounds) - 1, element)

    @cached_property
    def anchors(self) -> set[Element]:
        """The elements of which `:has()` with this selector is true."""
        found: Iterable[Element] = self.compounds[-1].candidates
        reached: set[Element] = set()
        for compound in reversed(self.compounds):
            step, reached = _STEP_BACK[compound.combinator], set()
            for element in filter(compound.accepts, found):
                other = step(element)
                while other is not None and other not in reached:
                    reached.add(other)
                    other = step(other) if compound.combinator in " ~" else None
            found = reached
        return reached

    def _matches_at(self, number: int, element: Element) -> bool:
        compound = self.compounds[number]
        for test in compound.tests:
            if not test(element):
                return False
        if number == 0:
            return True
        step = _STEP_BACK[compound.combinator]
        other = step(element)
        if compound.combinator in ">+":
            return other is not None and self._matches_at(number - 1, other)
        passed, found = [], False
        while other is not None and not found:
            key = number, other
            if key in self._reached:
                found = self._reached[key]
                break
            passed.append(key)
            found = self._matches_at(number - 1, other)
            other = step(other)
        self._reached.update(dict.fromkeys(passed, found))
        return found

    def _candidates(self) -> Candidates:
        """Start from the rarest compound, and keep to the part of the page that it leads to."""
        if len(self.compounds[-1].candidates) <= _FEW:
            return self.compounds[-1].candidates
        sizes = [
            (len(compound.candidates), -number) for number, compound in enumerate(self.compounds)
        ]
        rarest = -min(sizes)[1]
        found = self.compounds[rarest].candidates
        for compound in self.compounds[rarest + 1 :]:
            if compound.combinator == "+":
                found = sorted(filter(None, map(self.index.following, found)), key=_position)
            else:
                found = list(_within(compound.candidates, _spans(found, compound.combinator)))
        return found


def _spans(elements: Candidates, combinator: str) -> list[tuple[int, int]]:
    if combinator == "~":
        return sorted((element.end, element.parent.end) for element in elements if element.parent)
    return [(element.index + 1, element.end) for element in elements]


def _within(candidates: Candidates, spans: list[tuple[int, int]]) -> Iterator[Element]:
    done = 0
    for start, end in spans:
        if end > done:
            first = bisect_left(candidates, max(start, done), key=_position)
            yield from candidates[first : bisect_left(candidates, end, key=_position)]
            done = end
