"""One client's policy, applied through the library's own `Route`."""

from __future__ import annotations

import binascii
from dataclasses import replace
from hashlib import sha256
from hmac import compare_digest
from time import monotonic

from safefetch.errors import Blocked
from safefetch.net.on_asyncio import RUNTIME
from safefetch.net.own_addresses import is_own
from safefetch.net.resolver import Resolver
from safefetch.net.route import Route
from safefetch.net.stream import Stream
from safefetch.proxy.access import Access, Client
from safefetch.rules.budget import Budget, Caps
from safefetch.rules.client_hello import NOT_TLS, Hello
from safefetch.rules.tunnels import check_hello, inspects_tunnels
from safefetch.rules.url import Url
from safefetch.rules.verdicts import Judged, check_addresses, check_host_rules

DNS_CACHE_SECONDS = 5.0
DNS_CACHE_NAMES = 1024
_NO_DEADLINE = Caps(budget_seconds=None)


class Gate:
    """Each `check` raises a refusal, or returns one that report mode lets pass."""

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
        # A caller's own resolver is asked every time: it knows best what may be kept.
        self._keeps_answers = resolver is None
        self._answers: dict[str, tuple[float, list[str]]] = {}

    def check(self, url: Url) -> Blocked | None:
        self.route.check(url)
        if self._reported is not None:
            try:
                check_host_rules(self._reported, url)
            except Blocked as refusal:
                return refusal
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

    def check_open(self, url: Url, address: str | None) -> None:
        """Judge a connection that was opened under another policy."""
        self.route.check(url)
        if address is not None:
            check_addresses(self.route.policy, url, [address], is_own)

    async def open(self, url: Url, seconds: float, whole: bool) -> tuple[Stream, str | None]:
        """A stream to a judged address, or to the upstream proxy if it takes requests `whole`."""
        route, budget = self.route, Budget(_NO_DEADLINE, url)
        until = budget.started + seconds
        if whole:
            return await route.open_to_proxy(RUNTIME, budget, until), None
        expiry, answers = self._answers.get(url.name, (0.0, []))
        if budget.started < expiry:
            addresses = check_addresses(route.policy, url, answers, is_own)
        else:
            addresses = await route.locate(url, RUNTIME, budget, until)
            self._keep(url, addresses)
        try:
            return await route.open(url, addresses, RUNTIME, budget, until)
        except Exception:
            self._answers.pop(url.name, None)  # the host may have moved
            raise

    def _keep(self, url: Url, addresses: Judged) -> None:
        # Which of localhost's addresses come back depends on the port, so it is never kept.
        if self._keeps_answers and addresses and not url.address and not url.is_localhost:
            self._answers.pop(url.name, None)
            if len(self._answers) >= DNS_CACHE_NAMES:
                del self._answers[next(iter(self._answers))]
            texts = [address.text for address in addresses]
            self._answers[url.name] = (monotonic() + DNS_CACHE_SECONDS, texts)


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
