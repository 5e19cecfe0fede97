"""Cookies that servers set. They, unlike the caller's, may follow a chain to another origin."""

from __future__ import annotations

import re
from collections import OrderedDict
from contextlib import suppress
from email.message import Message
from http.cookiejar import CookieJar, DefaultCookiePolicy
from types import SimpleNamespace
from typing import Any
from urllib.request import Request

from safefetch.rules.url import Url

# The least that RFC 6265 asks a client to keep.
_MAX_PER_RESPONSE = 50
_MAX_COOKIE_BYTES = 4096
_MAX_REMEMBERED = 3000

_DOMAIN_ATTRIBUTE = re.compile(rb";\s*domain\s*=\s*\.?([^;\s]*)", re.IGNORECASE)
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


def _acceptable(set_cookies: list[bytes]) -> list[bytes]:
    return [
        value
        for value in set_cookies[:_MAX_PER_RESPONSE]
        if len(value) <= _MAX_COOKIE_BYTES and not _CONTROL.search(value)
    ]


class ChainJar:
    """The cookies of one chain, for the interfaces that have no client's jar."""

    def __init__(self) -> None:
        host_only = DefaultCookiePolicy.DomainStrictNonDomain
        self._jar = CookieJar(DefaultCookiePolicy(strict_ns_domain=host_only))

    def store(self, url: Url, set_cookies: list[bytes]) -> None:
        message = Message()
        for value in _acceptable(set_cookies):
            message["Set-Cookie"] = value.decode("latin-1")
        response: Any = SimpleNamespace(info=lambda: message)
        self._jar.extract_cookies(response, Request(url.href))

    def header_for(self, url: Url) -> bytes:
        request = Request(url.href)
        self._jar.add_cookie_header(request)
        return request.get_header("Cookie", "").encode("latin-1")


class CookieLedger:
    """Which cookies were set by a server, and for which hosts.

    A client mixes those with the caller's own, which it sends to every host, and a transport
    sees only the mixture.
    """

    def __init__(self) -> None:
        self._seen: OrderedDict[tuple[bytes, bytes], None] = OrderedDict()

    def record(self, url: Url, set_cookies: list[bytes]) -> None:
        for value in _acceptable(set_cookies):
            attribute = _DOMAIN_ATTRIBUTE.search(value)
            scope = b"." + attribute[1].lower() if attribute else url.name.encode()
            if scope in _scopes(url):
                key = (scope, _pair(value.partition(b";")[0]))
                self._seen.pop(key, None)
                self._seen[key] = None
        with suppress(KeyError):  # another thread may be trimming too
            while len(self._seen) > _MAX_REMEMBERED:
                self._seen.popitem(last=False)

    def set_by_servers(self, url: Url, header: bytes) -> list[bytes]:
        scopes = _scopes(url)
        pairs = (_pair(pair) for pair in header.split(b";"))
        return [pair for pair in pairs if any((scope, pair) in self._seen for scope in scopes)]


def _pair(text: bytes) -> bytes:
    return b"=".join(part.strip() for part in text.split(b"=", 1))


def _scopes(url: Url) -> list[bytes]:
    """The host itself, and each domain whose cookies it receives."""
    labels = url.name.encode().split(b".")
    parents = range(1 if url.address else max(1, len(labels) - 1))
    return [b".".join(labels), *(b"." + b".".join(labels[start:]) for start in parents)]
