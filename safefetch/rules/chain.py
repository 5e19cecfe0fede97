"""Step 5: the rules that span a redirect chain, whoever follows the redirects."""

from __future__ import annotations

import re
from base64 import b64encode
from collections.abc import AsyncIterable, Iterable
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from safefetch.errors import Blocked, Reason
from safefetch.rules.budget import Budget, Caps
from safefetch.rules.cookies import ChainJar, CookieLedger
from safefetch.rules.headers import BODY_HEADERS, RawHeaders, Reach, reach_of, values_of
from safefetch.rules.url import Url, parse_url

IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})
REDIRECT_STATUSES = frozenset({301, 302, 303, 307, 308})
_ANY_ORIGIN = Reach.ANY_ORIGIN  # looking a member up takes as long as the rest of its header
_NON_ASCII = rb"[\x80-\xff]"

Body = bytes | Iterable[bytes] | AsyncIterable[bytes]


class Request(NamedTuple):
    method: str
    url: Url
    headers: RawHeaders
    body: Body = b""


class Hop(NamedTuple):
    """A request that has passed the chain's rules, and its place in the chain."""

    request: Request  # as it is sent
    budget: Budget
    number: int
    has_left: bool  # whether the chain has ever been outside its first origin
    stripped: tuple[str, ...]  # the names of what was held back, on this hop or an earlier one
    sends_credentials: bool = False


def first_hop(request: Request, caps: Caps, *, send_credentials: bool) -> Hop:
    hop = Hop(request, Budget(caps, request.url), 1, False, ())
    if request.url.userinfo:  # it has become a header or it is dropped; nothing keeps it
        hop.budget.url = url = request.url._replace(userinfo="")
        stripped = () if send_credentials else ("userinfo",)
        hop = hop._replace(request=request._replace(url=url), stripped=stripped)
    return _cleaned(hop, send_credentials, None)


def later_hop(
    previous: Hop,
    request: Request,
    *,
    send_credentials: bool,
    ledger: CookieLedger | None = None,
    is_retry: bool = False,
) -> Hop:
    budget, number = previous.budget, previous.number + (not is_retry)
    budget.url = request.url
    if number > budget.caps.max_hops:
        raise budget.out_of_hops()
    leaves = leaves_origin(previous.request.url, request.url)
    if leaves and request.body:
        why = "the redirect to it would send the request's body to another origin."
        raise request.url.refusal(Reason.BODY_REPLAY, why)
    hop = Hop(request, budget, number, previous.has_left or leaves, previous.stripped)
    return _cleaned(hop, send_credentials, ledger)


def as_changed(hop: Hop, request: Request) -> Hop:
    """The hop after other code, such as a tracer, has had its request and may have changed it."""
    headers = [header for header in request.headers if header[0].lower() != b"host"]
    credentials = hop.sends_credentials
    if leaves_origin(hop.request.url, request.url):
        request = request._replace(headers=headers)
        return later_hop(hop, request, send_credentials=credentials, is_retry=True)
    # Those that passed once stay: a server's cookies go further than the caller's.
    passed = set(hop.request.headers)
    added = request._replace(headers=[header for header in headers if header not in passed])
    checked = _cleaned(hop._replace(request=added), credentials, None)
    host, *allowed = checked.request.headers
    kept = [header for header in headers if header in passed or header in allowed]
    return checked._replace(request=request._replace(headers=[host, *kept]))


def with_basic_auth(request: Request) -> Request:
    """Turn `user:password@` into the header, unless the caller gave one."""
    if not request.url.userinfo or values_of(request.headers, b"authorization"):
        return request
    header = (b"Authorization", basic_credentials(request.url.userinfo))
    return request._replace(headers=[*request.headers, header])


def basic_credentials(userinfo: str) -> bytes:
    user, _, password = userinfo.partition(":")
    return b"Basic " + b64encode(unquote_to_bytes(f"{user}:{password}"))


def is_redirect(status: int, headers: RawHeaders) -> bool:
    return status in REDIRECT_STATUSES and bool(values_of(headers, b"location"))


def redirected(request: Request, status: int, headers: RawHeaders) -> Request:
    """The request that a redirect asks for, as the Fetch standard builds it."""
    method, url, body = request.method, _location(request.url, headers), request.body
    dropped = {b"host"}
    if (status in (301, 302) and method == "POST") or (
        status == 303 and method not in ("GET", "HEAD")
    ):
        method, body = "GET", b""
        dropped |= BODY_HEADERS
    if not isinstance(body, bytes):
        raise stream_is_spent(url)
    kept = [(name, value) for name, value in request.headers if name.lower() not in dropped]
    return Request(method, url, kept, body)


def stream_is_spent(url: Url) -> Blocked:
    why = "the redirect to it needs the request's body again, and a stream is read only once."
    return url.refusal(Reason.BODY_REPLAY, why)


def with_cookies(hop: Hop, jar: ChainJar) -> Hop:
    """Add the cookies that the chain's servers set. They replace the caller's of the same name."""
    request = hop.request
    if not (from_jar := jar.pairs_for(request.url)):
        return hop
    renewed = {pair.partition(b"=")[0] for pair in from_jar}
    pairs = map(bytes.strip, b";".join(values_of(request.headers, b"cookie")).split(b";"))
    own = [pair for pair in pairs if pair and pair.partition(b"=")[0] not in renewed]
    headers = [header for header in request.headers if header[0].lower() != b"cookie"]
    headers.append((b"Cookie", b"; ".join(own + from_jar)))
    return hop._replace(request=request._replace(headers=headers))


def _location(base: Url, headers: RawHeaders) -> Url:
    location = values_of(headers, b"location")[0]  # the codec refuses different ones
    # Escaped byte by byte, so a path in any encoding goes back as it came.
    text = re.sub(_NON_ASCII, lambda byte: b"%%%02X" % byte[0][0], location).decode()
    url = parse_url(text, base)
    return url._replace(userinfo="", fragment=url.fragment or base.fragment)


def leaves_origin(old: Url, new: Url) -> bool:
    """Whether a redirect goes to another origin. The move from http to https does not count."""
    move = (old.scheme, old.port, new.scheme, new.port)
    is_upgrade = move == ("http", 80, "https", 443)
    return old.host != new.host or (move[:2] != move[2:] and not is_upgrade)


def _cleaned(hop: Hop, send_credentials: bool, ledger: CookieLedger | None) -> Hop:
    """Rebuild the headers from those that may reach this hop's origin."""
    method, url, headers, body = hop.request
    if method == "CONNECT":
        raise _unsafe(url, "CONNECT would hand over a raw connection")
    kept = [(b"Host", url.authority.encode())]
    stripped = []
    for header in headers:
        name, value = header
        if (reach := reach_of(name)) is _ANY_ORIGIN:
            kept.append(header)
        elif (lower := name.lower()) == b"host":
            _check_host(url, value)
        elif lower == b"upgrade":
            raise _unsafe(url, "an Upgrade header would hand over a raw connection")
        elif lower == b"content-length" and values_of(headers, b"transfer-encoding"):
            raise _unsafe(url, "it has both Content-Length and Transfer-Encoding")
        elif (
            (lower, value) == (b"content-length", b"0")
            or (reach is Reach.FIRST_ORIGIN and not hop.has_left)
            or (reach is Reach.CREDENTIAL and send_credentials and not hop.has_left)
        ):
            kept.append((name, value))
        else:
            pairs = ledger.set_by_servers(url, value) if ledger and lower == b"cookie" else []
            if pairs:
                kept.append((name, b"; ".join(pairs)))
            if len(pairs) <= value.count(b";"):
                stripped.append(lower.decode("latin-1"))
    names = tuple(dict.fromkeys([*hop.stripped, *stripped])) if stripped else hop.stripped
    sent = Request(method, url, kept, body)
    return Hop(sent, hop.budget, hop.number, hop.has_left, names, send_credentials)


def _check_host(url: Url, value: bytes) -> None:
    host = value.decode("latin-1")
    if host == url.authority:
        return
    try:
        named = parse_url(f"{url.scheme}://{host}")
    except Blocked:
        named = None
    if named is None or (named.name, named.port) != (url.name, url.port):
        raise _unsafe(url, "its Host header names another host or port than its URL")


def _unsafe(url: Url, why: str) -> Blocked:
    return url.refusal(Reason.UNSAFE_REQUEST, f"{why}.")
