"""Elements by what selectors ask for, so that a rule costs what it matches and not the page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from safefetch.reader.tree import Element

Candidates = Sequence[Element]  # in document order


class Index:
    def __init__(self, elements: list[Element]) -> None:
        self.elements = elements
        self._by_key: dict[str, list[Element]] = defaultdict(list)
        self._by_value: dict[str, dict[str, list[Element]]] = {}
        self._places: dict[tuple[Element | None, bool], dict[Element, tuple[int, int]]] = {}
        self._members: dict[str, set[Element]] = {}
        self._inherited: dict[str, list[str]] = {}
        self.classes_asked_for: set[str] = set()
        for element in elements:
            self._by_key[element.tag].append(element)
            for name in element.attributes:
                self._by_key[f"[{name}"].append(element)
            for name in set(element.classes()):
                self._by_key[f".{name}"].append(element)

    def with_tag(self, tag: str) -> Candidates:
        return self._by_key.get(tag, ())

    def with_class(self, name: str) -> Candidates:
        self.classes_asked_for.add(name)
        return self._by_key.get(f".{name}", ())

    def class_test(self, name: str) -> Callable[[Element], bool]:
        if name not in self._members:
            self._members[name] = set(self.with_class(name))
        return self._members[name].__contains__

    def inherited(self, name: str, default: str) -> list[str]:
        """For each element, attribute `name` of itself or of the nearest ancestor that has it."""
        if name not in self._inherited:
            values = self._inherited[name] = []
            for element in self.elements:
                above = values[element.parent.index] if element.parent else default
                values.append(element.keyword(name) or above)
        return self._inherited[name]

    def with_attribute(self, name: str) -> Candidates:
        return self._by_key.get(f"[{name}", ())

    def with_value(self, name: str, value: str) -> Candidates:
        """Those whose attribute `name` is `value`, in any letter case."""
        if name not in self._by_value:
            self._by_value[name] = defaultdict(list)
            for element in self.with_attribute(name):
                self._by_value[name][element.get(name).lower()].append(element)
        return self._by_value[name].get(value.lower(), ())

    def following(self, element: Element) -> Element | None:
        """The next sibling."""
        if element.parent is None or element.end == element.parent.end:
            return None
        return self.elements[element.end]

    def place(self, element: Element, *, of_type: bool) -> tuple[int, int]:
        """Which sibling it is, counted from the first and from the last."""
        key = element.parent, of_type
        if key not in self._places:
            groups: dict[str, list[Element]] = defaultdict(list)
            for sibling in element.parent.child_elements() if element.parent else [element]:
                groups[sibling.tag if of_type else ""].append(sibling)
            self._places[key] = {
                sibling: (number + 1, len(group) - number)
                for group in groups.values()
                for number, sibling in enumerate(group)
            }
        return self._places[key][element]
