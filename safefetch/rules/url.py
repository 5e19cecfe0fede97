"""URLs, parsed once and as a browser would. The host judged is the host dialled."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from safefetch.errors import Blocked, Reason
from safefetch.rules.addresses import Address, parse_address
from safefetch.rules.text import printable

DEFAULT_PORTS = {"http": 80, "https": 443}
MAX_URL_LENGTH = 65_536
_MAX_NAME_LENGTH = 253

# Only ever applied to ada's own output, where every delimiter inside a part is escaped.
_SERIALISED = re.compile(
    r"(https?)://(?:([^@/]*+)@)?((?:\[([^\]]+)\]|([^:/]++))(?::(\d+))?)([^#]*+)(#.*)?"
)
# An origin, and a target that the URL standard leaves as it is unless it has a dot segment.
_PLAIN = re.compile(r"(https?://[a-z0-9.:-]{1,260}+)(/[A-Za-z0-9!$%&()*+,./:;=?@_~-]*+)")
_NAME = re.compile(r"[a-z0-9_-]{1,63}+(?:\.[a-z0-9_-]{1,63}+)*+")
_SCHEME = r"(?i)\s*[a-z][a-z0-9+.-]*:(?!\d+(?:[/?#]|\s*$))"


class Url(NamedTuple):
    """An http or https URL in canonical form."""

    scheme: str
    host: str  # ASCII, without brackets
    name: str  # the host without a final dot: what is matched, resolved and verified
    port: int
    authority: str  # as in the Host header
    target: str  # path and query
    fragment: str  # with its "#"
    userinfo: str
    address: Address | None  # when the host is one

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def href(self) -> str:
        """The whole URL but for its userinfo."""
        return f"{self.scheme}://{self.authority}{self.target}{self.fragment}"

    @property
    def is_localhost(self) -> bool:
        return f".{self.name}".endswith(".localhost")

    @property
    def shown(self) -> str:
        """The origin for a message, with the readable form of a punycode name beside it."""
        if "xn--" not in self.name:
            return self.origin
        import idna

        try:
            return f"{self.origin} ({printable(idna.decode(self.name))})"
        except UnicodeError:
            return self.origin

    def refusal(
        self, reason: str, why: str, address: str | None = None, kind: type[Blocked] = Blocked
    ) -> Blocked:
        without_query = self.origin + self.target.partition("?")[0]
        return kind(f"Refused {self.shown}: {why}", reason, without_query, self.host, address)


def parse_url(text: str, base: Url | None = None) -> Url:
    """Raises `Blocked` for anything but a valid http or https URL."""
    if len(text) > MAX_URL_LENGTH:
        raise _too_long()
    plain = _PLAIN.fullmatch(text) if base is None else None
    if plain is None or "/." in (target := plain[2]) or "%2e" in target or "%2E" in target:
        return _parsed_by_ada(text, base)
    scheme, host, name, port, authority, _, _, _, address = _parsed_origin(plain[1])
    return Url(scheme, host, name, port, authority, target, "", "", address)


def origin_url(scheme: str, host: str, port: int) -> Url:
    """A bare host and port as a URL. A character that would end the host makes it invalid."""
    if re.search(r"[\s/\\?#@]", host) or not host:
        raise _invalid("its host is malformed")
    bracketed = f"[{host}]" if ":" in host and not host.startswith("[") else host
    return _parsed_origin(f"{scheme}://{bracketed}:{port:d}")


@lru_cache(maxsize=1024)
def _parsed_origin(origin: str) -> Url:
    return _parsed_by_ada(origin, None)


def _parsed_by_ada(text: str, base: Url | None) -> Url:
    import ada_url  # here, so that importing safefetch does not load its C library

    try:
        href = ada_url.normalize_url(text) if base is None else ada_url.join_url(base.href, text)
    except ValueError:
        raise _unparsable(text, base) from None
    if len(href) > MAX_URL_LENGTH:
        raise _too_long()
    parts = _SERIALISED.fullmatch(href)
    if parts is None:
        raise _other_scheme(href)
    scheme, userinfo, authority, ipv6, host, port, target, fragment = parts.groups("")
    host = ipv6 or host
    name = host.removesuffix(".")
    # To the URL standard, a host whose last label is a number is an IPv4 address.
    is_address = ipv6 or name.rpartition(".")[2].isdigit()
    if not ipv6 and (len(name) > _MAX_NAME_LENGTH or not _NAME.fullmatch(name)):
        raise _invalid("its host is not a name that DNS can hold")
    address = parse_address(name) if is_address else None
    number = int(port) if port else DEFAULT_PORTS[scheme]
    return Url(scheme, host, name, number, authority, target, fragment, userinfo, address)


# These messages repeat nothing but a scheme: in a malformed URL, any part may be a secret.
def _invalid(why: str) -> Blocked:
    return Blocked(f"Refused the URL: {why}.", Reason.INVALID_URL)


def _too_long() -> Blocked:
    return _invalid(f"it is longer than {MAX_URL_LENGTH:,} characters")


def _no_scheme() -> Blocked:
    return _invalid("it has no scheme; start it with https:// or http://")


def _unparsable(text: str, base: Url | None) -> Blocked:
    if base is not None:
        return base.refusal(Reason.INVALID_URL, "it redirects to a malformed URL.")
    if not text.strip():
        return _invalid("it is empty")
    if not text.lstrip(" \t\r\n")[0].isascii() and "://" in text:
        return _invalid("a stray character, such as a byte order mark, stands before its scheme")
    if not re.match(_SCHEME, text):
        return _no_scheme()
    return _invalid("its host or port is missing or malformed")


def _other_scheme(href: str) -> Blocked:
    # "example.com:8080/" and "token:x@example.com/" parse, with their first word as the scheme.
    if not re.match(_SCHEME, href) or ("@" in href and "://" not in href and href[:7] != "mailto:"):
        return _no_scheme()
    scheme = printable(href.partition(":")[0], limit=32)
    message = f"Refused the URL: its scheme is '{scheme}', and only http and https are fetched."
    return Blocked(message, Reason.SCHEME)
