"""The properties that bear on whether text is seen, with their shorthands expanded."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import tinycss2  # type: ignore[import-untyped]

from safefetch.reader.css.syntax import cached_if_short, statements
from safefetch.reader.css.values import Token, Value, colour, significant, split, tokenize, word
from safefetch.reader.tags import names

SIDES = ("top", "right", "bottom", "left")
GLOBAL_WORDS = frozenset({"inherit", "initial", "revert", "revert-layer", "unset"})
FONT_SIZE_WORDS = names(
    "xx-small x-small small medium large x-large xx-large xxx-large smaller larger"
)
NONE: Value = tokenize("none")
_TRANSPARENT: Value = tokenize("transparent")

_DISPLAYS = (
    "-webkit-box -webkit-flex -webkit-inline-box -webkit-inline-flex block contents flex flow "
    "flow-root grid inline inline-block inline-flex inline-grid inline-table list-item math none "
    "ruby ruby-text table table-caption table-cell table-column table-column-group "
    "table-footer-group table-header-group table-row table-row-group"
)
_SIZE_WORDS = "auto none fit-content max-content min-content stretch -webkit-fill-available"
_COLOUR_WORDS = "currentcolor buttonface buttontext graytext highlight highlighttext linktext"

Check = Callable[[Value], bool]


class Declaration(NamedTuple):
    """One longhand. With `shorthand` set, `value` holds `var()` and is still to be expanded."""

    name: str
    value: Value
    important: bool = False
    shorthand: str = ""


def _words(allowed: str) -> Check:
    words = frozenset(allowed.split())
    return lambda value: all(word(token) in words for token in value)


def _length_or(allowed: Iterable[str], *, signed: bool = False) -> Check:
    words = frozenset(allowed)

    def check(value: Value) -> bool:
        if value[0].type in ("dimension", "number", "percentage"):
            return signed or bool(value[0].value >= 0)
        return value[0].type == "function" or word(value[0]) in words

    return check


def _is_colour(value: Value) -> bool:
    if len(value) != 1:
        return False
    if value[0].type == "function":
        return bool(value[0].lower_name.startswith(("color", "rgb", "hsl")) or colour(value[0]))
    return colour(value[0]) is not None or word(value[0]) in _COLOUR_WORDS.split()


def _functions_or_none(value: Value) -> bool:
    return word(value[0]) in ("none", "auto") or any(t.type in ("function", "url") for t in value)


def _anything(_value: Value) -> bool:
    return True


# A browser skips a declaration that it cannot parse, so the one before it stands.
_LONGHANDS: dict[str, Check] = {
    "display": _words(_DISPLAYS),
    "visibility": _words("visible hidden collapse"),
    "content-visibility": _words("visible hidden auto"),
    "position": _words("static relative absolute fixed sticky"),
    "font-size": _length_or(FONT_SIZE_WORDS),
    "opacity": _length_or((), signed=True),
    **dict.fromkeys(("overflow-x", "overflow-y"), _words("visible hidden clip scroll auto")),
    **dict.fromkeys(("color", "background-color", "-webkit-text-fill-color"), _is_colour),
    **dict.fromkeys(
        ("background-image", "clip", "clip-path", "filter", "transform"), _functions_or_none
    ),
    **{
        limit + size: _length_or(_SIZE_WORDS.split())
        for limit in ("", "min-", "max-")
        for size in ("width", "height")
    },
    **{
        box + side: _length_or(["auto"], signed=True)
        for box in ("", "margin-", "padding-")
        for side in SIDES
    },
    **dict.fromkeys(
        names(
            "-webkit-text-stroke animation-name background-clip box-shadow color-scheme fill "
            "flex-grow grid-area mix-blend-mode scale stroke text-indent text-shadow translate "
            "white-space zoom"
        ),
        _anything,
    ),
}
_RENAMED = {
    "-webkit-animation": "animation-name",
    "-webkit-background-clip": "background-clip",
    "-webkit-clip-path": "clip-path",
    "-webkit-text-stroke-width": "-webkit-text-stroke",
    "-webkit-transform": "transform",
    "animation": "animation-name",
    "block-size": "height",
    "flex": "flex-grow",
    "grid-row": "grid-area",
    "inline-size": "width",
    "inset-block-start": "top",
    "inset-inline-start": "left",
    "margin-inline-start": "margin-left",
}
_SHORTHANDS = {
    "all": tuple(_LONGHANDS),
    "background": ("background-color", "background-image", "background-clip"),
    "font": ("font-size",),
    "inset": SIDES,
    "margin": tuple(f"margin-{side}" for side in SIDES),
    "overflow": ("overflow-x", "overflow-y"),
    "padding": tuple(f"padding-{side}" for side in SIDES),
}
# The two margins move other boxes, which takes a layout to follow.
_JUDGED = {*_LONGHANDS, *_RENAMED, *_SHORTHANDS} - {"margin-bottom", "margin-right"}
_NAME_BEFORE_COLON = re.compile(r"(?:^|;)\s*+([\w-]++)\s*+:")
_PLAIN_NAME = re.compile(r"([\w-]++)[ \t\n]*+:")


def declarations(texts: Iterable[str]) -> list[Declaration]:
    """The valid longhands that texts such as `margin: 0` set, in order."""
    return [longhand for text in texts for longhand in _longhands(text)]


def may_set_judged_property(css: str) -> bool:
    """False if no declaration in a block bears on whether text is seen. It errs towards true."""
    is_obscure = "--" in css or "\\" in css or "/*" in css
    return is_obscure or not _JUDGED.isdisjoint(_NAME_BEFORE_COLON.findall(css.lower()))


def parse_declarations(css: str) -> list[Declaration]:
    """The valid longhands in a `style` attribute, in order."""
    return declarations(head for head, body in statements(css) if body is None)


@cached_if_short
def _longhands(text: str) -> Sequence[Declaration]:
    plain = _PLAIN_NAME.match(text)
    if plain and not plain[1].startswith("--") and plain[1].lower() not in _JUDGED:
        return ()
    if plain and "!" not in text:
        name, source = plain[1], text[plain.end() :]
        if name.startswith("--"):
            return [Declaration(name, _LazyValue(source))]
        return _expanded(name.lower(), _value(source.strip(" ")), important=False)
    node = tinycss2.parse_one_declaration(text, skip_comments=True)
    if node.type != "declaration":
        return ()
    if node.name.startswith("--"):
        return [Declaration(node.name, significant(node.value), node.important)]
    return _expanded(node.lower_name, significant(node.value), important=node.important)


@cached_if_short
def _value(text: str) -> Value:
    return significant(tokenize(text))


def _expanded(name: str, value: Value, *, important: bool) -> Sequence[Declaration]:
    name = _RENAMED.get(name, name)
    if name not in _JUDGED or not value:
        return ()
    if has_variable(value):
        longhands = _SHORTHANDS.get(name, (name,))
        return [Declaration(each, value, important, name) for each in longhands]
    return [Declaration(*pair, important) for pair in expand(name, value).items()]


class _LazyValue(Sequence[Token]):
    """A custom property's value, tokenized if it is ever used. Themes set hundreds of them."""

    def __init__(self, text: str) -> None:
        self._text = text

    @cached_property
    def _tokens(self) -> Value:
        return _value(self._text)

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, at: int | slice) -> Token:
        return self._tokens[at]


def has_variable(value: Value) -> bool:
    """Whether `var()` is anywhere in `value`."""
    return any(
        (token.type == "function" and (token.lower_name == "var" or has_variable(token.arguments)))
        or (token.type == "() block" and has_variable(token.content))
        for token in value
    )


def expand(name: str, value: Value) -> dict[str, Value]:
    """The longhands that `name: value` sets: none, if it is not valid."""
    longhands = _SHORTHANDS.get(name, (name,))
    if len(value) == 1 and word(value[0]) in GLOBAL_WORDS:
        return dict.fromkeys(longhands, value)
    if not value or name == "all":
        return {}
    if name == "background":
        return _background(value)
    parts: list[Value]
    if name == "font":
        parts = [_font_size(value)]
    elif name in _SHORTHANDS:
        repeats = {1: (0, 0, 0, 0), 2: (0, 1, 0, 1), 3: (0, 1, 2, 1)}.get(len(value), (0, 1, 2, 3))
        parts = [[value[at]] for at in repeats]
    else:
        parts = [value]
    expanded = dict(zip(longhands, parts, strict=False))
    is_valid = all(part and _LONGHANDS[longhand](part) for longhand, part in expanded.items())
    return expanded if is_valid else {}


def _background(value: Value) -> dict[str, Value]:
    colours = [token for token in value if _is_colour([token])]
    images = [t for t in value if t.type in ("url", "function") and not _is_colour([t])]
    return {
        "background-color": colours[-1:] or _TRANSPARENT,
        "background-image": images or NONE,
        "background-clip": [token for token in value if word(token) == "text"] or NONE,
    }


def _font_size(font: Value) -> Value:
    for token in split(font, "/")[0]:
        is_zero = token.type == "number" and token.value == 0  # any other number is the weight
        is_length = token.type in ("dimension", "percentage", "function")
        if is_zero or is_length or word(token) in FONT_SIZE_WORDS:
            return [token]
    return []
