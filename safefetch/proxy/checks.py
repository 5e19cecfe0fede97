"""Whose request it is, and what that client's policy says of it.

The verdicts are the library's own, and so is `dial`, the only way here to a server. This file
adds credentials, report mode and a short memory of lookups.
"""

from __future__ import annotations

import asyncio
import binascii
from collections.abc import Awaitable, Callable
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial
from hashlib import sha256
from hmac import compare_digest
from time import monotonic
from typing import TypeVar

from safefetch.errors import Blocked
from safefetch.net.dial import Route, dial
from safefetch.net.own_addresses import is_own
from safefetch.net.runtimes import Runtime
from safefetch.net.runtimes.on_asyncio import AsyncioRuntime
from safefetch.net.stream import Stream
from safefetch.proxy.access import Access, Client
from safefetch.rules.budget import Budget, Caps
from safefetch.rules.tunnels import inspects_tunnels
from safefetch.rules.url import Url
from safefetch.rules.verdicts import Judged, check_addresses, check_host_rules
from safefetch.settings import Resolver

T = TypeVar("T")

DNS_CACHE_SECONDS = 5.0
DNS_CACHE_NAMES = 1024
_MAX_REMEMBERED_ADDRESSES = 32
# `dial` wants a budget to word its errors. This one has no deadline, and nothing is spent from it.
_budget_for = lru_cache(DNS_CACHE_NAMES)(partial(Budget, Caps(budget_seconds=None)))


class _SocketTaskRuntime(AsyncioRuntime):
    """A `SocketTask` is no asyncio task, and an async resolver may count on being in one."""

    async def finish(self, awaitable: Awaitable[T], until: float) -> T:
        return await asyncio.ensure_future(super().finish(awaitable, until))


_RUNTIME = _SocketTaskRuntime()


class ClientChecks(Route):
    """One client's `Route`. Its `policy` is what is enforced: in report mode, not `allow_hosts`."""

    def __init__(self, access: Access, client: Client | None, resolver: Resolver | None) -> None:
        self.name = client.name if client else None
        self.owner = self.name or ""  # whom its connections count against
        enforced = self.stated_policy = (client or access).policy
        if (client or access).report_only and enforced.allow_hosts is not None:
            enforced = replace(enforced, allow_hosts=[*enforced.allow_hosts, "*"])
        super().__init__(enforced, resolver, access.proxy, access.proxy_resolves)
        self.inspects_tunnels = inspects_tunnels(self.stated_policy)
        # A caller's own resolver is asked every time: it knows best what may be kept.
        self._keeps_answers = resolver is None
        self._answers: dict[str, tuple[float, list[str]]] = {}
        # The verdict on a name depends on nothing but the policy, which never changes here.
        self._passed: set[Url] = set()
        # Nor does the verdict on its addresses, but for whether some have become this machine's.
        self._judged: dict[Url, tuple[list[str], Judged, list[str]]] = {}

    def check(self, url: Url) -> None:
        if url not in self._passed:
            super().check(url)
            if len(self._passed) >= DNS_CACHE_NAMES:
                self._passed.clear()
            if url.address is None:
                self._passed.add(url)

    def check_answers(self, url: Url, answers: list[str]) -> Judged:
        known = self._judged.get(url)
        if known and known[0] == answers and not any(map(is_own, known[2])):
            return known[1]
        not_own: list[str] = []

        def is_own_now(address: str) -> bool:
            not_own.append(address)
            return is_own(address)

        judged = check_addresses(self.policy, url, answers, is_own_now)
        if len(self._judged) >= DNS_CACHE_NAMES:
            self._judged.clear()
        if len(answers) <= _MAX_REMEMBERED_ADDRESSES:
            self._judged[url] = answers, judged, not_own
        return judged

    def admit(self, url: Url) -> Blocked | None:
        """The rules that need no lookup. Raises a refusal, or returns one that is only reported."""
        self.check(url)
        return None if self.policy is self.stated_policy else self.apply(check_host_rules, url)

    def apply(self, rule: Callable[..., None], *args: object) -> Blocked | None:
        """Call `rule(policy, *args)`. Raises its refusal, or returns one that is only reported."""
        rule(self.policy, *args)
        if self.policy is not self.stated_policy:
            try:
                rule(self.stated_policy, *args)
            except Blocked as refusal:
                return refusal
        return None

    def check_again(self, url: Url, address: str | None) -> None:
        """Judge a connection that was opened under another policy."""
        self.check(url)
        if address is not None:
            super().check_answers(url, [address])

    async def dial(self, url: Url, until: float, whole: bool) -> Stream:
        try:
            return await dial(self, url, _RUNTIME, _budget_for(url), until, whole=whole)
        except Exception:
            self._answers.pop(url.host, None)  # the host may have moved
            raise

    async def look_up(self, url: Url, runtime: Runtime, until: float) -> list[str]:
        expiry, answers = self._answers.get(url.host, (0.0, []))
        if monotonic() >= expiry:
            answers = await super().look_up(url, runtime, until)
            if self._keeps_answers:
                if len(self._answers) >= DNS_CACHE_NAMES:
                    del self._answers[next(iter(self._answers))]
                self._answers[url.host] = (monotonic() + DNS_CACHE_SECONDS, answers)
        return answers


class Authenticator:
    """Finds the checks that go with a request. A client with no name is its source address."""

    def __init__(self, access: Access, resolver: Resolver | None, proxy_token: object) -> None:
        """`proxy_token` outlasts a reload, so that lookups under way go on counting."""
        self._proxy_token = proxy_token
        # A program on this machine can take any loopback address as its source.
        self._believes_peers = access.open_relay
        self._unnamed = None if access.needs_credentials else ClientChecks(access, None, resolver)
        self._of_peer = lru_cache(DNS_CACHE_NAMES)(self._owned_by)
        self._named: dict[bytes, tuple[bytes, ClientChecks]] = {}
        for client in access.clients:
            checks = self._owned_by(ClientChecks(access, client, resolver), client.name)
            self._named[client.name.encode()] = (_digest(client.secret.encode()), checks)

    def find(self, credentials: bytes, peer: str) -> ClientChecks | None:
        if self._unnamed is not None:
            return self._of_peer(self._unnamed, peer)
        scheme, _, encoded = credentials.partition(b" ")
        try:
            name, _, secret = binascii.a2b_base64(encoded.strip(), strict_mode=True).partition(b":")
        except binascii.Error:
            return None
        # Digests have one length, and an unknown name does the same work as a known one.
        expected, checks = self._named.get(name, (bytes(32), None))
        is_right = compare_digest(_digest(secret), expected)
        return checks if is_right and scheme.lower() == b"basic" else None

    def _owned_by(self, checks: ClientChecks, owner: str) -> ClientChecks:
        checks = copy(checks)
        checks.owner = owner
        checks.asker = (self._proxy_token, owner if self._believes_peers else checks.name)
        return checks


def _digest(secret: bytes) -> bytes:
    return sha256(secret).digest()
