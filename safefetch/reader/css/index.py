"""Elements by what selectors ask for, so that a rule costs what it matches and not the page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter

from safefetch.reader.tree import Element, Elements

Candidates = Sequence[Element]  # in document order

_position = attrgetter("index")


class Index:
    """The elements of one page, by tag, class and attribute. Each table is made when first used."""

    def __init__(self, elements: Elements) -> None:
        self.elements = elements
        self._by_class: dict[str, list[Element]] = {}
        self._by_value: dict[str, dict[str, list[Element]]] = {}
        self._places: dict[tuple[Element | None, bool], dict[Element, tuple[int, int]]] = {}
        self._members: dict[str, set[Element]] = {}
        self._inherited: dict[str, list[str]] = {}
        # These two hold names as a selector writes them: ".name" and "#name".
        self.classes_and_ids: set[str] = set()
        self.named_by_rules: set[str] = set()
        self._by_id: dict[str, list[Element]] = defaultdict(list)
        alike: dict[str, list[Element]] = defaultdict(list)  # by the whole class attribute
        for element in elements.by_attribute.get("class", ()):
            alike[element.attributes["class"] or ""].append(element)
        for element in elements.by_attribute.get("id", ()):
            self._by_id[f"#{element.get('id')}"].append(element)
        self._groups_by_class: dict[str, list[list[Element]]] = defaultdict(list)
        for group in alike.values():
            for name in set(group[0].classes()):
                self._groups_by_class[f".{name}"].append(group)
        self.classes_and_ids.update(self._groups_by_class, self._by_id)

    def with_unnamed_class(self) -> set[Element]:
        """Those with a class that no rule so far has named."""
        unnamed = self._groups_by_class.keys() - self.named_by_rules
        return set().union(*chain.from_iterable(map(self._groups_by_class.__getitem__, unnamed)))

    def with_tag(self, tag: str) -> Candidates:
        """Those with this tag, given in lower case."""
        return self.elements.by_tag.get(tag, ())

    def with_id(self, name: str) -> Candidates:
        """Those with this id. A careless page has several."""
        return self._by_id.get(f"#{name}", ())

    def with_class(self, name: str) -> Candidates:
        """Those with this class."""
        if name not in self._by_class:
            groups = self._groups_by_class.get(f".{name}", ())
            self._by_class[name] = (
                groups[0] if len(groups) == 1 else sorted(chain(*groups), key=_position)
            )
        return self._by_class[name]

    def class_test(self, name: str) -> Callable[[Element], bool]:
        """A test for the class that splits no attribute again."""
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
        """Those that have the attribute, whatever its value."""
        return self.elements.by_attribute.get(name, ())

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
