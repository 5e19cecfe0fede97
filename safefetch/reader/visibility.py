"""Which of a page's text a person would see."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from functools import cached_property
from itertools import accumulate

from safefetch.reader.css.appearance import Appearance, ElementTraits, canvas, derive, is_off_screen
from safefetch.reader.css.cascade import Cascade
from safefetch.reader.css.media import View
from safefetch.reader.css.style import Style
from safefetch.reader.names import names
from safefetch.reader.tree import Element

_NEVER_DRAWN = {
    "script": "script",
    "style": "style",
    "noscript": "noscript",
    "title": "not_rendered",
    **dict.fromkeys(
        names(
            "annotation annotation-xml clippath datalist defs desc mask metadata mphantom noembed "
            "noframes pattern rp symbol"
        ),
        "not_rendered",
    ),
}
# What is inside these is for a browser that cannot show the thing itself.
_WITH_FALLBACK = {"audio", "canvas", "iframe", "meter", "progress", "video"}
_PICTURES = {"canvas", "iframe", "img", "object", "picture", "svg", "video"}
_SVG_TEXT = {"a", "text", "textpath", "tspan"}
_CONCEALING = {"display", "visibility", "opacity"}

Appearances = tuple[Appearance, ...]  # one for each view


class Visibility:
    """`revealed` elements are judged as if a script had since shown them."""

    def __init__(
        self,
        elements: list[Element],
        cascade: Cascade,
        *,
        scripting: bool = True,
        revealed: Collection[Element] = (),
    ) -> None:
        self._elements = elements
        self._cascade = cascade
        self._scripting = scripting
        self._over_artwork: dict[Element, bool] = {}
        views = cascade.views()
        page = canvas(is_known=not cascade.has_linked_sheet, is_dark=cascade.is_dark)
        derived: dict[Hashable, Appearances] = {}
        self._appearances: list[Appearances] = []
        for element in elements:
            above = (
                self._appearances[element.parent.index] if element.parent else (page,) * len(views)
            )
            traits = self._traits(element)
            is_revealed = element in revealed
            key = above, traits, is_revealed, cascade.signature(element)
            if (appearances := derived.get(key)) is None:
                appearances = derived[key] = tuple(
                    self._derive(element, traits, parent, view, is_revealed)
                    for parent, view in zip(above, views, strict=True)
                )
            self._appearances.append(appearances)

    def why_unseen(self, element: Element) -> str:
        """Why the text directly inside `element` is seen in no view; empty if it is seen."""
        appearances = self._appearances[element.index]
        for appearance in appearances:
            if not appearance.unseen:
                return self._why_not_drawn(element, appearance)
        if any(
            appearance.unseen == "colour" for appearance in appearances
        ) and self._is_over_artwork(element):
            return ""
        return appearances[0].unseen

    def why_box_unseen(self, element: Element) -> str:
        """As `why_unseen`, for a picture: its font and its colours do not matter."""
        appearances = self._appearances[element.index]
        is_seen = any(k.is_visible and not (k.removed or is_off_screen(k)) for k in appearances)
        return "" if is_seen else appearances[0].unseen

    def is_removed(self, element: Element) -> bool:
        return all(appearance.removed for appearance in self._appearances[element.index])

    def display(self, element: Element) -> str:
        return self._appearances[element.index][0].display

    def _why_not_drawn(self, element: Element, appearance: Appearance) -> str:
        is_stray = appearance.in_svg and element.tag not in _SVG_TEXT
        return "not_rendered" if is_stray or _has_fallback(element) else ""

    def _traits(self, element: Element) -> ElementTraits:
        tag, attributes = element.tag, element.attributes
        if tag in _NEVER_DRAWN and (self._scripting or tag != "noscript"):
            return ElementTraits(tag, _NEVER_DRAWN[tag], can_be_shown=False)
        if tag == "template" and element.keyword("shadowrootmode") not in ("open", "closed"):
            return ElementTraits(tag, "template", can_be_shown=False)
        if element.parent and _has_fallback(element.parent):
            return ElementTraits(tag, "not_rendered", can_be_shown=False)
        unshown = ""
        if "hidden" in attributes and element.keyword("hidden") != "until-found":
            unshown = "hidden_attribute"
        elif "popover" in attributes or (tag == "dialog" and "open" not in attributes):
            unshown = "display"
        is_link = tag == "a" and "href" in attributes
        return ElementTraits(tag, unshown, True, is_link, self._cascade.has_foreign_class(element))

    def _derive(
        self,
        element: Element,
        traits: ElementTraits,
        parent: Appearance,
        view: View,
        is_revealed: bool,
    ) -> Appearance:
        try:
            declared = {} if parent.removed else self._cascade.declared(element, view)
            style = Style(declared, parent.variables)
        except RecursionError:  # browsers, too, give up on a value this deep
            style = Style({}, parent.variables)
        # A property that is animated has no one value: `opacity: 0` is where a fade-in starts.
        for token in style.get("animation-name"):
            if token.type in ("ident", "string"):
                for name in self._cascade.animated.get(token.value, ()):
                    style.values.pop(name, None)
        if is_revealed:
            traits = traits._replace(unshown="")
            for name in _CONCEALING:
                style.values.pop(name, None)
        return derive(parent, traits, style)

    def _is_over_artwork(self, element: Element) -> bool:
        """Whether it may be laid over something other than the backgrounds of its ancestors."""
        path, found = [], False
        while element.parent is not None and not found:
            if element in self._over_artwork:
                found = self._over_artwork[element]
                break
            path.append(element)
            appearance = self._appearances[element.index][0]
            found = self._holds_layered_artwork(element)
            if appearance.paints:
                break
            if appearance.is_layered and self._artwork(element.parent) > self._artwork(element, 0):
                found = True
            element = element.parent
        self._over_artwork.update(dict.fromkeys(path, found))
        return found

    def _holds_layered_artwork(self, element: Element) -> bool:
        return any(
            self._appearances[child.index][0].is_layered and self._artwork(child, 0)
            for child in element.child_elements()
        )

    def _artwork(self, element: Element, skip: int = 1) -> int:
        """How many pictures and backgrounds are inside `element`; with `skip=0`, its own too."""
        return self._artwork_before[element.end] - self._artwork_before[element.index + skip]

    @cached_property
    def _artwork_before(self) -> list[int]:
        counts = (
            not appearances[0].removed and (appearances[0].paints or element.tag in _PICTURES)
            for element, appearances in zip(self._elements, self._appearances, strict=True)
        )
        return list(accumulate(counts, int.__add__, initial=0))


def _has_fallback(element: Element) -> bool:
    return element.tag in _WITH_FALLBACK or (element.tag == "object" and bool(element.get("data")))
