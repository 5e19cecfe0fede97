"""The rules of a redirect chain that another client follows.

httpx, requests and aiohttp each follow redirects themselves, and show an adapter one request at
a time. The adapter's job is to find the hop that led to a request, if any did. `ChainRules` does
the rest, and `Link` is what an adapter leaves on a request to find that hop again.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from safefetch.rules.budget import Budget, Caps
from safefetch.rules.chain import Hop, Request, first_hop, later_hop
from safefetch.rules.cookies import CookieLedger
from safefetch.rules.headers import RawHeaders, values_of
from safefetch.rules.url import Url
from safefetch.settings import caps_from


class ChainRules:
    """The budgets and header rules of one transport or session, from its settings."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._caps = caps_from(settings, Caps())
        self._has_own_deadline = "budget_seconds" in settings
        self._send_credentials: bool = settings.get("send_credentials", True)
        self._ledger = CookieLedger()

    def caps_for(self, timeout: float | None, budgets: Mapping[str, Any]) -> Caps:
        """The budgets of a chain, from its first request's longest timeout and own budgets.

        The default deadline stretches to the timeout: whoever waits ten minutes for one read
        does not want the whole answer cut off after 30 seconds.
        """
        caps = self._caps
        if timeout and not self._has_own_deadline and timeout > (caps.budget_seconds or 0):
            caps = caps._replace(budget_seconds=timeout)
        return caps if budgets.keys().isdisjoint(Caps._fields) else caps_from(budgets, caps)

    def hop(self, request: Request, previous: Hop | None, caps: Caps) -> Hop:
        """Check a request, and keep the headers that may reach its origin.

        `previous` is the hop whose redirect led to it. With none it starts a chain, under `caps`.
        Raises `Blocked`, which the caller reports.
        """
        credentials = self._send_credentials
        if previous is None:
            return first_hop(request, caps, send_credentials=credentials)
        return later_hop(previous, request, send_credentials=credentials, ledger=self._ledger)

    def previous_hop(
        self, request: object, link: Link | None, earlier: Sequence[tuple[object, Url]], caps: Caps
    ) -> Hop | None:
        """The hop that led to a client's request, if any did.

        `earlier` has the requests that the client says were redirected on the way, with their
        URLs. Those that never reached the adapter, as when a cache answered, are counted now.

        A first request that is sent again starts a new chain. A later one keeps its place, or it
        would become the first origin and be sent the keys.
        """
        if link and link.is_for(request):
            return link.before
        unseen = []
        for redirected, url in reversed(earlier):
            if link and link.after and link.is_for(redirected):
                break
            unseen.append(url)
        hop = link.follow() if link else None
        for url in reversed(unseen):
            hop = self.hop(Request("GET", url, []), hop, caps)
        return hop

    def note_cookies(self, hop: Hop, headers: RawHeaders) -> None:
        """Note a response's cookies, so that a later redirect to its host may carry them."""
        if set_cookies := values_of(headers, b"set-cookie"):
            self._ledger.record(hop.request.url, set_cookies)


class Link:
    """One request's place in its chain, kept where the client copies it to the next request."""

    __slots__ = ("_request", "after", "before", "is_followed")

    def __init__(self, request: object, before: Hop | None, after: Hop | None = None) -> None:
        self._request = weakref.ref(request)
        self.before = _place(before)  # the hop that led to the request
        self.after = _place(after)  # the request's own hop, once a redirect has answered it
        self.is_followed = False

    def is_for(self, request: object) -> bool:
        return self._request() is request

    def follow(self) -> Hop | None:
        """The hop that led to a request made from the linked one."""
        if self.after is None:
            return self.before
        if self.is_followed:  # one request was sent twice, and each chain gets its own budgets
            budget = self.after.budget
            return self.after._replace(budget=Budget(budget.caps, budget.url))
        self.is_followed = True
        return self.after

    def __repr__(self) -> str:
        return "<safefetch chain>"


def _place(hop: Hop | None) -> Hop | None:
    """A link can outlive its request, so it keeps neither the headers nor the body."""
    return hop and hop._replace(request=Request(hop.request.method, hop.request.url, []))


def uncacheable(hop: Hop, target: Url | None, headers: RawHeaders) -> RawHeaders:
    """A redirect's headers, marked `no-store` if the chain is or will be at another origin.

    A cache that replayed such a redirect would hide it from the adapter beneath, which would take
    the next request for a first one. `target` is None when it could be anywhere.
    """
    if target is not None and target.origin == hop.request.url.origin and not hop.has_left:
        return headers
    kept = [header for header in headers if header[0].lower() != b"cache-control"]
    return [*kept, (b"Cache-Control", b"no-store")]
