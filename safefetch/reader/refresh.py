"""A `Refresh` header or a `<meta http-equiv="refresh">`: a redirect that HTTP does not see."""

from __future__ import annotations

import re
from typing import NamedTuple

from safefetch.reader.links import absolute_url

# As in browsers, the fraction of a second is ignored, and so is whatever follows a closing quote.
_REFRESH = re.compile(
    r"""\s*+(?=[\d.])(?P<seconds>\d*+)[\d.]*+(?=[\s;,])\s*+[;,]?+\s*+(?:url\s*+=\s*+)?+"""
    r"""(?:'(?P<single>[^']*+)|"(?P<double>[^"]*+)|(?P<bare>.*+))""",
    re.IGNORECASE | re.DOTALL | re.ASCII,
)


class Refresh(NamedTuple):
    """Where a page sends its reader, and whether it does so before it can be read."""

    url: str
    is_immediate: bool


def parse_refresh(value: str, base_url: str, page_url: str) -> Refresh | None:
    """`None` unless `value` leads to another web page. Many only reload their own."""
    found = _REFRESH.match(value)
    reference = found and (found["single"] or found["double"] or found["bare"])
    if not (found and reference and reference.strip()):
        return None
    url = absolute_url(base_url, reference)
    if not url.startswith("http") or url.partition("#")[0] == page_url.partition("#")[0]:
        return None
    return Refresh(url, is_immediate=not found["seconds"].strip("0"))
