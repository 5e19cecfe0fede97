"""CSS tokens, lengths and colours."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tinycss2 import parse_component_value_list  # type: ignore[import-untyped]
from tinycss2.ast import HashToken  # type: ignore[import-untyped]
from tinycss2.color5 import parse_color  # type: ignore[import-untyped]

from safefetch.reader.css.syntax import cached_if_short

Token = Any  # a tinycss2 node; the package has no types
Value = Sequence[Token]  # without white space

SCREEN_WIDTH, SCREEN_HEIGHT = 1280.0, 800.0
FONT_SIZE = 16.0

_PIXELS = {"px": 1, "pt": 4 / 3, "pc": 16, "in": 96, "cm": 37.8, "mm": 3.78, "q": 0.945} | {
    prefix + unit: size / 100
    for prefix in ("", "d", "l", "s")
    for unit, size in [
        ("vw", SCREEN_WIDTH),
        ("vh", SCREEN_HEIGHT),
        ("vmin", SCREEN_HEIGHT),
        ("vmax", SCREEN_WIDTH),
    ]
}
_EMS = {"em": 1, "ex": 0.5, "ch": 0.5, "lh": 1.2}
_XYZ_TO_RGB = {
    "xyz-d65": ((3.241, -1.5374, -0.4986), (-0.9692, 1.876, 0.0416), (0.0556, -0.204, 1.057)),
    "xyz-d50": ((3.1341, -1.6174, -0.4907), (-0.9788, 1.9163, 0.0334), (0.072, -0.229, 1.4054)),
}


def tokenize(css: str) -> list[Token]:
    """The tokens of `css`, less its comments."""
    return list(parse_component_value_list(css, skip_comments=True))


def significant(tokens: Sequence[Token]) -> list[Token]:
    """`tokens` less white space and comments."""
    return [token for token in tokens if token.type not in ("whitespace", "comment")]


def split(tokens: Sequence[Token], separator: str) -> list[list[Token]]:
    """The runs of tokens between each `separator`."""
    parts: list[list[Token]] = [[]]
    for token in tokens:
        if token.type == "literal" and token.value == separator:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def word(token: Token) -> str:
    """The identifier that `token` is, or nothing."""
    return str(token.lower_value) if token.type == "ident" else ""


def arguments(token: Token) -> list[Token]:
    """A function's arguments, less the commas."""
    return [argument for argument in significant(token.arguments) if argument != ","]


class Scale(NamedTuple):
    """What relative lengths are relative to. `whole` is 100%, where that is known."""

    em: float = FONT_SIZE
    rem: float = FONT_SIZE
    whole: float | None = None


def length(token: Token, scale: Scale) -> float | None:
    """A length in pixels, or a plain number. `None` if it takes a layout to know."""
    if token.type == "number":
        return float(token.value)
    if token.type == "percentage":
        if scale.whole is None:
            return None if token.value else 0.0
        return float(token.value) * scale.whole / 100
    if token.type == "dimension":
        unit = token.lower_unit
        size = scale.em * _EMS[unit] if unit in _EMS else _PIXELS.get(unit)
        size = scale.rem if unit == "rem" else size
        return None if size is None else float(token.value) * size
    if token.type == "() block":
        return _sum(significant(token.content), scale)
    if token.type != "function" or token.lower_name not in ("calc", "min", "max", "clamp"):
        return None
    terms = [_sum(part, scale) for part in split(significant(token.arguments), ",")]
    known = [term for term in terms if term is not None]
    if len(known) < len(terms):
        return None
    if token.lower_name == "clamp":
        return max(known[0], min(known[1:])) if len(known) == 3 else None
    return min(known) if token.lower_name == "min" else max(known)


def _sum(tokens: Value, scale: Scale) -> float | None:
    if len(tokens) % 2 == 0:
        return None
    terms: list[float] = []
    for operator, token in zip(["+", *tokens[1::2]], tokens[::2], strict=True):
        if (number := length(token, scale)) is None:
            return None
        if operator == "+" or operator == "-":
            terms.append(number if operator == "+" else -number)
        elif operator == "*":
            terms[-1] *= number
        elif operator == "/" and number:
            terms[-1] /= number
        else:
            return None
    return sum(terms)


class Colour(NamedTuple):
    """An sRGB colour, with each channel from 0 to 1."""

    red: float
    green: float
    blue: float
    alpha: float = 1.0

    def over(self, below: Colour) -> Colour:
        """What is seen when it is painted over `below`."""
        red, green, blue = (
            top * self.alpha + bottom * (1 - self.alpha)
            for top, bottom in zip(self[:3], below[:3], strict=True)
        )
        return Colour(red, green, blue)

    def distance(self, other: Colour) -> float:
        """The largest difference in any channel."""
        return max(abs(ours - theirs) for ours, theirs in zip(self[:3], other[:3], strict=True))


BLACK, WHITE = Colour(0, 0, 0), Colour(1, 1, 1)
_SYSTEM_COLOURS = {"canvas": WHITE, "window": WHITE, "field": WHITE, "canvastext": BLACK}


def colour(token: Token, current: Colour | None = None) -> Colour | None:
    """The colour in sRGB, or `None` if it is not one that can be worked out."""
    if token.type == "hash":
        return _hexadecimal_colour(token.value)
    return _parsed_colour(token, current)


@cached_if_short
def _hexadecimal_colour(digits: str) -> Colour | None:
    return _parsed_colour(HashToken(0, 0, digits, is_identifier=False), None)


def _parsed_colour(token: Token, current: Colour | None) -> Colour | None:
    try:
        parsed = parse_color(token, ("light",))
        if parsed is None:
            return _SYSTEM_COLOURS.get(word(token))
        if isinstance(parsed, str):
            return current
        if parsed.space in ("lab", "lch", "oklab", "oklch"):
            space = "xyz-d65" if parsed.space.startswith("ok") else "xyz-d50"
            xyz = parsed.to(space).coordinates
            channels = [_gamma(math.fsum(map(float.__mul__, r, xyz))) for r in _XYZ_TO_RGB[space]]
        elif parsed.space in ("hsl", "hwb"):
            channels = parsed.to("srgb").coordinates
        elif parsed.space in ("srgb", "display-p3"):
            channels = parsed.coordinates
        else:
            return None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return None  # tinycss2 raises these on some malformed colour functions
    red, green, blue = (min(max(channel or 0.0, 0.0), 1.0) for channel in channels)
    return Colour(red, green, blue, parsed.alpha)


def _gamma(linear: float) -> float:
    return 12.92 * linear if linear <= 0.0031308 else 1.055 * math.pow(linear, 1 / 2.4) - 0.055
