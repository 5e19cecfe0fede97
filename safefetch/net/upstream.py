"""An upstream proxy: its URL, opening a tunnel through it, and what its refusals mean."""

from __future__ import annotations

import os
import ssl
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.request import getproxies_environment

import httpx

from safefetch.errors import PASSING_STATUSES, Blocked, Phase, failure
from safefetch.http1.framing import BadMessage
from safefetch.http1.responses import ResponseHead, ResponseParser
from safefetch.http1.writing import RequestWriter
from safefetch.net.stream import READ_SIZE, Stream
from safefetch.rules.chain import basic_credentials
from safefetch.rules.headers import RawHeaders
from safefetch.rules.proxy_status import TOKEN_HEADER, ProxyStatus
from safefetch.rules.text import printable
from safefetch.rules.url import Url, parse_url
from safefetch.rules.verdicts import ANY_PROTOCOL
from safefetch.settings import ProxySetting

_PROXY_VARIABLES = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY")
_OTHER_MODE = (
    "If the proxy enforces your policy itself, pass proxy_resolves=True to send it names instead."
)


class Upstream(NamedTuple):
    """One proxy."""

    url: Url
    headers: tuple[tuple[bytes, bytes], ...]  # its credentials among them
    resolves: bool
    ssl_context: ssl.SSLContext | None

    def __repr__(self) -> str:
        return f"Upstream({self.url.origin})"


class Upstreams(NamedTuple):
    """The `proxy` setting: a proxy for each scheme, and the hosts that go without."""

    http: Upstream | None
    https: Upstream | None
    no_proxy: str = ""

    def choose(self, url: Url) -> Upstream | None:
        if self.no_proxy and _is_exempt(url, self.no_proxy):
            return None
        return self.http if url.scheme == "http" else self.https


def parse_upstreams(proxy: ProxySetting | None, resolves: bool) -> Upstreams | None:
    """Raises ValueError, which never repeats the URL, since it may hold a password."""
    if isinstance(proxy, str):
        proxy = proxy.strip()
    if not proxy:
        if resolves:
            raise ValueError("proxy_resolves=True needs proxy=")
        return None
    if not isinstance(proxy, str) or proxy.lower() != "env":
        upstream = _parse(proxy, resolves, "proxy")
        return Upstreams(upstream, upstream)
    variables = {name: value.strip() for name, value in getproxies_environment().items()}

    def for_scheme(scheme: str) -> Upstream | None:
        name = scheme if variables.get(scheme) else "all"
        if not (text := variables.get(name)):
            return None
        return _parse(text if "://" in text else f"http://{text}", resolves, f"{name}_proxy")

    return Upstreams(for_scheme("http"), for_scheme("https"), variables.get("no", "").lower())


def _parse(proxy: ProxySetting, resolves: bool, setting: str) -> Upstream:
    try:
        url = parse_url(str(getattr(proxy, "url", proxy)))
    except Blocked:
        raise ValueError(f"{setting} must be an http:// or https:// URL") from None
    # By attribute, so that httpx2's Proxy serves as well as httpx's.
    headers = list(getattr(proxy, "headers", httpx.Headers()).raw)
    userinfo = url.userinfo
    if auth := getattr(proxy, "auth", None):
        userinfo = ":".join(part.replace("%", "%25") for part in auth)
    if userinfo:
        headers.append((b"Proxy-Authorization", basic_credentials(userinfo)))
    context = getattr(proxy, "ssl_context", None)
    return Upstream(url._replace(userinfo=""), tuple(headers), resolves, context)


def _is_exempt(url: Url, no_proxy: str) -> bool:
    """As curl reads NO_PROXY: a name covers those under it, and a network its literal addresses."""
    for entry in no_proxy.replace(",", " ").split():
        is_bare_ipv6 = entry.count(":") > 1 and "[" not in entry
        host = entry if is_bare_ipv6 else entry.removesuffix(f":{url.port}")
        host = host.strip("[]").lstrip("*").strip(".")
        if entry == "*" or url.name == host or (not url.address and url.name.endswith(f".{host}")):
            return True
        with suppress(ValueError):
            if url.address and ip_address(url.address.text) in ip_network(host, strict=False):
                return True
    return False


def unused_proxy_hint() -> str:
    for name in _PROXY_VARIABLES:
        if os.environ.get(name) or os.environ.get(name.lower()):
            return f' {name} is set, but is used only if you pass proxy="env".'
    return ""


async def request_tunnel(
    stream: Stream, upstream: Upstream, host: str, url: Url, until: float
) -> ResponseHead:
    """Send CONNECT and read the reply. Bytes behind it become the stream's `early_data`."""
    authority = (f"[{host}]:{url.port}" if ":" in host else f"{host}:{url.port}").encode()
    # `connect()` hands over the bare socket, so a server's greeting must stay in it.
    size = 1 if url.scheme == ANY_PROTOCOL else READ_SIZE
    try:
        request = RequestWriter(b"CONNECT", authority, [(b"Host", authority), *upstream.headers])
    except BadMessage as error:
        raise failure(httpx.LocalProtocolError, f"Bad request to the proxy: {error}.") from None
    await stream.write(request.head, until)
    parser = ResponseParser()
    try:
        while (head := parser.next_response(b"CONNECT")) is None or head.status < 200:
            if head is None:
                if not (data := await stream.borrow(until, size)):
                    raise ConnectionError("it gave no reply to CONNECT")
                parser.buffer += data
    except BadMessage:
        raise ConnectionError("its reply to CONNECT is not HTTP") from None
    stream.early_data = parser.buffer
    return head


def forwarding_headers(upstream: Upstream, token: str) -> RawHeaders:
    """What a plain HTTP request gains when it is handed to the proxy whole."""
    return [*upstream.headers, (TOKEN_HEADER, token.encode()), (b"Connection", TOKEN_HEADER)]


def check_forwarded(url: Url, status: int, headers: RawHeaders, token: str) -> None:
    """Raise if the reply to a plain HTTP request is the proxy's own."""
    proxy_status = ProxyStatus.find(headers)
    if proxy_status is not None and proxy_status.token == token:
        raise proxy_error(url, status, headers, address=None)
    if status == 407:
        raise proxy_error(url, status, [], address=None)


def proxy_error(
    url: Url, status: int, headers: RawHeaders, address: str | None
) -> httpx.TransportError:
    """The error for a proxy's reply. `address` is what it was sent in place of the name."""
    proxy_status = ProxyStatus.find(headers)
    if status == 403 and proxy_status is not None and proxy_status.reason:
        reason = printable(proxy_status.reason, limit=40)
        why = f"the proxy refused it ({reason})."
        # When it was sent an address, its own message repeats that address.
        if address is None:
            why += f" It said: {printable(proxy_status.details, limit=500)}"
        else:
            why += f" It was sent an address, which a host allowlist does not match. {_OTHER_MODE}"
        return url.refusal(reason, why, address)
    message = f"The proxy answered {status} for {url.shown}."
    if status == 407:
        message += " It needs valid credentials, as in proxy='http://user:password@host:port'."
    elif status in (403, 405) and address is not None:
        port_rule = f"refuse a CONNECT to port {url.port}, as stock squid does for all but 443, or "
        message += (
            f" It may {port_rule if url.port != 443 else ''}allow hosts only by name, and it was "
            f"asked to CONNECT to the judged address. {_OTHER_MODE}"
        )
    elif proxy_status is not None:
        message += f" Its error was {printable(proxy_status.error, limit=40)}."
    permanent = status not in PASSING_STATUSES
    return failure(httpx.ProxyError, message, phase=Phase.CONNECT, permanent=permanent)
