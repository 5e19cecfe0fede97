"""Cookies that servers set (RFC 6265). They, unlike the caller's, may follow a chain elsewhere.

http.cookiejar is not used: a server can make it slow, and one bad cookie makes it drop the rest.
"""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from time import time
from typing import NamedTuple

from safefetch.rules.url import Url

# About what browsers keep, and at least what RFC 6265 asks for.
MAX_PER_DOMAIN = 180
MAX_COOKIE_BYTES = 4096
MAX_COOKIES = 3000

_CONTROL = rb"[\x00-\x08\x0a-\x1f\x7f]"
_MAX_AGE = rb"-?\d+"


class _Cookie(NamedTuple):
    pair: bytes
    scope: bytes  # a host, or a domain with a dot before it
    path: bytes
    is_secure: bool
    has_expired: bool


class ChainJar:
    """The cookies of one chain, for the interfaces that have no client's jar."""

    def __init__(self) -> None:
        self._cookies: dict[tuple[bytes, bytes, bytes], _Cookie] = {}

    def store(self, url: Url, set_cookies: list[bytes]) -> None:
        for cookie in _read(url, set_cookies):
            name = cookie.pair.partition(b"=")[0]
            self._cookies[name, cookie.scope.lstrip(b"."), cookie.path] = cookie

    def pairs_for(self, url: Url) -> list[bytes]:
        scopes, path = _scopes(url), _path(url) + b"/"
        return [
            cookie.pair
            for cookie in sorted(self._cookies.values(), key=lambda cookie: -len(cookie.path))
            if cookie.scope in scopes
            and path.startswith(cookie.path.removesuffix(b"/") + b"/")
            and (url.scheme == "https" or not cookie.is_secure)
            and not cookie.has_expired
        ]


class CookieLedger:
    """Which cookies were set by a server, and for which hosts.

    A client mixes those with the caller's own, which it sends to every host, and a transport
    sees only the mixture.
    """

    def __init__(self) -> None:
        self._seen: OrderedDict[tuple[bytes, bytes], None] = OrderedDict()

    def record(self, url: Url, set_cookies: list[bytes]) -> None:
        for cookie in _read(url, set_cookies):
            self._seen.pop((cookie.scope, cookie.pair), None)
            self._seen[cookie.scope, cookie.pair] = None
        with suppress(KeyError):  # another thread may be trimming too
            while len(self._seen) > MAX_COOKIES:
                self._seen.popitem(last=False)

    def set_by_servers(self, url: Url, header: bytes) -> list[bytes]:
        scopes = _scopes(url)
        pairs = (_pair(pair) for pair in header.split(b";"))
        return [pair for pair in pairs if any((scope, pair) in self._seen for scope in scopes)]


def _read(url: Url, set_cookies: list[bytes]) -> Iterator[_Cookie]:
    scopes, folder = _scopes(url), _path(url).rpartition(b"/")[0] or b"/"
    for line in set_cookies[:MAX_PER_DOMAIN]:
        if len(line) > MAX_COOKIE_BYTES or re.search(_CONTROL, line):
            continue
        pair, *rest = map(_pair, line.split(b";"))
        parts = (attribute.partition(b"=") for attribute in rest)
        attributes = {name.lower(): value for name, _, value in parts}
        domain = attributes.get(b"domain", b"").removeprefix(b".").lower()
        scope = b"." + domain if domain else url.name.encode()
        path = attributes.get(b"path", b"")
        if pair and scope in scopes:
            path = path if path.startswith(b"/") else folder
            yield _Cookie(pair, scope, path, b"secure" in attributes, _has_expired(attributes))


def _has_expired(attributes: dict[bytes, bytes]) -> bool:
    if max_age := re.fullmatch(_MAX_AGE, attributes.get(b"max-age", b"")):
        return float(max_age[0]) <= 0
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(attributes.get(b"expires", b"").decode("ascii")):
            return mktime_tz(date) < time()
    return False


def _pair(text: bytes) -> bytes:
    return b"=".join(part.strip() for part in text.split(b"=", 1))


def _path(url: Url) -> bytes:
    return url.target.partition("?")[0].encode()


def _scopes(url: Url) -> set[bytes]:
    """The host itself, and each domain whose cookies it receives."""
    labels = url.name.encode().split(b".")
    parents = range(1 if url.address else max(1, len(labels) - 1))
    return {b".".join(labels), *(b"." + b".".join(labels[start:]) for start in parents)}
