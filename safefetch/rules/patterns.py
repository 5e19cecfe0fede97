"""Host patterns: `example.com`, `*.example.com`, `*` or an address, with or without a port."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from safefetch.errors import Blocked
from safefetch.rules.addresses import Address
from safefetch.rules.url import Url, parse_url

_HOST_AND_PORT = r"(\[[^\]]*\]|[^:]*)(?::([0-9]{1,5}))?"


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
    parts = re.fullmatch(_HOST_AND_PORT, text)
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
        self._exact: dict[str | int, set[int | None]] = {}
        self._under: dict[str | int, set[int | None]] = {}  # "*" is everything under ""
        for host, port, address in patterns:
            if host.startswith("*"):
                self._under.setdefault(host[2:], set()).add(port)
            else:
                self._exact.setdefault(address.number if address else host, set()).add(port)

    def matches(self, url: Url) -> bool:
        return self._has(url, None)

    def names_port(self, url: Url) -> bool:
        """Whether a pattern that matches spells out this very port."""
        return self._has(url, url.port)

    def names_address(self, number: int, port: int) -> bool:
        ports = self._exact.get(number)
        return ports is not None and (None in ports or port in ports)

    def _has(self, url: Url, or_port: int | None) -> bool:
        ports = self._exact.get(url.address.number if url.address else url.name)
        if ports and (url.port in ports or or_port in ports):
            return True
        # No name ends in a number, so the tail of an address can match nothing but "*".
        parent = url.name if self._under else ""
        while parent:
            ports = self._under.get(parent := parent.partition(".")[2])
            if ports and (url.port in ports or or_port in ports):
                return True
        return False
