"""URLs on their way into another client's parser, and out of it."""

from __future__ import annotations

import re
from functools import lru_cache

from safefetch.errors import Blocked
from safefetch.rules.url import Url, parse_url

_OCTET = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
# Every client reads these as a browser does. They go through untouched, since a browser's
# escaping would break a signed URL. Any other host that ends in a number may be an odd address.
_PLAIN = re.compile(
    rf"https?://(?:(?:[a-z0-9_-]++\.)*+[a-z][a-z0-9_-]*+|(?:{_OCTET}\.){{3}}{_OCTET})(?::\d{{1,5}})?"
    r"(?:/[^\0-\x1f\x7f\\?#]*+)?(?:[?#][^\0-\x1f\x7f]*+)?(?<! )"
)
_NAMES_A_HOST = re.compile(r"https?://[^/]", re.IGNORECASE)


def as_browsers_read(text: str, has_base: bool = False) -> str:
    """An absolute http or https URL in a form that every parser reads as `check_url` did.

    Anything else, a relative URL included, comes back as it is. To a client that `has_base`, text
    such as `https:a.test` is a path, and reading it as a host would send the base's keys there.
    """
    if text.startswith("/") or _PLAIN.fullmatch(text):
        return text
    if has_base and not _NAMES_A_HOST.match(text):
        return text
    try:
        url = parse_url(text)
    except Blocked:
        return text
    userinfo = url.userinfo and f"{url.userinfo}@"
    start = f"{url.scheme}://{userinfo}{url.authority}"
    # As typed, when only the host kept it from being plain.
    is_plain = text.startswith(start) and _PLAIN.fullmatch("http://a" + text[len(start) :])
    if is_plain and text[len(start) : len(start) + 1] in ("", "/", "?", "#"):
        return text
    return start + url.target + url.fragment


def split_url(scheme: str, authority: str, target: str) -> Url:
    """Our form of a URL that a client has split. `authority` has no userinfo."""
    return _origin(scheme, authority)._replace(target=target)


@lru_cache(maxsize=256)
def _origin(scheme: str, authority: str) -> Url:
    """Only the host and port are read again, into canonical form, and a character that would
    move the split makes the host invalid."""
    authority = authority.replace("\\", "%5C")
    return parse_url(f"{scheme}://{authority}" if scheme else "/")
