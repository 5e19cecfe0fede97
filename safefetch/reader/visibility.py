"""Which of a page's text a person would see."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from functools import cached_property
from itertools import accumulate

from safefetch.reader.css.appearance import Appearance, ElementTraits, canvas, derive, is_off_screen
from safefetch.reader.css.cascade import Cascade
from safefetch.reader.css.media import View
from safefetch.reader.css.style import Style
from safefetch.reader.tags import names
from safefetch.reader.tree import Element, Elements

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
_MAY_HAVE_FALLBACK = _WITH_FALLBACK | {"object"}
_PICTURES = {"canvas", "iframe", "img", "object", "picture", "svg", "video"}
_SVG_TEXT = {"a", "text", "textpath", "tspan"}
_CONCEALING = {"display", "visibility", "opacity"}
_REMOVING = {"animation-name", "content-visibility", "display"}
_FOLDING = {"content-visibility", "height", "max-height"}


class Visibility:
    """The verdict on each element of a page, worked out when it is first asked for.

    Text that is seen in the first view needs no other, so most of a page is judged only once.
    """

    def __init__(
        self,
        elements: Elements,
        cascade: Cascade,
    ) -> None:
        self._elements = elements
        self._cascade = cascade
        self.revealed: set[Element] = set()
        self.unfolded: set[Element] = set()
        # All others have traits that follow from their tag, their `href` and their classes.
        self._unusual = set(elements.tagged("dialog", "template", or_having=["hidden", "popover"]))
        for holder in elements.tagged(*_MAY_HAVE_FALLBACK):
            self._unusual.update(holder.child_elements())
        self._over_artwork: dict[Element, bool] = {}
        self._is_removed: dict[Element, bool] = {}
        self._views = cascade.views()
        self._canvas = canvas(is_known=not cascade.has_linked_sheet, is_dark=cascade.is_dark)
        self._derived: dict[Hashable, Appearance] = {}
        self._known: list[list[Appearance | None]] = [[None] * len(elements) for _ in self._views]

    def reveal(self, chosen: Collection[Element], *, unfold: bool = False) -> None:
        """Judge `chosen` as if a script had shown them, and with `unfold` given them room too."""
        self.revealed.update(chosen)
        self._unusual.update(chosen)
        self.unfolded.update(chosen if unfold else ())
        done = 0
        for element in sorted(chosen, key=lambda element: element.index):
            if element.index >= done:
                done = element.end
                for known in self._known:
                    known[element.index : done] = [None] * (done - element.index)
        self._over_artwork.clear()
        self._is_removed.clear()
        vars(self).pop("_artwork_before", None)

    def why_unseen(self, element: Element) -> str:
        """Why the text directly inside `element` is seen in no view; empty if it is seen."""
        first = self._appearance(element)
        if not first.unseen:
            may_not_be_drawn = first.in_svg or element.tag in _MAY_HAVE_FALLBACK
            return self._why_not_drawn(element, first) if may_not_be_drawn else ""
        if first.removed and self.is_removed(element):
            return first.unseen
        reasons = set()
        for appearance in self._appearances(element):
            if not appearance.unseen:
                return self._why_not_drawn(element, appearance)
            reasons.add(appearance.unseen)
        return "" if "colour" in reasons and self._is_over_artwork(element) else first.unseen

    def why_box_unseen(self, element: Element) -> str:
        """As `why_unseen`, for a picture: its font and its colours do not matter."""
        for each in () if self.is_removed(element) else self._appearances(element):
            if each.is_visible and not (each.removed or is_off_screen(each)):
                return ""
        return self._appearance(element).unseen

    def why_label_unseen(self, element: Element) -> str:
        """Why a picture, a field or another element with no content is not seen."""
        if element.tag != "input":
            return self.why_box_unseen(element)
        return "not_rendered" if element.keyword("type") == "hidden" else self.why_unseen(element)

    def is_removed(self, element: Element) -> bool:
        """Whether nothing inside `element` can be seen, whatever its own style."""
        if not self._appearance(element).removed:
            return False
        # What is known of an ancestor saves judging all that is in a closed menu in every view.
        first_view, path = self._known[0], [element]
        while path[-1] not in self._is_removed and (above := path[-1].parent):
            if not ((appearance := first_view[above.index]) and appearance.removed):
                break
            path.append(above)
        is_removed = False
        for each in reversed(path):
            is_removed = self._is_removed[each] = (
                is_removed
                or self._is_removed.get(each)
                or each.tag in ("script", "style")
                or self._removes_itself_in_every_view(each)
                or all(appearance.removed for appearance in self._appearances(each))
            )
        return is_removed

    def _removes_itself_in_every_view(self, element: Element) -> bool:
        """Whether that is plain from its own style, which spares judging its ancestors again."""
        if element.parent is None or self._appearance(element.parent).removed:
            return False
        if self._appearance(element).removed in ("opacity", "size"):  # these depend on ancestors
            return False
        return self._cascade.is_constant(element, _REMOVING)

    def display(self, element: Element) -> str:
        """The `display` that the page gives it, if any, in the first view that shows it."""
        first = self._appearance(element)
        if first.removed:
            first = next((each for each in self._appearances(element) if not each.removed), first)
        return first.display

    def has_foreign_class(self, element: Element) -> bool:
        """Whether a linked style sheet, which is not fetched, may be styling it."""
        return element in self._cascade.with_foreign_class

    def _appearances(self, element: Element) -> Iterator[Appearance]:
        return (self._appearance(element, view) for view in range(len(self._views)))

    def _appearance(self, element: Element, view_number: int = 0) -> Appearance:
        known = self._known[view_number]
        if appearance := known[element.index]:
            return appearance
        path, above = [element], element.parent
        while above is not None and not (appearance := known[above.index]):
            path.append(above)
            above = above.parent
        appearance = appearance or self._canvas
        view = self._views[view_number]
        signature, unusual = self._cascade.signature, self._unusual
        foreign, styled = self._cascade.with_foreign_class, self._cascade.styled
        for each in reversed(path):
            key: Hashable = appearance  # inside what is removed, an element's own style is moot
            if not appearance.removed:
                if each in unusual:
                    how_revealed = each in self.revealed, each in self.unfolded
                    key = appearance, self._traits(each), how_revealed, signature(each, view)
                else:
                    is_link, is_foreign = "href" in each.attributes, each in foreign
                    key = (
                        appearance,
                        each.tag,
                        is_link,
                        is_foreign,
                        each in styled and signature(each, view),
                    )
            if (derived := self._derived.get(key)) is None:
                derived = self._derived[key] = self._derive(each, appearance, view)
            appearance = known[each.index] = derived
        return appearance

    def _why_not_drawn(self, element: Element, appearance: Appearance) -> str:
        is_stray = appearance.in_svg and element.tag not in _SVG_TEXT
        return "not_rendered" if is_stray or _has_fallback(element) else ""

    def _traits(self, element: Element) -> ElementTraits:
        tag, attributes = element.tag, element.attributes
        if tag in _NEVER_DRAWN and (tag != "noscript" or element not in self.revealed):
            return ElementTraits(tag, _NEVER_DRAWN[tag], can_be_shown=False)
        if tag == "template" and element.keyword("shadowrootmode") not in ("open", "closed"):
            return ElementTraits(tag, "template", can_be_shown=False)
        if (
            element.parent
            and element.parent.tag in _MAY_HAVE_FALLBACK
            and _has_fallback(element.parent)
        ):
            return ElementTraits(tag, "not_rendered", can_be_shown=False)
        unshown = ""
        if "hidden" in attributes and element.keyword("hidden") != "until-found":
            unshown = "hidden_attribute"
        elif "popover" in attributes or (tag == "dialog" and "open" not in attributes):
            unshown = "display"
        is_link = tag == "a" and "href" in attributes
        is_foreign = element in self._cascade.with_foreign_class
        return ElementTraits(tag, unshown, True, is_link, is_foreign)

    def _derive(self, element: Element, parent: Appearance, view: View) -> Appearance:
        traits = self._traits(element)
        try:
            declared = {} if parent.removed else self._cascade.declared(element, view)
            style = Style(declared, parent.variables)
        except RecursionError:  # browsers, too, give up on a value this deep
            style = Style({}, parent.variables)
        # A property that is animated has no one value: `opacity: 0` is where a fade-in starts.
        for token in style.get("animation-name"):
            if token.type in ("ident", "string"):
                for name in self._cascade.animated(token.value):
                    style.values.pop(name, None)
        if element in self.revealed:
            traits = traits._replace(unshown="")
            for name in _CONCEALING | (_FOLDING if element in self.unfolded else set()):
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
            appearance = self._appearance(element)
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
            self._appearance(child).is_layered and self._artwork(child, 0)
            for child in element.child_elements()
        )

    def _artwork(self, element: Element, skip: int = 1) -> int:
        """How many pictures and backgrounds are inside `element`; with `skip=0`, its own too."""
        return self._artwork_before[element.end] - self._artwork_before[element.index + skip]

    @cached_property
    def _artwork_before(self) -> list[int]:
        pairs = ((element, self._appearance(element)) for element in self._elements)
        counts = (not it.removed and (it.paints or e.tag in _PICTURES) for e, it in pairs)
        return list(accumulate(counts, int.__add__, initial=0))


def _has_fallback(element: Element) -> bool:
    return element.tag in _WITH_FALLBACK or (element.tag == "object" and bool(element.get("data")))
