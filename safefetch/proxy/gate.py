"""One client's policy, applied through the library's own `Route`."""

from __future__ import annotations

import binascii
from dataclasses import replace
from hashlib import sha256
from hmac import compare_digest

from safefetch.errors import Blocked
from safefetch.net.dial import Route
from safefetch.net.own_addresses import is_own
from safefetch.net.resolver import Resolver
from safefetch.proxy.access import Access, Client
from safefetch.rules.client_hello import NOT_TLS, Hello
from safefetch.rules.tunnels import check_hello, inspects_tunnels
from safefetch.rules.url import Url
from safefetch.rules.verdicts import check_addresses, check_host_rules

DNS_CACHE_SECONDS = 5.0
DNS_CACHE_NAMES = 1024


class Gate:
    """A check raises a refusal, or returns one that report mode lets pass."""

    def __init__(self, access: Access, client: Client | None, resolver: Resolver | None) -> None:
        self.name = client.name if client else None
        enforced = policy = (client or access).policy
        self._reported = None
        if (client or access).report_only and policy.allow_hosts is not None:
            self._reported = policy
            enforced = replace(policy, allow_hosts=[*policy.allow_hosts, "*"])
        self.route = Route(
            enforced, resolver, proxy=access.proxy, proxy_resolves=access.proxy_resolves
        )
        self.inspects_tunnels = inspects_tunnels(policy)
        # The verdict on a name depends on nothing but the policy, and a gate never changes that.
        self._passed: set[Url] = set()

    def check(self, url: Url) -> Blocked | None:
        if url in self._passed:
            return None
        self.route.check(url)
        if self._reported is not None:
            try:
                check_host_rules(self._reported, url)
            except Blocked as refusal:
                return refusal
        if url.address is None:
            if len(self._passed) >= DNS_CACHE_NAMES:
                self._passed.clear()
            self._passed.add(url)
        return None

    def check_hello(self, url: Url, hello: Hello) -> Blocked | None:
        check_hello(self.route.policy, url, hello)
        if self._reported is not None:
            try:
                check_hello(self._reported, url, hello)
            except Blocked as refusal:
                return refusal
        return None

    def needs_hello(self, url: Url) -> bool:
        """Whether a tunnel stays shut, in both directions, until its ClientHello has passed."""
        try:
            check_hello(self.route.policy, url, NOT_TLS)
        except Blocked:
            return True
        return False

    def check_again(self, url: Url, *addresses: str | None) -> None:
        """Judge a connection that was begun under another policy."""
        self.route.check(url)
        if known := [address for address in addresses if address is not None]:
            check_addresses(self.route.policy, url, known, is_own)


class Gates:
    """Finds the gate for a request's credentials."""

    def __init__(self, access: Access, resolver: Resolver | None) -> None:
        self._open = None if access.clients else Gate(access, None, resolver)
        self._named = {
            client.name.encode(): (_digest(client.secret.encode()), Gate(access, client, resolver))
            for client in access.clients
        }

    def find(self, credentials: bytes) -> Gate | None:
        if self._open is not None:
            return self._open
        scheme, _, encoded = credentials.partition(b" ")
        try:
            name, _, secret = binascii.a2b_base64(encoded.strip(), strict_mode=True).partition(b":")
        except binascii.Error:
            return None
        # Digests have one length, and an unknown name does the same work as a known one.
        expected, gate = self._named.get(name, (bytes(32), None))
        is_right = compare_digest(_digest(secret), expected)
        return gate if is_right and scheme.lower() == b"basic" else None


def _digest(secret: bytes) -> bytes:
    return sha256(secret).digest()
