"""Cutting CSS into rules and declarations, without making tokens of it.

Most rules of a real sheet match nothing on the page, or set nothing that hides text. Finding only
where each one starts and ends lets them be skipped at a small part of what tinycss2 would take.
It tokenizes the few that are left.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import lru_cache, wraps
from typing import TypeVar

Parsed = TypeVar("Parsed")

_COMMENT = r"/\*[^*]*+(?:\*(?!/)[^*]*+)*+(?:\*/)?"
_STRING = r""""(?:[^"\\\n\f]++|\\.?)*+"?|'(?:[^'\\\n\f]++|\\.?)*+'?"""
_BARE_URL = r"""\((?<=[uU][rR][lL]\()(?<![\w#@-]...\()(?!\s*+["'])(?:[^)\\]++|\\.?)*+\)?"""
# A bracket or a semicolon in one of these is only text.
_OPAQUE = rf"{_STRING}|{_BARE_URL}|{_COMMENT}|/|\\.?"
_FLAT = rf"""(?:[^"'\\/(){{}}\[\]]++|{_OPAQUE})*+"""
_BRACKETED = rf"\({_FLAT}\)|\[{_FLAT}\]"
_PHRASE = rf"""(?:[^"'\\/(){{}}\[\];]++|{_OPAQUE}|{_BRACKETED})*+"""
_BODY = rf"""(?:[^"'\\/(){{}}\[\]]++|{_OPAQUE}|{_BRACKETED})*+"""
_BLANK = rf"(?:[ \t\n\r\f]++|{_COMMENT})*+"

_TO_DELIMITER = re.compile(_PHRASE, re.DOTALL)
_BODY_WITH_RULES = rf"{_BODY}(?:\{{{_BODY}\}}{_BODY})*+"
_TO_BRACKET = re.compile(_BODY_WITH_RULES, re.DOTALL)
_PLAIN_STATEMENT = re.compile(rf"{_BLANK}({_PHRASE})(?:\{{({_BODY_WITH_RULES})\}}|;|\Z)", re.DOTALL)
_LEADING_BLANK = re.compile(_BLANK)
_BETWEEN_TOP_RULES = re.compile(rf"{_BLANK}(?:(?:<!--|-->){_BLANK})*+")
_CUSTOM_PROPERTY = re.compile(rf"--[^\s:{{]*+{_BLANK}:")
_CLOSER = {"(": ")", "[": "]", "{": "}"}

_LONGEST_CACHED = 300  # characters
_MAX_CACHED = 4_096


def statements(css: str, *, is_sheet: bool = False) -> Iterator[tuple[str, str | None]]:
    """The head and the body of each statement in a block, or with `is_sheet` in a whole sheet.

    A declaration, or an at-rule such as `@import`, has `None` for a body.
    """
    at, end, match = 0, len(css), _PLAIN_STATEMENT.match
    while at < end:
        if plain := match(css, at):
            head, body = plain.groups()
            # "--" starts a custom property, and "<!--" and "-->" may stand between rules.
            is_as_it_seems = not is_sheet if body is None else head[:1] not in "-<"
            if is_as_it_seems:
                at = plain.end()
                yield head, body
                continue
        head, body, at = _any_statement(css, at, is_sheet)
        yield head, body


def _any_statement(css: str, at: int, is_sheet: bool) -> tuple[str, str | None, int]:
    """The statement at `at`, however it is nested or broken, and where the next one starts."""
    start = at = _end_of(_BETWEEN_TOP_RULES if is_sheet else _LEADING_BLANK, css, at)
    ends_at_semicolon = not is_sheet or css.startswith("@", start)
    may_have_body = is_sheet or not _CUSTOM_PROPERTY.match(css, start)
    while (at := _end_of(_TO_DELIMITER, css, at)) < len(css):
        if css[at] == ";" and ends_at_semicolon:
            break
        end = _closing_bracket(css, at) if css[at] in _CLOSER else at
        if css[at] == "{" and may_have_body:
            return css[start:at], css[at + 1 : end], end + 1
        at = min(end + 1, len(css))
    return css[start:at], None, at + 1


def _closing_bracket(css: str, at: int) -> int:
    """Where the bracket at `at` is closed. The end of the text closes everything."""
    awaited = [_CLOSER[css[at]]]
    while (at := _end_of(_TO_BRACKET, css, at + 1)) < len(css):
        if css[at] in _CLOSER:
            awaited.append(_CLOSER[css[at]])
        elif css[at] == awaited[-1]:
            awaited.pop()
            if not awaited:
                break
    return at


def _end_of(run: re.Pattern[str], css: str, at: int) -> int:
    found = run.match(css, at)
    return found.end() if found else at


def cached_if_short(parse: Callable[[str], Parsed]) -> Callable[[str], Parsed]:
    """Remember what `parse` makes of short texts: `display:none` is the same on every page."""
    remembered = lru_cache(_MAX_CACHED)(parse)

    @wraps(parse)
    def either(css: str) -> Parsed:
        return remembered(css) if len(css) <= _LONGEST_CACHED else parse(css)

    return either
