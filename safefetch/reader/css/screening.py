"""Telling from a selector's text alone that it matches nothing on the page."""

from __future__ import annotations

import re
import sys

from safefetch.reader.css.index import Index

_ESCAPE = re.compile(r"\\(?:([0-9a-fA-F]{1,6})[ \t\n]?|(.))", re.DOTALL)
_NAME = re.compile(r"[.#](?:[\w\-\x80-\U0010ffff]++|\\[0-9a-fA-F]{1,6}[ \t\n]?|\\.)++", re.DOTALL)
_IS_INTRICATE = re.compile(r"""[\\(\["'/]""").search
_PIECE = re.compile(
    rf"""{_NAME.pattern}|\\.|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|/\*.*?(?:\*/|\Z)|[(),\[\]]""",
    re.DOTALL,
)
# So plain that it cannot be the invalid selector that makes a browser drop the whole list.
_IDENTIFIER = r"-?[a-zA-Z_][\w-]*+"
_COMPOUND = (
    rf"[.#]?{_IDENTIFIER}(?:[.#]{_IDENTIFIER})*+(?::(?:hover|focus|active|:?before|:?after))?"
)
_IS_SURELY_VALID = re.compile(
    rf"\s*+{_COMPOUND}(?:(?:\s*+[>+~]\s*+|\s++){_COMPOUND})*+\s*+"
).fullmatch


def worth_parsing(selectors: str, index: Index) -> str:
    """The list less plain selectors that cannot match, or nothing if none of them can.

    A selector cannot match if it requires a class or an id that no element has. The classes that
    are named are recorded in `index`, whether their rule is parsed or not.
    """
    if _IS_INTRICATE(selectors):
        return selectors if _may_match(selectors, index) else ""
    names = _NAME.findall(selectors)
    index.named_by_rules.update(names)
    has_all = index.classes_and_ids.issuperset
    if has_all(names):
        return selectors
    if "," not in selectors:
        return ""
    parts = [(part, has_all(_NAME.findall(part))) for part in selectors.split(",")]
    if not any(may_match for _, may_match in parts):
        return ""
    return ",".join(part for part, may_match in parts if may_match or not _IS_SURELY_VALID(part))


def _may_match(selectors: str, index: Index) -> bool:
    """For a list with escapes, strings or brackets. A name inside `:not()` is not required."""
    depth, is_possible, was_possible = 0, True, False
    for piece in _PIECE.findall(selectors):
        if piece[0] in ".#":
            name = _ESCAPE.sub(_unescaped, piece) if "\\" in piece else piece
            index.named_by_rules.add(name)
            is_possible &= depth > 0 or name in index.classes_and_ids
        elif piece in "([":
            depth += 1
        elif piece in ")]":
            depth -= 1
        elif piece == "," and not depth:
            is_possible, was_possible = True, was_possible or is_possible
    return is_possible or was_possible


def _unescaped(escape: re.Match[str]) -> str:
    if escape[1] is None:
        return escape[2]
    code = int(escape[1], 16)
    return chr(code) if 0 < code <= sys.maxunicode else "\ufffd"
