"""Whether a box has no room for its text, and how far it is moved."""

from __future__ import annotations

from collections.abc import Iterator

from safefetch.reader.css.style import Style
from safefetch.reader.css.values import (
    SCREEN_HEIGHT,
    SCREEN_WIDTH,
    Scale,
    Token,
    arguments,
    length,
    word,
)

FAR_BEFORE, FAR_AFTER = -900.0, 3_000.0  # pixels from where the text would have been
_SMALL_BOX = 50.0
_SPECK = 1.0
_SMALLEST_SCALE = 0.05
_REPLACED = {"iframe", "img", "svg"}
_COLLAPSING = {"clip", "clip-path", "overflow-x", "overflow-y", "scale", "transform", "zoom"}
_MOVING = {
    "margin-left",
    "margin-top",
    "padding-left",
    "padding-top",
    "position",
    "transform",
    "translate",
}
_AXES = (("width", "x", "left", "right"), ("height", "y", "top", "bottom"))


def is_collapsed(tag: str, style: Style, scale: Scale) -> bool:
    """Whether a box is too small, shrunk or clipped to show anything."""
    if tag not in _REPLACED and _COLLAPSING.isdisjoint(style.values):
        return False
    return _has_no_room(tag, style, scale) or _is_shrunk(style) or _is_clipped(style, scale)


def _has_no_room(tag: str, style: Style, scale: Scale) -> bool:
    display = style.keyword("display")
    # Tables grow to fit their text whatever size they are given.
    if display.startswith("table") or (tag in ("table", "td", "th", "tr") and not display):
        return False
    clips = any(style.keyword(f"overflow-{axis}") not in ("", "visible") for axis in "xy")
    if not (clips or tag in _REPLACED):
        return False
    for size, axis, before, after in _AXES:
        names = [f"max-{size}"] if style.length("flex-grow", scale) else [size, f"max-{size}"]
        if not any(_at_most(style.length(name, scale), _SPECK) for name in names):
            continue
        only_other_axis_clips = style.keyword(f"overflow-{axis}") in ("", "visible") and (
            "clip" in (style.keyword("overflow-x"), style.keyword("overflow-y"))
        )
        whole = scale._replace(whole=SCREEN_WIDTH)
        room = (f"min-{size}", f"padding-{before}", f"padding-{after}")
        if not only_other_axis_clips and all((style.length(n, whole) or 0) <= _SPECK for n in room):
            return True
    return False


def _at_most(number: float | None, limit: float) -> bool:
    return number is not None and number <= limit


def functions(style: Style, name: str) -> Iterator[tuple[str, list[Token]]]:
    """The name and the arguments of each function in a property, such as `transform`."""
    for token in style.get(name):
        if token.type == "function" and (found := arguments(token)):
            yield token.lower_name, found


def _is_shrunk(style: Style) -> bool:
    factors = list(style.get("scale")[:2])
    if style.length("zoom", Scale()):  # zoom: 0 means 1
        factors += style.get("zoom")
    for name, found in functions(style, "transform"):
        if name in ("scale", "scalex", "scaley", "scale3d"):
            factors += found[:2]
        elif name == "matrix" and len(found) == 6:
            a, b, c, d = (length(token, Scale()) or 0 for token in found[:4])
            if abs(a * d - b * c) <= _SMALLEST_SCALE**2:
                return True
    numbers = (length(factor, Scale(whole=1)) for factor in factors)
    return any(number is not None and abs(number) <= _SMALLEST_SCALE for number in numbers)


def _is_clipped(style: Style, scale: Scale) -> bool:
    if style.keyword("position") in ("absolute", "fixed"):
        for _, found in functions(style, "clip"):
            edges = [length(token, scale) for token in found]
            pairs = zip(edges[:1] + edges[3:4], edges[2:3] + edges[1:2], strict=False)
            if any(_at_most(end, (start or 0) + _SPECK) for start, end in pairs):
                return True
    for name, found in functions(style, "clip-path"):
        if name == "inset":
            cut = next((at for at, token in enumerate(found) if word(token)), len(found))
            shares = [t.value if t.type == "percentage" else 0 for t in found[:cut]] or [0]
            top, right, bottom, left = (shares + shares[1:2] if cut == 3 else shares * 4)[:4]
            if max(top + bottom, left + right) >= 100:
                return True
        elif name in ("circle", "ellipse") and _at_most(length(found[0], scale), _SPECK):
            return True
        elif name == "polygon":
            points = [length(token, scale._replace(whole=SCREEN_WIDTH)) for token in found]
            if None not in points and 1 in (len(set(points[::2])), len(set(points[1::2]))):
                return True
    return False


def may_move(style: Style) -> bool:
    """Whether it sets anything that `moved` reads."""
    return not _MOVING.isdisjoint(style.values)


def moved(place: tuple[float, float], style: Style, scale: Scale) -> tuple[float, float]:
    """`place`, in pixels right and down, once the element's offsets and margins are added."""
    return _moved_along(0, place[0], style, scale), _moved_along(1, place[1], style, scale)


def _moved_along(number: int, place: float, style: Style, scale: Scale) -> float:
    size, _, before, _ = _AXES[number]
    move = _offset(number, style, scale) + _translation(number, style, scale)
    spacing = style.length(f"margin-{before}", scale) or 0
    spacing += style.length(f"padding-{before}", scale) or 0
    # Indents add up in a deep thread of comments, and take nothing off the screen.
    move += spacing if spacing >= FAR_AFTER else min(spacing, max(0, -place - move))
    is_partly_in_view = move < 0 < move + (style.length(size, scale) or 0)
    return place if is_partly_in_view else place + move


def _offset(number: int, style: Style, scale: Scale) -> float:
    _, _, before, after = _AXES[number]
    position = style.keyword("position")
    if position == "relative":
        return style.length(before, scale) or -(style.length(after, scale) or 0)
    if position not in ("absolute", "fixed"):
        return 0
    screen = (SCREEN_WIDTH, SCREEN_HEIGHT)[number]
    scale = scale._replace(whole=screen)
    if (offset := style.length(before, scale)) is not None:
        return offset
    offset = style.length(after, scale) or 0
    return 0 if -screen / 2 < offset < screen else screen - offset


def _translation(number: int, style: Style, scale: Scale) -> float:
    if "translate" not in style.values and "transform" not in style.values:
        return 0
    tokens = list(style.get("translate")[number : number + 1])
    for name, found in functions(style, "transform"):
        if name in ("translate", "translate3d"):
            tokens += found[number : number + 1]
        elif name == f"translate{_AXES[number][1]}":
            tokens += found[:1]
    # A percentage is of the element's own size, which takes a layout to know: assume it is small.
    return sum(length(token, scale._replace(whole=_SMALL_BOX)) or 0 for token in tokens)
