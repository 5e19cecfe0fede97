"""An upstream proxy: its URL, opening a tunnel through it, and what its refusals mean."""

from __future__ import annotations

import os
import ssl
from collections.abc import Callable
from typing import NamedTuple

import httpx

from safefetch.errors import PASSING_STATUSES, Blocked, failure
from safefetch.net.stream import Stream
from safefetch.rules.chain import basic_credentials
from safefetch.rules.headers import RawHeaders
from safefetch.rules.proxy_status import TOKEN_HEADER, ProxyStatus
from safefetch.rules.text import printable
from safefetch.rules.url import Url, parse_url

ProxySetting = str | httpx.URL | httpx.Proxy

_PROXY_VARIABLES = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY")
_OTHER_MODE = (
    "If the proxy enforces your policy itself, pass proxy_resolves=True to send it names instead."
)


class Upstream(NamedTuple):
    url: Url
    headers: tuple[tuple[bytes, bytes], ...]  # its credentials among them
    resolves: bool
    ssl_context: ssl.SSLContext | None
    # For tunnels whose server may speak first. Without it, bytes behind the 200 are an error.
    on_early_data: Callable[[Stream, bytes], None] | None = None

    def __repr__(self) -> str:
        return f"Upstream({self.url.origin})"


def parse_upstream(proxy: ProxySetting | None, resolves: bool) -> Upstream | None:
    if proxy is None:
        if resolves:
            raise ValueError("proxy_resolves=True needs proxy=")
        return None
    try:
        url = parse_url(str(getattr(proxy, "url", proxy)))
    except Blocked:
        raise ValueError("proxy must be an http:// or https:// URL") from None
    # By attribute, so that httpx2's Proxy serves as well as httpx's.
    headers = list(getattr(proxy, "headers", httpx.Headers()).raw)
    userinfo = url.userinfo
    if auth := getattr(proxy, "auth", None):
        userinfo = ":".join(part.replace("%", "%25") for part in auth)
    if userinfo:
        headers.append((b"Proxy-Authorization", basic_credentials(userinfo)))
    context = getattr(proxy, "ssl_context", None)
    return Upstream(url._replace(userinfo=""), tuple(headers), resolves, context)


def unused_proxy_hint() -> str:
    for name in _PROXY_VARIABLES:
        if os.environ.get(name) or os.environ.get(name.lower()):
            return f" {name} is set, but safefetch never uses it: pass proxy= to go through it."
    return ""


async def request_tunnel(
    stream: Stream, upstream: Upstream, host: str, port: int, until: float
) -> tuple[int, RawHeaders]:
    """Send CONNECT, and return the status and headers of the proxy's reply."""
    import h11

    from safefetch.rules.framing import Framing, TooMuchFraming

    authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    parser = h11.Connection(h11.CLIENT)
    headers = [(b"Host", authority.encode()), *upstream.headers]
    request = h11.Request(method="CONNECT", target=authority, headers=headers)
    await stream.write(parser.send(request), until)
    framing = Framing()
    try:
        while not isinstance(event := parser.next_event(), h11.Response):
            if event is h11.NEED_DATA:
                if not (data := await stream.read(until)):
                    raise ConnectionError("it gave no reply to CONNECT")
                framing.feed(data)
                parser.receive_data(data)
    except (h11.ProtocolError, TooMuchFraming):
        raise ConnectionError("its reply to CONNECT is not HTTP") from None
    if event.status_code < 300 and (early := parser.trailing_data[0]):
        if upstream.on_early_data is None:
            raise ConnectionError("data came through the tunnel before any was sent")
        upstream.on_early_data(stream, early)
    return event.status_code, event.headers.raw_items()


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
    return failure(httpx.ProxyError, message, permanent=status not in PASSING_STATUSES)
