"""Host patterns: `example.com`, `*.example.com`, `*` or an address, with or without a port."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from safefetch.errors import Blocked
from safefetch.rules.addresses import Address
from safefetch.rules.url import Url, parse_url

_HOST_AND_PORT = re.compile(r"(\[[^\]]*\]|[^:]*)(?::([0-9]{1,5}))?")


class Pattern(NamedTuple):
    host: str  # canonical, and with its "*." or its brackets
    port: int | None
    address: Address | None

    def __str__(self) -> str:
        return self.host if self.port is None else f"{self.host}:{self.port}"


def parse_pattern(text: str) -> Pattern:
    """Raises ValueError, with the cause, for anything that is not a pattern."""
    text = text.strip()
    if "://" in text:
        raise ValueError("write the host alone, with no scheme or path")
    if "/" in text:
        raise ValueError("a host has no path, and a range belongs in allow_networks/deny_networks")
    if text.startswith("."):
        raise ValueError("write *.example.com for the names under a domain")
    if re.search(r"[\s,@?#\\]", text):
        raise ValueError("write one host for each entry, with no space, ',', '@', '?' or '#'")
    if text.count(":") > 1 and not text.startswith("["):
        text = f"[{text}]"
    parts = _HOST_AND_PORT.fullmatch(text)
    port = int(parts[2]) if parts and parts[2] else None
    if parts is None or not (port is None or 0 < port < 65536):
        raise ValueError("its port must be a number from 1 to 65535")
    if parts[1] == "*":
        return Pattern("*", port, None)
    wildcard = "*." if parts[1].startswith("*.") else ""
    host = parts[1].removeprefix(wildcard)
    if "*" in host:
        raise ValueError("'*' may stand only alone or as the first label, as in *.example.com")
    try:
        url = parse_url(f"http://{host}:1")
    except Blocked:
        raise ValueError("it is not a host name or an address") from None
    if wildcard and url.address:
        raise ValueError("an address has no names under it; use a network such as 10.0.0.0/8")
    return Pattern(wildcard + (f"[{url.name}]" if ":" in url.name else url.name), port, url.address)


class HostSet:
    """Patterns indexed so that a lookup costs the same however many there are."""

    def __init__(self, patterns: Iterable[Pattern]) -> None:
        self._entries = {
            (pattern.address.number if pattern.address else pattern.host, pattern.port)
            for pattern in patterns
        }

    def matches(self, url: Url) -> bool:
        return bool(self._entries) and any(self._has(key, url.port) for key in _keys(url))

    def names_port(self, url: Url) -> bool:
        """Whether a pattern that matches spells out this very port."""
        return any((key, url.port) in self._entries for key in _keys(url))

    def names_address(self, number: int, port: int) -> bool:
        return self._has(number, port)

    def _has(self, key: str | int, port: int) -> bool:
        return (key, None) in self._entries or (key, port) in self._entries


def _keys(url: Url) -> list[str | int]:
    """Every pattern host that would match."""
    if url.address:
        return [url.address.number, "*"]
    keys: list[str | int] = [url.name, "*"]
    parent = url.name
    while parent := parent.partition(".")[2]:
        keys.append(f"*.{parent}")
    return keys
