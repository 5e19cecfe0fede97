"""Which declarations win on each element, from `<style>`, `style=` and older attributes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from functools import cached_property
from itertools import count
from math import inf
from typing import NamedTuple

import tinycss2  # type: ignore[import-untyped]

from safefetch.reader.css import media
from safefetch.reader.css.index import Index
from safefetch.reader.css.matching import Selector
from safefetch.reader.css.media import ALL_VIEWS, INTERACTING_VIEWS, VIEWS, View
from safefetch.reader.css.properties import Declaration, parse_declarations
from safefetch.reader.css.screening import may_matter, worth_parsing
from safefetch.reader.css.selectors import InvalidSelector, SelectorParser
from safefetch.reader.css.syntax import cached_if_short, statements
from safefetch.reader.css.values import Token, significant, split, tokenize, word
from safefetch.reader.tree import Element, Elements

BACKDROP = "::backdrop"  # a background painted by ::before or ::after

_HINTS = {"bgcolor": "background-color", "background": "background-image"}
_SVG_HINTS = {
    name: name for name in ("display", "fill", "font-size", "opacity", "stroke", "visibility")
}
_SIZE_HINTS = {"width": "width", "height": "height"}
_HINTS_BY_TAG = {
    **dict.fromkeys(("table", "tbody", "td", "tfoot", "th", "thead", "tr", "marquee"), _HINTS),
    **dict.fromkeys(("a", "g", "text", "textpath", "tspan"), _SVG_HINTS),
    **dict.fromkeys(("iframe", "img"), _SIZE_HINTS),
    "body": _HINTS | {"text": "color"},
    "font": {"color": "color"},
    "svg": _SVG_HINTS | _SIZE_HINTS,
}
_STYLING_ATTRIBUTES = {"style"}.union(*_HINTS_BY_TAG.values())
_MAX_NESTING = 32  # rules inside rules; each level scans its text again
_PLAIN_AT_KEYWORD = re.compile(r"@([\w-]++)(?!\\)")
_CONTAINER_NAME = re.compile(r"^\s*+[\w-]++(?!\()")
_BARE_HEX = re.compile(r"[0-9a-f]{6}")


class Block(NamedTuple):
    """The declarations of one rule, and the rank that they have in the cascade."""

    layer: tuple[float, ...]
    specificity: int
    order: int
    views: frozenset[View]
    body: str  # tokenized only once an element that it matches is judged
    is_for_pseudo_element: bool


class _Context(NamedTuple):
    """What the rules round a rule say about where it applies."""

    scope: Element | None
    views: frozenset[View]
    layer: tuple[float, ...] = ()
    parents: Sequence[Selector] = ()
    interacting: bool | None = None  # undecided until a selector depends on it


class Cascade:
    """The style rules of one page, each matched to its elements."""

    def __init__(self, elements: Elements) -> None:
        self._elements = elements
        self._blocks: dict[Element, list[Block]] = defaultdict(list)
        self._order = count()
        self._depth = 0  # of the rule that is being read
        self._layers: dict[tuple[tuple[float, ...], str], int] = {}
        self._parsed: dict[str, list[Declaration]] = {}
        # A sheet repeats its selectors for each screen size.
        self._selectors: dict[Hashable, tuple[list[Selector], bool]] = {}
        self._conditions: set[frozenset[View]] = set()
        self._keyframes: dict[str, list[str]] = defaultdict(list)
        self._animated: dict[str, set[str]] = {}
        self.has_linked_sheet = False
        self.is_dark = False
        for element in elements.tagged("link", "meta", "style"):
            self._read_element(element)

    @cached_property
    def index(self) -> Index:
        """Made only for a page that has style rules."""
        return Index(self._elements)

    def views(self) -> list[View]:
        """One view for each different way in which the page's rules apply."""
        conditions = list(self._conditions)
        distinct: dict[tuple[bool, ...], View] = {}
        for view in VIEWS:
            distinct.setdefault(tuple(view in views for views in conditions), view)
        return list(distinct.values())

    @cached_property
    def with_foreign_class(self) -> set[Element]:
        """The elements with a class that only a sheet we have not seen can give a meaning."""
        if not self.has_linked_sheet:
            return set()
        if not any(self._declarations(b) for blocks in self._blocks.values() for b in blocks):
            return set(self._elements.by_attribute.get("class", ()))
        return self.index.with_unnamed_class()

    @cached_property
    def styled(self) -> set[Element]:
        """The elements that may have declarations."""
        return {*self._blocks, *self._elements.tagged(or_having=_STYLING_ATTRIBUTES)}

    def animated(self, animation: str) -> set[str]:
        """The properties that the `@keyframes` of this name change."""
        if animation not in self._animated:
            frames = [each for body in self._keyframes[animation] for _, each in statements(body)]
            changed = {each.name for frame in frames if frame for each in self._parse(frame)}
            self._animated[animation] = changed
        return self._animated[animation]

    def signature(self, element: Element, view: View) -> Hashable:
        """Equal for elements that have the same declarations; `None` for one that has none."""
        attributes = element.attributes
        hints = _HINTS_BY_TAG.get(element.tag, ()) if attributes else ()
        blocks = self._blocks.get(element)
        if not (blocks or hints or "style" in attributes):
            return None
        return (
            attributes.get("style"),
            tuple([block.order for block in blocks if view in block.views]) if blocks else None,
            tuple([attributes.get(name) for name in hints]) if hints else None,
        )

    def is_constant(self, element: Element, names: Container[str]) -> bool:
        """Whether the properties in `names` depend on neither the view nor a variable."""
        groups = [(self._parse(element.get("style")), True)]
        for block in self._blocks.get(element, ()):
            groups.append((self._declarations(block), block.views == ALL_VIEWS))
        return (
            all(
                is_in_all_views and not each.shorthand
                for declarations, is_in_all_views in groups
                for each in declarations
                if each.name in names
            )
            and "display" not in element.attributes
        )  # in a drawing, it is a declaration too

    def declared(self, element: Element, view: View) -> dict[str, Declaration]:
        """The winning declaration for each property that is set on `element`."""
        hints = _HINTS_BY_TAG.get(element.tag)
        blocks = self._blocks.get(element)
        inline = element.attributes.get("style")
        if not (hints or blocks or inline):
            return {}
        winners = {each.name: each for each in self._hinted(element, hints)} if hints else {}
        ranked = sorted([b for b in blocks or () if view in b.views])  # no two have one `order`
        own = self._parse(inline) if inline else []
        important = []
        for block in ranked:
            for declaration in self._declarations(block):
                winners[declaration.name] = declaration
                if declaration.important:
                    important.append((block.layer, declaration))
        if not (own or important):
            return winners
        winners.update((each.name, each) for each in own)
        # Among important declarations the order of layers is reversed.
        important.sort(key=lambda pair: pair[0], reverse=True)
        winners.update((each.name, each) for _, each in important)
        winners.update((each.name, each) for each in own if each.important)
        return winners

    def _declarations(self, block: Block) -> list[Declaration]:
        found = self._parse(block.body)
        if not block.is_for_pseudo_element:
            return found
        painted = [
            each
            for each in found
            if each.name.startswith("background")
            and word(each.value[0]) not in ("none", "transparent")
        ]
        return [Declaration(BACKDROP, each.value) for each in painted[:1]]

    def _hinted(self, element: Element, hints: dict[str, str]) -> list[Declaration]:
        found = []
        for attribute in element.attributes:
            if attribute in hints and (value := element.keyword(attribute)):
                if attribute == "background":
                    value = "url()"
                elif _BARE_HEX.fullmatch(value) and hints[attribute].endswith("color"):
                    value = f"#{value}"
                found += self._parse(f"{hints[attribute]}:{value.partition(';')[0]}")
        return found

    def _parse(self, css: str) -> list[Declaration]:
        if css not in self._parsed:
            try:
                self._parsed[css] = parse_declarations(css)
            except RecursionError:  # browsers, too, give up on a value this deep
                self._parsed[css] = []
        return self._parsed[css]

    def _read_element(self, element: Element) -> None:
        if element.tag == "meta":
            if element.keyword("name") == "color-scheme":
                schemes = element.keyword("content").split()
                self.is_dark = "dark" in schemes and "light" not in schemes
            return
        views = media.views_matching(element.get("media"))
        if element.tag == "link":
            is_sheet = (
                "stylesheet" in element.keyword("rel").split() or element.get("as") == "style"
            )
            self.has_linked_sheet |= is_sheet and (bool(views) or "onload" in element.attributes)
        elif views and element.keyword("type") in ("", "text/css"):
            rules = statements(element.own_text(), is_sheet=True)
            self._read_rules(rules, _Context(element.scope, views))

    def _read_rules(self, rules: Iterable[tuple[str, str | None]], context: _Context) -> None:
        index = self.index
        for head, body in rules:
            try:
                if head[:1] == "@":
                    self._read_at_rule(head, body or "", context)
                elif body and (selectors := worth_parsing(head, index)):
                    self._read_style_rule(selectors, body, context)
            except RecursionError:  # browsers, too, give up on a rule this deep
                continue

    def _read_at_rule(self, head: str, body: str, context: _Context) -> None:
        name, prelude = _at_rule(head)
        if name == "import":
            self.has_linked_sheet = True
        elif name == "layer":
            for layer_name in split(significant(tokenize(prelude)), ","):
                layer = self._layer(context.layer, layer_name)
            self._read_block(body, context._replace(layer=layer))
        elif name in ("media", "container"):
            query = _CONTAINER_NAME.sub("", prelude) if name == "container" else prelude
            if views := context.views & media.views_matching(query):
                self._read_block(body, _Context(context.scope, views, *context[2:]))
        elif name == "supports" and media.is_supported(prelude):
            self._read_block(body, context)
        elif name == "scope" and (roots := significant(tokenize(prelude))[:1]):
            if roots[0].type == "() block":
                selectors = worth_parsing(tinycss2.serialize(roots[0].content), self.index)
                self._read_style_rule(selectors, body, context)
        elif name in ("keyframes", "-webkit-keyframes"):
            self._keyframes[tinycss2.serialize(tokenize(prelude)).strip(' \t\r\n"')].append(body)

    def _layer(self, outer: tuple[float, ...], name: list[Token]) -> tuple[float, ...]:
        for part in split(name, "."):
            label = tinycss2.serialize(part) or f" {len(self._layers)}"
            outer = (*outer, self._layers.setdefault((outer, label), len(self._layers)))
        return outer

    def _read_style_rule(self, selector_list: list[str], body: str, context: _Context) -> None:
        if "{" not in body and not may_matter(selector_list, body):
            return
        selectors, saw_interaction = self._parse_selectors(selector_list, context)
        if saw_interaction and context.interacting is None:
            for interacting, views in (
                (False, context.views - INTERACTING_VIEWS),
                (True, context.views & INTERACTING_VIEWS),
            ):
                either = context._replace(views=views, interacting=interacting)
                self._read_style_rule(selector_list, body, either)
        elif "{" not in body and "@" not in body:
            for selector in selectors:
                self._apply(selector, body, context)
        elif any(all(compound.candidates for compound in s.compounds) for s in selectors):
            self._read_block(body, context._replace(parents=selectors))

    def _parse_selectors(self, texts: list[str], context: _Context) -> tuple[list[Selector], bool]:
        """The selectors, or none if one is invalid, and whether they depend on interaction."""
        key = bool(context.interacting), *texts
        if not context.parents and key in self._selectors:
            return self._selectors[key]
        parser = SelectorParser(self.index, context.parents, bool(context.interacting))
        try:
            parsed = parser.parse(texts), parser.saw_interaction
        except InvalidSelector:
            parsed = [], False
        if not context.parents:
            self._selectors[key] = parsed
        return parsed

    def _read_block(self, body: str, context: _Context) -> None:
        for selector in context.parents:
            self._apply(selector, body, context)
        if self._depth < _MAX_NESTING and ("{" in body or "@" in body):
            self._depth += 1
            try:
                self._read_rules(statements(body), context)
            finally:
                self._depth -= 1

    def _apply(self, selector: Selector, body: str, context: _Context) -> None:
        if selector.pseudo_element not in ("", "before", "after"):
            return
        matched = [element for element in selector.select() if element.scope is context.scope]
        if not matched:
            return
        layer = (*context.layer, inf)  # a layer's own rules outrank those of the layers inside it
        rank = layer, selector.specificity, next(self._order)
        block = Block(*rank, context.views, body, bool(selector.pseudo_element))
        for element in matched:
            self._blocks[element].append(block)
        self._conditions.add(context.views)


@cached_if_short
def _at_rule(head: str) -> tuple[str, str]:
    """The name of an at-rule, in lower case, and the text after it."""
    if plain := _PLAIN_AT_KEYWORD.match(head):
        return plain[1].lower(), head[plain.end() :]
    keyword, *rest = tokenize(head)
    return keyword.lower_value if keyword.type == "at-keyword" else "", tinycss2.serialize(rest)
