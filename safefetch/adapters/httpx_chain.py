"""Tells a request that the caller made from one that an httpx client built for a redirect.

The two look alike to a transport, yet only the first may carry the API key to a new origin, and
the wrappers between client and transport hide the difference: a cache answers a hop itself, and
a copy drops what we wrote on the request. So there are four sources, in order of precision:

1. The client's redirect loop, found on the call stack. It has the client's own request and every
   redirect so far, whatever the wrappers did.
2. The `Link` in the request's extensions, which httpx copies to the next request. It carries the
   budgets, and is all there is when the caller follows `next_request` by hand.
3. The redirects that this transport handed out, for a wrapper that sends a new request from
   another thread or task. They are matched by URL, so in doubt a key is held back.
4. The loops of other threads and tasks, for such a wrapper beneath a cache that answered the
   redirect itself. They are matched by URL too.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

from safefetch.adapters.call_stacks import callers_named, calls_anywhere
from safefetch.adapters.redirects import ChainRules, Link, uncacheable
from safefetch.adapters.urls import split_url
from safefetch.client.exchange import Exchange
from safefetch.errors import Blocked
from safefetch.rules.budget import Caps
from safefetch.rules.chain import Hop, Request, is_redirect, leaves_origin
from safefetch.rules.headers import RawHeaders
from safefetch.rules.url import Url

CHAIN_KEY = "safefetch.chain"
# Private to httpx and httpx2. If it changes, the second and third sources still hold the key back.
_LOOP_NAME = "_send_handling_redirects"
_MAX_PENDING = 1024
_PENDING_SECONDS = 300


def read_url(url: Any) -> Url:
    """Our form of httpx's or httpx2's URL."""
    return split_url(url.scheme, url.netloc.decode("ascii"), url.raw_path.decode("ascii"))


class _Pending(NamedTuple):
    """A redirect that was handed out."""

    page: int
    link: Link
    deadline: float  # its chain's
    expires: float


class Step(NamedTuple):
    """A request on its way through the transport."""

    hop: Hop
    previous: Hop | None
    owner: Any  # the request whose extensions the client will copy
    pending: _Pending | None  # the redirect that it was matched to by URL
    has_client: bool  # whether a client's loop is on the call stack


class HttpxChains:
    """Places each request that one transport is given in its chain."""

    def __init__(self, rules: ChainRules, is_async: bool) -> None:
        self._rules, self._is_async = rules, is_async
        self._pending: deque[_Pending] = deque(maxlen=_MAX_PENDING)

    def begin(self, given: Any, request: Request) -> Step:
        """`given` is httpx's or httpx2's, and `request` is our form of it. Raises `Blocked`."""
        owner, history = _client_loop(given)
        is_the_clients = owner is given or (owner is not None and owner.url == given.url)
        pending = None if is_the_clients else self._take_pending(_page(request.url))
        has_client = owner is not None
        if not has_client or pending is not None:
            owner = given
        extensions = given.extensions if owner is given else owner.extensions | given.extensions
        caps = self._caps_for(extensions)
        link = owner.extensions.get(CHAIN_KEY)
        previous = None
        if link or history:
            previous = self._rules.previous_hop(owner, link, _redirected(history), caps)
            self._take_pending(None)  # or the URLs of chains that are over would pile up
        if pending is not None and previous is None:
            # The match may be the caller's own request, which an old deadline must not refuse.
            pending.link.is_followed = monotonic() >= pending.deadline
            previous = pending.link.follow()
        try:
            hop = self._rules.hop(request, previous, caps)
            if not (has_client or hop.has_left) and (left := self._origin_left(request.url)):
                previous = self._rules.hop(Request("GET", left, []), previous, caps)
                hop = self._rules.hop(request, previous, caps)
        except Blocked:
            self._put_back(pending)
            raise
        if previous is not None:
            previous = previous._replace(stripped=hop.stripped)
            owner.extensions[CHAIN_KEY] = Link(owner, previous)
        return Step(hop, previous, owner, pending, has_client)

    def answered(self, step: Step, given: Any, exchange: Exchange) -> RawHeaders:
        """Note the response to a step, and return the headers to hand on."""
        status, headers = exchange.status, exchange.headers
        if b"\nset-cookie:" in exchange.head.lower_lines:
            self._rules.note_cookies(step.hop, headers)
        if status >= 400:
            self.failed(step)
        if not is_redirect(status, headers):
            return headers
        step.owner.extensions[CHAIN_KEY] = link = Link(step.owner, step.previous, step.hop)
        if target := _redirect_target(given, headers):
            deadline, expires = step.hop.budget.deadline, monotonic() + _PENDING_SECONDS
            self._pending.append(_Pending(_page(target), link, deadline, expires))
        # With no client in sight, any redirect that a cache replayed could hide the end of a chain.
        return uncacheable(step.hop, target if step.has_client else None, headers)

    def answered_above(self, step: Step) -> None:
        """Note a redirect that a wrapper gave, unless the transport beneath it has done so."""
        link = step.owner.extensions.get(CHAIN_KEY)
        if not (link and link.is_for(step.owner) and link.after and not link.is_followed):
            step.owner.extensions[CHAIN_KEY] = Link(step.owner, step.previous, step.hop)

    def failed(self, step: Step) -> None:
        """A wrapper may send a hop that failed again, and it must be recognised again."""
        self._put_back(step.pending)

    def _caps_for(self, extensions: Mapping[str, Any]) -> Caps:
        timeouts = extensions.get("timeout")
        longest = max(filter(None, timeouts.values()), default=None) if timeouts else None
        return self._rules.caps_for(longest, extensions)

    def _origin_left(self, url: Url) -> Url | None:
        """Another origin, from which a client in some thread or task is being led to `url`."""
        for names in calls_anywhere(_LOOP_NAME, self._is_async):
            history = names.get("history") if names.get("follow_redirects") else None
            with suppress(Blocked):  # another client's URL may be one that we refuse
                if history and _page(read_url(names["request"].url)) == _page(url):
                    for _, earlier in _redirected(history):
                        if leaves_origin(earlier, url):
                            return earlier
        return None

    def _take_pending(self, page: int | None) -> _Pending | None:
        """The oldest redirect to a page. Those that were followed or have expired are dropped."""
        now = monotonic()
        for pending in self._pending.copy():
            is_over = pending.link.is_followed or now > pending.expires
            if is_over or pending.page == page:
                with suppress(ValueError):  # another thread took it
                    self._pending.remove(pending)
                    if not is_over:
                        return pending
        return None

    def _put_back(self, pending: _Pending | None) -> None:
        if pending is not None:
            pending.link.is_followed = False
            self._pending.append(pending)


def _client_loop(request: Any) -> tuple[Any, Sequence[Any]]:
    """The request that the calling client is sending, and the responses that led to it.

    A wrapper may hold a client of its own, so an outer client that is sending the same URL wins.
    The request is None when no client is on the stack.
    """
    owner, history = None, ()
    for names in callers_named(_LOOP_NAME):
        sending = names.get("request")
        if sending is not None and (owner is None or sending.url == request.url):
            owner = sending
            history = names.get("history", ()) if names.get("follow_redirects") else ()
            if history or CHAIN_KEY in owner.extensions:
                break
    return owner, history


def _redirected(history: Sequence[Any]) -> list[tuple[object, Url]]:
    """A history also has the challenges that an auth flow answered, which are no part of it."""
    requests = [response.request for response in history if response.has_redirect_location]
    return [(request, read_url(request.url)) for request in requests]


def _redirect_target(request: Any, headers: RawHeaders) -> Url | None:
    """Where the client will go. It reads `Location` in its own way, which is not a browser's."""
    base = request.url
    try:
        url = type(base)(type(request.headers)(headers)["Location"])
        if url.scheme and not url.raw_host:
            url = url.copy_with(host=base.raw_host.decode("ascii"))
        return read_url(url if url.scheme else base.join(url))
    except Exception:  # each family has its own InvalidURL, and idna has errors too
        return None


def _page(url: Url) -> int:
    """Without the query, to which a wrapper may add. A hash, as a server chooses the length."""
    return hash(url.origin + url.target.partition("?")[0])
