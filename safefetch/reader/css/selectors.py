"""Selectors, from CSS tokens to tests on the elements of one page."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from tinycss2.nth import parse_nth  # type: ignore[import-untyped]

from safefetch.reader.css.index import Candidates, Index
from safefetch.reader.css.matching import Compound, Selector, Test
from safefetch.reader.css.syntax import cached_if_short
from safefetch.reader.css.values import Token, significant, split, tokenize
from safefetch.reader.tags import names
from safefetch.reader.tree import Element

_ID, _CLASS, _TAG = 1 << 40, 1 << 20, 1

_COMPARISONS: dict[str, Callable[[str, str], bool]] = {
    "=": lambda actual, wanted: actual == wanted,
    "~=": lambda actual, wanted: wanted in actual.split(),
    "|=": lambda actual, wanted: f"{actual}-".startswith(f"{wanted}-"),
    "^=": lambda actual, wanted: bool(wanted) and actual.startswith(wanted),
    "$=": lambda actual, wanted: bool(wanted) and actual.endswith(wanted),
    "*=": lambda actual, wanted: bool(wanted) and wanted in actual,
}
_CASELESS_ATTRIBUTES = {"align", "dir", "lang", "method", "rel", "target", "type"}
_CONTROLS = {"button", "fieldset", "input", "optgroup", "option", "select", "textarea"}
_STATES: dict[str, Test] = {
    "any-link": lambda element: element.tag == "a" and "href" in element.attributes,
    "checked": lambda element: not element.attributes.keys().isdisjoint(("checked", "selected")),
    "defined": lambda _element: True,
    "disabled": lambda element: element.tag in _CONTROLS and "disabled" in element.attributes,
    "empty": lambda element: not element.own_text() and element.end == element.index + 1,
    "enabled": lambda element: element.tag in _CONTROLS and "disabled" not in element.attributes,
    "open": lambda element: "open" in element.attributes,
    "read-only": lambda element: element.tag not in ("input", "textarea"),
    "required": lambda element: "required" in element.attributes,
    "root": lambda element: element.parent is None,
}
_ALIASES = {"link": "any-link", "scope": "root"}
_POINTING = {"active", "focus", "focus-visible", "focus-within", "hover"}
_AFTER_A_CLICK: dict[str, Test] = {
    "checked": lambda element: element.tag == "input",
    "open": lambda element: element.tag == "details",
    "target": lambda element: "id" in element.attributes,
}
_NEVER_AT_FIRST = _POINTING | names(
    "-webkit-any-link -webkit-autofill -webkit-full-screen autofill default fullscreen "
    "host host-context in-range indeterminate invalid modal optional out-of-range "
    "placeholder-shown popover-open read-write state target user-invalid user-valid valid "
    "visited"
)
_OLD_PSEUDO_ELEMENTS = {"after", "before", "first-letter", "first-line"}
_BLANKS = r"[ \t\n\r]*+"
_PLAIN_NAME = r"[a-zA-Z_][\w-]*+"
_PLAIN = re.compile(
    rf"{_BLANKS}[.#]?{_PLAIN_NAME}(?:{_BLANKS}[>+~]?{_BLANKS}[.#]?{_PLAIN_NAME})*+{_BLANKS}",
    re.ASCII,
)
_PLAIN_PIECE = re.compile(rf"([\s>+~]*+)([.#]?)({_PLAIN_NAME})", re.ASCII)
_tokens = cached_if_short(tokenize)
_POSITIONAL = re.compile(r"(first|last|only|nth|nth-last)-(child|of-type)")


class InvalidSelector(Exception):
    """A browser would ignore the rule."""


@dataclass
class SelectorParser:
    """`parents` is what `&` stands for. With `interacting`, menus and tabs count as opened."""

    index: Index
    parents: Sequence[Selector] = ()
    interacting: bool = False
    saw_interaction: bool = False
    _saw_parent: bool = False

    def parse(self, texts: list[str]) -> list[Selector]:
        """The selectors of one list. Raises `InvalidSelector` if any of them is not valid."""
        selectors = []
        for text in texts:
            self._saw_parent = False
            if _PLAIN.fullmatch(text):
                selector = self._plain(text)
            else:
                selector = self._complex(_tokens(text), is_outermost=True)
            is_relative = selector.compounds[0].combinator != " "
            if self.parents and (is_relative or not self._saw_parent):
                selector.compounds.insert(0, Compound(" ", self.index.elements))
                selector.specificity += self._any_of(selector.compounds[0], self.parents)
            elif is_relative:
                raise InvalidSelector
            selectors.append(selector)
        return selectors

    def _plain(self, text: str) -> Selector:
        """Most selectors are only tags, classes and ids, and need no tokenizer."""
        selector = Selector(self.index)
        for combinator, mark, name in _PLAIN_PIECE.findall(f" {text}"):
            if combinator:
                selector.compounds.append(Compound(combinator.strip() or " ", self.index.elements))
            selector.specificity += self._named(selector.compounds[-1], mark, name)
        return selector

    def _named(self, compound: Compound, mark: str, name: str) -> int:
        """Require a class, an id or with no `mark` a tag, and return its specificity."""
        if mark == ".":
            compound.require(self.index.class_test(name), self.index.with_class(name))
            return _CLASS
        if mark == "#":
            compound.require(lambda e: e.get("id") == name, self.index.with_id(name))
            return _ID
        tag = name.lower()
        compound.require(lambda element: element.tag == tag, self.index.with_tag(tag))
        return _TAG

    def _complex(self, part: list[Token], *, is_outermost: bool = False) -> Selector:
        selector = Selector(self.index)
        groups = _compound_tokens(part)
        for number, (combinator, tokens) in enumerate(groups, 1):
            compound = Compound(combinator, self.index.elements)
            selector.compounds.append(compound)
            is_subject = is_outermost and number == len(groups)
            try:
                while tokens:
                    selector.specificity += self._simple(tokens, selector, is_subject)
            except IndexError:
                raise InvalidSelector from None
        return selector

    def _simple(self, tokens: deque[Token], selector: Selector, is_subject: bool) -> int:
        """Consume one simple selector, and return its specificity."""
        compound = selector.compounds[-1]
        token = tokens.popleft()
        if token == "*" or token == "|":
            return 0
        if token.type == "ident":
            return self._named(compound, "", token.lower_value)
        if token.type == "hash" and token.is_identifier:
            return self._named(compound, "#", token.value)
        if token == "." and tokens[0].type == "ident":
            return self._named(compound, ".", tokens.popleft().value)
        if token.type == "[] block":
            compound.require(*self._attribute(significant(token.content)))
            return _CLASS
        if token == "&":
            self._saw_parent = True
            return self._any_of(compound, self.parents)
        if token != ":":
            raise InvalidSelector
        is_element = tokens[0] == ":" and bool(tokens.popleft())
        token = tokens.popleft()
        if token.type not in ("ident", "function"):
            raise InvalidSelector
        name = token.lower_value if token.type == "ident" else token.lower_name
        if is_element or name in _OLD_PSEUDO_ELEMENTS:
            if name.startswith(("-moz-", "-ms-")):
                raise InvalidSelector
            selector.pseudo_element = name
            return _TAG
        if token.type == "function":
            return self._function(name, token.arguments, compound)
        if name == "root":
            compound.candidates = compound.candidates[:1]
        compound.require(self._state(name, is_subject))
        return _CLASS

    def _attribute(self, tokens: list[Token]) -> tuple[Test, Candidates]:
        if tokens[0].type != "ident":
            raise InvalidSelector
        name = tokens[0].lower_value
        candidates = self.index.with_attribute(name)
        if len(tokens) == 1 and name == "open":
            return self._state(name, is_subject=False), self.index.elements
        if len(tokens) == 1:
            return lambda element: name in element.attributes, candidates
        compare = _COMPARISONS.get(tokens[1].serialize())
        if compare is None or tokens[2].type not in ("ident", "string"):
            raise InvalidSelector
        caseless = name in _CASELESS_ATTRIBUTES or (tokens[-1].serialize() in "iI" and tokens[3:])
        fold = str.lower if caseless else str
        wanted = fold(tokens[2].value)
        if tokens[1] == "=":
            candidates = self.index.with_value(name, wanted)
        return lambda e: name in e.attributes and compare(fold(e.get(name)), wanted), candidates

    def _state(self, name: str, is_subject: bool) -> Test:
        # Text that shows only once it is itself pointed at cannot be found in order to point at it.
        if name in _AFTER_A_CLICK or (name in _POINTING and not is_subject):
            self.saw_interaction = True
            if self.interacting:
                return _AFTER_A_CLICK.get(name, lambda _element: True)
        if test := _STATES.get(_ALIASES.get(name, name)):
            return test
        if name in _NEVER_AT_FIRST:
            return lambda _element: False
        position = _POSITIONAL.fullmatch(name)
        if position is None or name.startswith("nth"):
            raise InvalidSelector
        ends = {"first": (0,), "last": (1,), "only": (0, 1)}[position[1]]
        of_type = position[2] == "of-type"
        return lambda e: all(self.index.place(e, of_type=of_type)[end] == 1 for end in ends)

    def _function(self, name: str, arguments: list[Token], compound: Compound) -> int:
        if name in ("is", "where", "-webkit-any"):
            specificity = self._any_of(compound, self._forgiving(arguments))
            return 0 if name == "where" else specificity
        if name in ("not", "has"):
            inner = [self._complex(part) for part in split(arguments, ",")]
            if name == "not":
                compound.require(lambda element: not any(s.matches(element) for s in inner))
            else:
                compound.require(lambda element: any(element in s.anchors for s in inner))
            return max(selector.specificity for selector in inner)
        if name in ("lang", "dir"):
            wanted = significant(arguments)[0].serialize().strip('"').lower()
            language = self.index.inherited(name, "ltr" if name == "dir" else "")
            compound.require(lambda element: _COMPARISONS["|="](language[element.index], wanted))
        elif name.startswith("nth") and _POSITIONAL.fullmatch(name):
            return self._nth(name, arguments, compound)
        elif name in _NEVER_AT_FIRST:
            compound.require(lambda _element: False, ())
        else:
            raise InvalidSelector
        return _CLASS

    def _nth(self, name: str, arguments: list[Token], compound: Compound) -> int:
        words = [token.lower_value if token.type == "ident" else "" for token in arguments]
        cut = words.index("of") if "of" in words else len(words)
        if (formula := parse_nth(arguments[:cut])) is None:
            raise InvalidSelector
        among = [self._complex(part) for part in split(arguments[cut + 1 :], ",") if words[cut:]]
        step, first = formula
        from_last = "last" in name

        @cache
        def places_among(parent: Element) -> dict[Element, int]:
            chosen = [e for e in parent.child_elements() if any(s.matches(e) for s in among)]
            return {e: n for n, e in enumerate(reversed(chosen) if from_last else chosen, 1)}

        def test(element: Element) -> bool:
            if among:
                place = places_among(element.parent).get(element, 0) if element.parent else 0
            else:
                place = self.index.place(element, of_type=name.endswith("type"))[from_last]
            turns, rest = divmod(place - first, step) if step else (0, place - first)
            return bool(place and turns >= 0 and not rest)

        compound.require(test)
        return _CLASS + max((selector.specificity for selector in among), default=0)

    def _forgiving(self, arguments: list[Token]) -> list[Selector]:
        selectors = []
        for part in split(arguments, ","):
            try:
                selectors.append(self._complex(part))
            except InvalidSelector:
                continue
        return selectors

    def _any_of(self, compound: Compound, selectors: Sequence[Selector]) -> int:
        selectors = [selector for selector in selectors if not selector.pseudo_element]
        groups = [selector.compounds[-1].candidates for selector in selectors]
        candidates = groups[0] if len(groups) == 1 else None
        if candidates is None and sum(map(len, groups)) < len(compound.candidates):
            candidates = sorted(set().union(*groups), key=lambda element: element.index)
        compound.require(lambda element: any(s.matches(element) for s in selectors), candidates)
        return max((selector.specificity for selector in selectors), default=0)


def _compound_tokens(tokens: list[Token]) -> list[tuple[str, deque[Token]]]:
    groups: list[tuple[str, deque[Token]]] = []
    pending = " "
    for token in tokens:
        if token.type == "whitespace":
            pending = pending or " "
        elif token.type == "literal" and token.value in (">", "+", "~"):
            if pending.strip():
                raise InvalidSelector
            pending = token.value
        else:
            if pending:
                groups.append((pending, deque()))
            groups[-1][1].append(token)
            pending = ""
    if pending.strip() or not groups:
        raise InvalidSelector
    return groups
