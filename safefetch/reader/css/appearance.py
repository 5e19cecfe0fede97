"""How an element's own text looks, worked out from its style and its parent's appearance."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import NamedTuple

from safefetch.reader.css import geometry
from safefetch.reader.css.cascade import BACKDROP
from safefetch.reader.css.geometry import FAR_AFTER, FAR_BEFORE
from safefetch.reader.css.style import Style, Variables
from safefetch.reader.css.values import (
    BLACK,
    FONT_SIZE,
    SCREEN_HEIGHT,
    SCREEN_WIDTH,
    WHITE,
    Colour,
    Scale,
    Value,
    colour,
    length,
    word,
)

_LARGEST_UNREADABLE_FONT = 2.0  # pixels
_FAINTEST = 0.05  # opacity
_SAME_COLOUR = 20 / 255  # in each channel: #ebebeb on white
_BEYOND_THE_EDGE = -300.0  # pixels, for a box that is placed on the page itself

_DARK_CANVAS = Colour(0.07, 0.07, 0.07)
_OWN_COLOURS = {"button", "dialog", "mark", "select", "textarea"}
_OUTLINES = {"text-shadow", "-webkit-text-stroke", "mix-blend-mode", "stroke"}
_FADING = {"filter", "opacity", "visibility"}
_PAINTING = {"background-color", "background-image", "box-shadow", BACKDROP}
_SIZE_WORDS = {"smaller": 1 / 1.2, "larger": 1.2}


class ElementTraits(NamedTuple):
    """What an element's tag and attributes say, before any style."""

    tag: str
    unshown: str = ""  # why a browser does not draw it by default
    can_be_shown: bool = True  # by a `display` of the page's own
    is_link: bool = False
    has_foreign_class: bool = False


@dataclass(eq=False, slots=True)
class Appearance:
    """A colour of `None` is one that we cannot know, such as that of a picture."""

    colour: Colour | None = BLACK
    background: Colour | None = WHITE
    fill: Colour | None = None  # paints the letters in place of `colour`
    is_outlined: bool = False
    font_size: float = FONT_SIZE
    root_font_size: float = FONT_SIZE
    opacity: float = 1.0
    is_visible: bool = True
    x: float = 0.0
    y: float = 0.0
    indent: float = 0.0
    is_contained: bool = False  # it, or an ancestor, may be what `position: absolute` counts from
    in_svg: bool = False
    removed: str = ""  # why nothing inside it can be seen
    variables: Variables = field(default_factory=lambda: Variables({}))
    # The rest are not inherited.
    display: str = ""
    is_layered: bool = False
    paints: bool = False
    unseen: str = ""  # why its own text cannot be seen


_fields = attrgetter(*(each.name for each in fields(Appearance)))


def canvas(*, is_known: bool, is_dark: bool) -> Appearance:
    """What the root element inherits. A linked sheet makes its colours unknown."""
    if not is_known:
        return Appearance(None, None)
    return Appearance(WHITE, _DARK_CANVAS) if is_dark else Appearance()


def derive(parent: Appearance, traits: ElementTraits, style: Style) -> Appearance:
    """An element's appearance, and with it the verdict on its own text."""
    appearance = Appearance(*_fields(parent))
    appearance.display, appearance.is_layered, appearance.paints = (
        style.keyword("display"),
        False,
        False,
    )
    if not appearance.removed:
        appearance.variables = style.variables
        if parent.unseen:  # a class that we cannot look up is no proof that it shows the text again
            traits = traits._replace(has_foreign_class=False)
        appearance.in_svg = traits.tag == "svg" or (parent.in_svg and traits.tag != "foreignobject")
        _set_font_size(appearance, traits, style)
        scale = Scale(appearance.font_size, appearance.root_font_size)
        _set_presence(appearance, traits, style, scale)
        _set_place(appearance, traits, style, scale)
        _set_colours(appearance, traits, style)
    appearance.unseen = appearance.removed or _why_unseen(appearance)
    # Most elements change nothing. Sharing the appearance lets their children share work too.
    return parent if _fields(appearance) == _fields(parent) else appearance


def _why_unseen(appearance: Appearance) -> str:
    if not appearance.is_visible:
        return "visibility"
    # A drawing's units are scaled to fit its box, so a small number proves nothing there.
    if appearance.font_size <= (0 if appearance.in_svg else _LARGEST_UNREADABLE_FONT):
        return "size"
    if is_off_screen(appearance) or not FAR_BEFORE < appearance.indent < FAR_AFTER:
        return "off_screen"
    ink = appearance.fill or appearance.colour
    if ink is None or appearance.is_outlined:
        return ""
    if ink.alpha * appearance.opacity <= _FAINTEST:
        return "opacity"
    return "colour" if _blends_in(ink, appearance) else ""


def is_off_screen(appearance: Appearance) -> bool:
    """Whether its box lies where no scrolling would reach."""
    # A page scrolls down as far as it must, so nothing is too far below.
    return not FAR_BEFORE < appearance.x < FAR_AFTER or appearance.y <= -SCREEN_HEIGHT


def _set_font_size(appearance: Appearance, traits: ElementTraits, style: Style) -> None:
    keyword, size = style.keyword("font-size"), None
    if "font-size" in style.values:
        inherited = appearance.font_size
        size = style.length("font-size", Scale(inherited, appearance.root_font_size, inherited))
    if size is not None:
        appearance.font_size = size
    elif keyword in _SIZE_WORDS:
        appearance.font_size *= _SIZE_WORDS[keyword]
    elif style.get("font-size") or keyword == "initial":
        appearance.font_size = FONT_SIZE
    elif traits.tag in ("button", "select") and not keyword:
        appearance.font_size = max(appearance.font_size, FONT_SIZE)
    if traits.tag == "html":
        appearance.root_font_size = appearance.font_size


def _set_fading(appearance: Appearance, style: Style) -> None:
    if visibility := style.keyword("visibility"):
        inherits = visibility in ("inherit", "unset", "revert", "revert-layer")
        appearance.is_visible = (
            appearance.is_visible if inherits else visibility in ("visible", "initial")
        )
    opacities = list(style.get("opacity")[:1])
    opacities += [
        found[0] for name, found in geometry.functions(style, "filter") if name == "opacity"
    ]
    for token in opacities:
        if (opacity := length(token, Scale(whole=1))) is not None:
            appearance.opacity *= min(opacity, 1)


def _set_presence(
    appearance: Appearance, traits: ElementTraits, style: Style, scale: Scale
) -> None:
    if not _FADING.isdisjoint(style.values):
        _set_fading(appearance, style)
    has_own_display = appearance.display not in ("", "none", "revert", "revert-layer")
    if traits.unshown and not (traits.can_be_shown and has_own_display):
        appearance.removed = traits.unshown
    elif appearance.display == "none" or style.keyword("content-visibility") == "hidden":
        appearance.removed = "display"
    elif appearance.opacity <= _FAINTEST:
        appearance.removed = "opacity"
    elif geometry.is_collapsed(traits.tag, style, scale):
        appearance.removed = "size"


def _set_place(appearance: Appearance, traits: ElementTraits, style: Style, scale: Scale) -> None:
    position = style.keyword("position")
    y_before = appearance.y
    if geometry.may_move(style):
        start = (0, 0) if position == "fixed" else (appearance.x, appearance.y)
        appearance.x, appearance.y = geometry.moved(start, style, scale)
    is_on_page = position == "fixed" or (position == "absolute" and not appearance.is_contained)
    is_past_the_end = position == "fixed" and (
        appearance.x >= SCREEN_WIDTH or appearance.y >= SCREEN_HEIGHT
    )
    if is_past_the_end or (is_on_page and min(appearance.x, appearance.y) <= _BEYOND_THE_EDGE):
        appearance.x = min(appearance.x, FAR_BEFORE)
    appearance.is_contained |= position not in ("", "static") or traits.has_foreign_class
    appearance.is_layered = (
        position in ("absolute", "fixed") or appearance.y < y_before or style.has("grid-area")
    )
    if "text-indent" in style.values and style.keyword("text-indent") not in ("inherit", "unset"):
        appearance.indent = style.length("text-indent", scale) or 0
        is_cut_off = style.keyword("white-space") == "nowrap" and style.has("overflow-x")
        if is_cut_off and (style.length("text-indent", Scale(whole=1)) or 0) == 1:
            appearance.indent = FAR_AFTER


def _set_colours(appearance: Appearance, traits: ElementTraits, style: Style) -> None:
    if traits.has_foreign_class or traits.tag in _OWN_COLOURS or appearance.in_svg:
        appearance.colour = appearance.background = None
    schemes = set(map(word, style.get("color-scheme"))) if traits.tag == "html" else set()
    if appearance.background and "dark" in schemes and "light" not in schemes:
        appearance.colour, appearance.background = WHITE, _DARK_CANVAS

    if value := style.get("color"):
        appearance.colour = colour(value[0], appearance.colour)
    elif (
        "color" in style.unresolved
        or style.keyword("color") == "initial"
        or (traits.is_link and "color" not in style.values)
    ):
        appearance.colour = None
    fill = "fill" if appearance.in_svg else "-webkit-text-fill-color"
    if fill in style.values:
        paint = style.values[fill][0]
        appearance.fill = Colour(0, 0, 0, 0) if word(paint) == "none" else colour(paint)

    if not _PAINTING.isdisjoint(style.values):
        _set_background(appearance, style)
    if not _OUTLINES.isdisjoint(style.values):
        appearance.is_outlined = any(
            style.has(n) and _stands_out(style.get(n), appearance) for n in _OUTLINES
        )
    if style.keyword("background-clip") == "text" and (
        appearance.paints or traits.has_foreign_class
    ):
        appearance.is_outlined = True


def _stands_out(outline: Value, appearance: Appearance) -> bool:
    """False if each colour that it names is lost in the background."""
    inks = [ink for token in outline if (ink := colour(token))]
    return not inks or any(
        ink.alpha > _FAINTEST and not _blends_in(ink, appearance) for ink in inks
    )


def _blends_in(ink: Colour, appearance: Appearance) -> bool:
    behind = appearance.background
    return behind is not None and ink.over(behind).distance(behind) <= _SAME_COLOUR


def _set_background(appearance: Appearance, style: Style) -> None:
    if value := style.get("background-color"):
        paint = colour(value[0], appearance.colour)
        appearance.paints = paint is None or paint.alpha > 0
        if paint is None or paint.alpha == 1:
            appearance.background = paint
        elif appearance.background:
            appearance.background = paint.over(appearance.background)
    is_inset_shadow = any(word(token) == "inset" for token in style.get("box-shadow"))
    is_unknown = "background-color" in style.unresolved or BACKDROP in style.values
    if style.has("background-image") or is_inset_shadow or is_unknown:
        appearance.background, appearance.paints = None, True
