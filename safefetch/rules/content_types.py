"""The `content_types` setting."""

from __future__ import annotations

import re
from collections.abc import Iterable

from safefetch.errors import Reason
from safefetch.rules.headers import RawHeaders, values_of
from safefetch.rules.text import printable
from safefetch.rules.url import Url

_PATTERN = r"\*/\*|[\w.+-]+/(?:\*|[\w.+-]+)"
_QUOTED = r'"(?:[^"\\]|\\.)*+"?'


def parse_content_types(patterns: Iterable[str]) -> frozenset[str]:
    if isinstance(patterns, str):
        raise ValueError(f"content_types must be a list, not a string; write [{patterns!r}]")
    parsed = frozenset(pattern.strip().lower() for pattern in patterns)
    for pattern in parsed:
        if not re.fullmatch(_PATTERN, pattern):
            raise ValueError(f"content_types has {pattern!r}; write image/png or image/*")
    return parsed


def check_content_type(allowed: frozenset[str], url: Url, status: int, headers: RawHeaders) -> None:
    """Where a response names several types, readers disagree on which counts: all must pass."""
    media_types = [
        part.partition(";")[0].strip().lower()
        for value in values_of(headers, b"content-type")
        for part in re.sub(_QUOTED, "", value.decode("latin-1")).split(",")
    ]
    for media_type in [name for name in media_types if "/" in name] or ["application/octet-stream"]:
        if allowed.isdisjoint((media_type, media_type.partition("/")[0] + "/*", "*/*")):
            shown = printable(media_type, limit=80)
            why = f"its {status} response is '{shown}', which is not in content_types."
            raise url.refusal(Reason.CONTENT_TYPE, why)
