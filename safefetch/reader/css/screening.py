"""Telling from a selector's text alone that it matches nothing on the page."""

from __future__ import annotations

import re
import sys

from safefetch.reader.css.index import Index
from safefetch.reader.css.properties import may_set_judged_property

_ESCAPE = re.compile(r"\\(?:([0-9a-fA-F]{1,6})[ \t\n]?|(.))", re.DOTALL)
_NAME = re.compile(r"[.#](?:[\w\-\x80-\U0010ffff]++|\\[0-9a-fA-F]{1,6}[ \t\n]?|\\.)++", re.DOTALL)
_PLAIN_NAME = re.compile(r"[.#][-0-9A-Z_a-z\x80-\U0010ffff]++")  # with no escape, and faster
_INTRICATE = re.compile(r"""[\\(\["'/]""")
_PIECE = re.compile(
    rf"""{_NAME.pattern}|\\.|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|/\*.*?(?:\*/|\Z)|[(),\[\]]""",
    re.DOTALL,
)
# An element is never judged as itself being pointed at: see `SelectorParser`.
_NEVER_TRUE = (":active", ":focus", ":hover", ":visited")

_MAY_PAINT = re.compile(r"background|\ball\s*:|\\[^\"';]*+:", re.IGNORECASE)

_IDENTIFIER = r"-?[a-zA-Z_][\w-]*+"
_SIMPLE = (
    rf"""[.#]{_IDENTIFIER}|\[{_IDENTIFIER}(?:[~|^$*]?=(?:{_IDENTIFIER}|"[^"\\\n]*+"))?\]"""
    r"|:(?:hover|focus|active|visited|link|first-child|last-child|:?before|:?after)(?![\w(-])"
)
_COMPOUND = rf"(?:{_IDENTIFIER}|\*|{_SIMPLE})(?:{_SIMPLE}|:not\((?:{_SIMPLE})\))*+"
# So plain that it cannot be the invalid selector that makes a browser drop the whole list.
_SURELY_VALID = re.compile(
    rf"\s*+{_COMPOUND}(?:(?:\s*+[>+~]\s*+|\s++){_COMPOUND})*+\s*+", flags=re.ASCII
)


def worth_parsing(selectors: str, index: Index) -> list[str]:
    """The selectors of a list, less plain ones that cannot match; none, if none of them can.

    A selector cannot match if it requires a class or an id that no element has. The classes that
    are named are recorded in `index`, whether their rule is parsed or not.
    """
    if _INTRICATE.search(selectors):
        parts = _screen_intricate(selectors, index)
    else:
        names = _PLAIN_NAME.findall(selectors)
        index.named_by_rules.update(names)
        has_all = index.classes_and_ids.issuperset
        if "," not in selectors:
            return [selectors] if has_all(names) and not selectors.endswith(_NEVER_TRUE) else []
        parts = [
            (part, has_all(_PLAIN_NAME.findall(part)) and not part.endswith(_NEVER_TRUE))
            for part in selectors.split(",")
        ]
    if not any([may_match for _, may_match in parts]):  # noqa: C419 (a list is faster here)
        return []
    return [part for part, may_match in parts if may_match or not _SURELY_VALID.fullmatch(part)]


def may_matter(selectors: list[str], declarations: str) -> bool:
    """Whether a rule may bear on text. Of `::before` and `::after`, only a background does."""
    if all([each.endswith((":after", ":before")) for each in selectors]):  # noqa: C419
        return bool(_MAY_PAINT.search(declarations))
    return may_set_judged_property(declarations)


def _screen_intricate(selectors: str, index: Index) -> list[tuple[str, bool]]:
    """For a list with escapes, strings or brackets. A name inside `:not()` is not required."""
    parts = []
    start, depth, may_match = 0, 0, True
    for found in _PIECE.finditer(selectors):
        piece = found[0]
        if piece[0] in ".#":
            name = _ESCAPE.sub(_unescaped, piece) if "\\" in piece else piece
            index.named_by_rules.add(name)
            may_match &= depth > 0 or name in index.classes_and_ids
        elif piece in "([":
            depth += 1
        elif piece in ")]":
            depth -= 1
        elif piece == "," and not depth:
            parts.append((selectors[start : found.start()], may_match))
            start, may_match = found.end(), True
    return [*parts, (selectors[start:], may_match)]


def _unescaped(escape: re.Match[str]) -> str:
    if escape[1] is None:
        return escape[2]
    code = int(escape[1], 16)
    return chr(code) if 0 < code <= sys.maxunicode else "\ufffd"
