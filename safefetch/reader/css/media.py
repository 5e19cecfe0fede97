"""The screens that a page is judged on, and which conditional rules hold on each."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from safefetch.reader.css.syntax import cached_if_short
from safefetch.reader.css.values import (
    Scale,
    Token,
    Value,
    length,
    significant,
    split,
    tokenize,
    word,
)


class View(NamedTuple):
    """A screen. With `interacting`, its menus are hovered and its CSS tabs opened."""

    width: float
    height: float
    has_mouse: bool
    interacting: bool = False


# Text is hidden only if it is hidden in every one of these.
VIEWS = (
    View(1280, 800, has_mouse=True),
    View(1280, 800, has_mouse=True, interacting=True),
    View(1920, 1080, has_mouse=True),
    View(1024, 768, has_mouse=False),
    View(700, 1000, has_mouse=False),
    View(375, 800, has_mouse=False),
)
ALL_VIEWS = frozenset(VIEWS)
INTERACTING_VIEWS = frozenset(view for view in VIEWS if view.interacting)

_COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    ">=": operator.ge,
    ">": operator.gt,
}
_DOTS = {"dppx": 1.0, "x": 1.0, "dpi": 1 / 96, "dpcm": 2.54 / 96}
_FOREIGN_PREFIXES = ("-ms-", "-moz-", "-o-")


@cached_if_short
def views_matching(queries: str) -> frozenset[View]:
    """The views in which a list of media queries holds."""
    parts = split(significant(tokenize(queries)), ",")
    if parts == [[]]:
        return ALL_VIEWS
    return frozenset(view for view in VIEWS if any(_query_holds(part, view) for part in parts))


@cached_if_short
def is_supported(condition: str) -> bool:
    """`@supports`, as a current browser would answer for properties that exist."""
    return _holds(
        significant(tokenize(condition)), lambda t: not word(t[0]).startswith(_FOREIGN_PREFIXES)
    )


def _query_holds(query: Value, view: View) -> bool:
    if query and word(query[0]) == "only":
        query = query[1:]
    return _holds(query, lambda feature: _feature_holds(feature, view))


def _holds(condition: Value, is_true: Callable[[Value], bool]) -> bool:
    if not condition:
        return False
    if word(condition[0]) == "not":
        return not _holds(condition[1:], is_true)

    def term_holds(term: Token) -> bool:
        if term.type != "() block":
            return word(term) in ("all", "screen") or term.type == "function"
        if not (inside := significant(term.content)):
            return False
        is_nested = inside[0].type == "() block" or word(inside[0]) == "not"
        return _holds(inside, is_true) if is_nested else is_true(inside)

    terms = [term_holds(term) for term in condition if word(term) not in ("and", "or", "not")]
    return any(terms) if any(word(term) == "or" for term in condition) else all(terms)


def _feature_holds(feature: Value, view: View) -> bool:
    name = word(feature[0]).removeprefix("-webkit-")
    if len(feature) == 1:
        return bool(_measure(name, view)) or _setting(name, view) not in ("none", "no-preference")
    if feature[1] != ":":
        return _range_holds(feature, view)
    if len(feature) > 2 and word(feature[2]):
        return _setting(name, view) == word(feature[2])
    bound = {"min-": ">=", "max-": "<="}.get(name[:4], "=")
    actual = _measure(name if bound == "=" else name[4:], view)
    wanted = _quantity(feature[2:], view)
    return actual is not None and wanted is not None and _COMPARISONS[bound](actual, wanted)


def _range_holds(feature: Value, view: View) -> bool:
    sides: list[list[Token]] = [[]]
    signs: list[str] = []
    for token in feature:
        if token.type != "literal" or token.value not in _COMPARISONS:
            sides[-1].append(token)
        elif signs and not sides[-1]:
            signs[-1] += token.value
        else:
            signs.append(token.value)
            sides.append([])
    numbers = [number for side in sides if (number := _quantity(side, view)) is not None]
    if not signs or len(numbers) < len(sides) or not _COMPARISONS.keys() >= set(signs):
        return False
    return all(_COMPARISONS[sign](*numbers[at : at + 2]) for at, sign in enumerate(signs))


def _quantity(tokens: Value, view: View) -> float | None:
    if len(tokens) == 3 and tokens[1] == "/":
        above, below = length(tokens[0], Scale()), length(tokens[2], Scale())
        return above / below if above and below else None
    if len(tokens) != 1:
        return None
    if tokens[0].type == "dimension" and tokens[0].lower_unit in _DOTS:
        return float(tokens[0].value) * _DOTS[tokens[0].lower_unit]
    return _measure(word(tokens[0]), view) if word(tokens[0]) else length(tokens[0], Scale())


def _measure(name: str, view: View) -> float | None:
    return _measures(view).get(name.removeprefix("device-"))


@cache
def _measures(view: View) -> dict[str, float]:
    density = 1 if view.has_mouse else 2
    return {
        "width": view.width,
        "inline-size": view.width,
        "height": view.height,
        "aspect-ratio": view.width / view.height,
        "resolution": density,
        "pixel-ratio": density,
        "color": 8,
        "monochrome": 0,
    }


def _setting(name: str, view: View) -> str:
    return {
        "display-mode": "browser",
        "hover": "hover" if view.has_mouse else "none",
        "orientation": "landscape" if view.width > view.height else "portrait",
        "pointer": "fine" if view.has_mouse else "coarse",
        "prefers-color-scheme": "light",
        "scripting": "enabled",
    }.get(name.removeprefix("any-"), "no-preference" if name.startswith("prefers-") else "none")
