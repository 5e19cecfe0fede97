"""Which declarations win on each element, from `<style>`, `style=` and older attributes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from math import inf
from typing import NamedTuple

import tinycss2  # type: ignore[import-untyped]

from safefetch.reader.css import media
from safefetch.reader.css.index import Index
from safefetch.reader.css.matching import Selector
from safefetch.reader.css.media import INTERACTING_VIEWS, VIEWS, View
from safefetch.reader.css.properties import Declaration, declarations, parse_declarations
from safefetch.reader.css.selectors import InvalidSelector, SelectorParser
from safefetch.reader.css.values import Token, significant, split, word
from safefetch.reader.tree import Element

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
_BARE_HEX = re.compile(r"[0-9a-f]{6}")


class Block(NamedTuple):
    """The declarations of one rule, and the rank that they have in the cascade."""

    layer: tuple[float, ...]
    specificity: int
    order: int
    views: frozenset[View]
    declarations: list[Declaration]


@dataclass(frozen=True)
class _Context:
    scope: Element | None
    views: frozenset[View]
    layer: tuple[float, ...] = ()
    parents: Sequence[Selector] = ()
    interacting: bool | None = None  # undecided until a selector depends on it


class Cascade:
    def __init__(self, elements: list[Element]) -> None:
        self._elements = elements
        self._blocks: dict[Element, list[Block]] = defaultdict(list)
        self._order = count()
        self._layers: dict[tuple[tuple[float, ...], str], int] = {}
        self._parsed: dict[str, list[Declaration]] = {}
        self._conditions: set[frozenset[View]] = set()
        self.animated: dict[str, set[str]] = defaultdict(set)  # properties, by @keyframes name
        self.has_linked_sheet = False
        self.is_dark = False
        for element in elements:
            if element.tag in ("link", "meta", "style"):
                self._read_element(element)

    @cached_property
    def index(self) -> Index:
        return Index(self._elements)

    def views(self) -> list[View]:
        """One view for each different way in which the page's rules apply."""
        conditions = list(self._conditions)
        distinct: dict[tuple[bool, ...], View] = {}
        for view in VIEWS:
            distinct.setdefault(tuple(view in views for views in conditions), view)
        return list(distinct.values())

    def has_foreign_class(self, element: Element) -> bool:
        """Whether it has a class that only a sheet we have not seen can give a meaning."""
        if not self.has_linked_sheet or "class" not in element.attributes:
            return False
        return not self._blocks or not self.index.classes_asked_for.issuperset(element.classes())

    def signature(self, element: Element) -> Hashable:
        """Equal for elements that have the same declarations."""
        attributes = element.attributes
        hints = _HINTS_BY_TAG.get(element.tag, ()) if attributes else ()
        blocks = self._blocks.get(element)
        return (
            attributes.get("style"),
            tuple([block.order for block in blocks]) if blocks else None,
            tuple([attributes.get(name) for name in hints]) if hints else None,
        )

    def declared(self, element: Element, view: View) -> dict[str, Declaration]:
        """The winning declaration for each property that is set on `element`."""
        hints = _HINTS_BY_TAG.get(element.tag)
        blocks = self._blocks.get(element)
        inline = element.attributes.get("style")
        if not (hints or blocks or inline):
            return {}
        winners = {each.name: each for each in self._hinted(element, hints or {})}
        ranked = sorted((b for b in blocks or () if view in b.views), key=lambda block: block[:3])
        own = self._parse(inline) if inline else []
        important = []
        for block in ranked:
            for declaration in block.declarations:
                winners[declaration.name] = declaration
                if declaration.important:
                    important.append((block.layer, declaration))
        winners.update((each.name, each) for each in own)
        # Among important declarations the order of layers is reversed.
        important.sort(key=lambda pair: pair[0], reverse=True)
        winners.update((each.name, each) for _, each in important)
        winners.update((each.name, each) for each in own if each.important)
        return winners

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
            self._parsed[css] = parse_declarations(css)
        return self._parsed[css]

    def _read_element(self, element: Element) -> None:
        if element.tag == "meta":
            if element.keyword("name") == "color-scheme":
                schemes = element.keyword("content").split()
                self.is_dark = "dark" in schemes and "light" not in schemes
            return
        views = media.views_matching(tinycss2.parse_component_value_list(element.get("media")))
        if element.tag == "link":
            is_sheet = (
                "stylesheet" in element.keyword("rel").split() or element.get("as") == "style"
            )
            self.has_linked_sheet |= is_sheet and (bool(views) or "onload" in element.attributes)
        elif views and element.keyword("type") in ("", "text/css"):
            rules = tinycss2.parse_stylesheet(element.own_text(), skip_comments=True)
            for rule in rules:
                with suppress(RecursionError):  # browsers, too, give up on a rule this deep
                    self._read_rules([rule], _Context(element.scope, views))

    def _read_rules(self, nodes: list[Token], context: _Context) -> None:
        for node in nodes:
            if node.type == "qualified-rule":
                self._read_style_rule(node, context)
            elif node.type == "at-rule":
                self._read_at_rule(node, context)

    def _read_at_rule(self, rule: Token, context: _Context) -> None:
        name = rule.lower_at_keyword
        if name == "import":
            self.has_linked_sheet = True
        elif name == "layer":
            for layer_name in split(significant(rule.prelude), ","):
                layer = self._layer(context.layer, layer_name)
            self._read_contents(rule, replace(context, layer=layer))
        elif name in ("media", "container"):
            is_named = name == "container" and any(map(word, significant(rule.prelude)[:1]))
            query = significant(rule.prelude)[is_named:]
            if views := context.views & media.views_matching(query):
                self._read_contents(rule, replace(context, views=views))
        elif name == "supports" and media.is_supported(rule.prelude):
            self._read_contents(rule, context)
        elif name == "scope" and (roots := significant(rule.prelude)[:1]):
            if roots[0].type == "() block":
                self._read_style_rule(rule, context, roots[0].content)
        elif name in ("keyframes", "-webkit-keyframes"):
            animated = self.animated[tinycss2.serialize(rule.prelude).strip(' \t\r\n"')]
            for frame in _contents(rule):
                if frame.type == "qualified-rule":
                    animated.update(each.name for each in declarations(_contents(frame)))

    def _layer(self, outer: tuple[float, ...], name: list[Token]) -> tuple[float, ...]:
        for part in split(name, "."):
            label = tinycss2.serialize(part) or f" {len(self._layers)}"
            outer = (*outer, self._layers.setdefault((outer, label), len(self._layers)))
        return outer

    def _read_style_rule(
        self, rule: Token, context: _Context, prelude: list[Token] | None = None
    ) -> None:
        parser = SelectorParser(self.index, context.parents, bool(context.interacting))
        try:
            selectors = parser.parse(rule.prelude if prelude is None else prelude)
        except InvalidSelector:
            return
        if parser.saw_interaction and context.interacting is None:
            for interacting, views in (
                (False, context.views - INTERACTING_VIEWS),
                (True, context.views & INTERACTING_VIEWS),
            ):
                either = replace(context, views=views, interacting=interacting)
                self._read_style_rule(rule, either, prelude)
        # Most rules of a large sheet are for other pages: their bodies are never parsed.
        elif any(all(compound.candidates for compound in s.compounds) for s in selectors):
            self._read_contents(rule, replace(context, parents=selectors))

    def _read_contents(self, rule: Token, context: _Context) -> None:
        nodes = _contents(rule)
        if context.parents and (found := declarations(nodes)):
            for selector in context.parents:
                self._apply(selector, found, context)
        self._read_rules(nodes, context)

    def _apply(self, selector: Selector, found: list[Declaration], context: _Context) -> None:
        if selector.pseudo_element in ("before", "after"):
            painted = [
                each
                for each in found
                if each.name.startswith("background")
                and word(each.value[0]) not in ("none", "transparent")
            ]
            found = [Declaration(BACKDROP, each.value) for each in painted[:1]]
        elif selector.pseudo_element:
            return
        if not found:
            return
        layer = (*context.layer, inf)  # a layer's own rules outrank those of the layers inside it
        block = Block(layer, selector.specificity, next(self._order), context.views, found)
        for element in selector.select():
            if element.scope is context.scope:
                self._blocks[element].append(block)
                self._conditions.add(context.views)


def _contents(rule: Token) -> list[Token]:
    return list(tinycss2.parse_blocks_contents(rule.content or [], skip_whitespace=True))
