"""Steps 2 to 4, in order: check, resolve once, judge every address, connect to a judged one.

`dial` is the only way to a socket, for the clients, the proxy and `connect()` alike. It takes a
destination and never an address, so no caller can do a later step without the earlier ones.
"""

from __future__ import annotations

import ssl
from collections.abc import Callable, Hashable, Mapping
from time import monotonic
from typing import Any, Self

import httpx

from safefetch.errors import Phase, failure
from safefetch.net.connect import connect, in_dialling_order
from safefetch.net.enclosing_sandbox import judged_outside
from safefetch.net.own_addresses import is_own
from safefetch.net.resolver import NoAddress, resolve, system_resolver
from safefetch.net.runtimes import Runtime, TimeUp
from safefetch.net.stream import SocketStream, Stream
from safefetch.net.tls import TlsStream, handshake_hint
from safefetch.net.trust import context_for
from safefetch.net.upstream import (
    Upstream,
    parse_upstreams,
    proxy_error,
    request_tunnel,
    unused_proxy_hint,
)
from safefetch.rules.addresses import parse_address
from safefetch.rules.budget import Budget
from safefetch.rules.policy import Policy
from safefetch.rules.text import printable
from safefetch.rules.url import Url
from safefetch.rules.verdicts import Judged, check_addresses, check_destination
from safefetch.settings import ProxySetting, Resolver, SocketOptions

DEFAULT_POLICY = Policy()
_MAX_TUNNEL_ATTEMPTS = 4
_TUNNEL_ATTEMPT_SECONDS = 5.0
_ONLY_THE_PROXY_HAS_DNS = (
    " If only the proxy has DNS, and it enforces your policy, pass proxy_resolves=True."
)


class Route:
    """The settings that decide where a connection goes. Lookups count against `asker`."""

    def __init__(
        self,
        policy: Policy | None = None,
        resolver: Resolver | None = None,
        proxy: ProxySetting | None = None,
        proxy_resolves: bool = False,
        local_address: str | None = None,
        socket_options: SocketOptions | None = None,
        asker: Hashable = None,
    ) -> None:
        if not (policy is None or isinstance(policy, Policy)):
            raise TypeError(f"policy must be a Policy, not {type(policy).__name__}")
        if not (resolver is None or callable(resolver)):
            raise TypeError("resolver must be a callable from a host name to addresses")
        self.policy = DEFAULT_POLICY if policy is None else policy
        self.resolver = system_resolver if resolver is None else resolver
        self.upstreams = parse_upstreams(proxy, proxy_resolves)
        self.socket_settings = (local_address, tuple(socket_options or ()))
        self.asker = object() if asker is None else asker

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        names = "policy", "resolver", "proxy", "proxy_resolves", "local_address", "socket_options"
        return cls(**{name: settings[name] for name in names if name in settings})

    def upstream_for(self, url: Url) -> Upstream | None:
        return self.upstreams and self.upstreams.choose(url)

    def forwarder_for(self, url: Url) -> Upstream | None:
        """The proxy that requests for this URL are handed to whole, with no tunnel, if any."""
        upstream = self.upstream_for(url) if url.scheme == "http" else None
        return upstream if upstream is not None and upstream.resolves else None

    def check(self, url: Url) -> None:
        """The rules that need no lookup. They apply to each request, pooled or not."""
        try:
            check_destination(self.policy, url, is_own)
        except OSError as error:
            raise network_error(Phase.CONNECT, f"Could not judge {url.shown}", error) from error

    async def look_up(self, url: Url, runtime: Runtime, until: float) -> list[str]:
        """What the resolver says. A subclass may remember it, since it is judged each time."""
        return await resolve(self.resolver, url.host, runtime, until, self.asker)

    def check_answers(self, url: Url, answers: list[str]) -> Judged:
        """The rules about addresses. They apply to each new connection."""
        return check_addresses(self.policy, url, answers, is_own)


async def dial(
    route: Route,
    url: Url,
    runtime: Runtime,
    budget: Budget,
    until: float,
    *,
    whole: bool = False,
    on_allow: Callable[[str | None], object] | None = None,
) -> Stream:
    """A stream to the URL's host and port, directly or through a tunnel.

    With `whole`, it leads to the proxy itself if `route.forwarder_for` names one. `on_allow` is
    told the address once the destination has passed, whether or not it then answers. Raises
    `Blocked`, or one of httpx's errors with its phase.
    """
    addresses = await judge(route, url, runtime, budget, until)
    stream: Stream | None = None
    try:
        try:
            if (upstream := route.upstream_for(url)) is None:
                sock, address = await connect(
                    addresses, url.port, runtime, until, *route.socket_settings
                )
                stream = SocketStream(sock, runtime)
                stream.address = address.text
            elif whole and route.forwarder_for(url):
                stream = await _connect_to_proxy(route, upstream, runtime, until)
            else:
                stream = await _open_tunnel(route, upstream, url, addresses, runtime, until)
        except TimeUp:
            hint = " The proxy did not answer." if upstream else unused_proxy_hint()
            raise budget.out_of_time(Phase.CONNECT, until, hint) from None
        except OSError as error:
            what = f"Could not connect to {'the proxy' if upstream else url.shown}"
            hint = "" if upstream else unused_proxy_hint()
            raise network_error(Phase.CONNECT, what, error, hint) from error
        finally:
            if on_allow is not None:
                on_allow(stream.address if stream else addresses[0].text if addresses else None)
    except BaseException:
        if stream is not None:
            stream.close()
        raise
    return stream


async def judge(route: Route, url: Url, runtime: Runtime, budget: Budget, until: float) -> Judged:
    """Check, resolve and judge. There are no addresses when an upstream proxy resolves."""
    route.check(url)
    if url.address:
        return Judged((url.address,))
    upstream = route.upstream_for(url)
    try:
        if upstream is not None and upstream.resolves:
            if url.is_localhost:  # the one name whose addresses are known without DNS
                check_addresses(route.policy, url, system_resolver(url.name), is_own)
            return Judged(())
        answers = await route.look_up(url, runtime, until)
        placeholder = judged_outside(route.policy, url, answers)
        return placeholder or route.check_answers(url, answers)
    except (TimeUp, NoAddress) as error:
        hint = _ONLY_THE_PROXY_HAS_DNS if upstream else unused_proxy_hint()
        if isinstance(error, TimeUp):
            raise budget.out_of_time(Phase.LOOKUP, until, hint) from None
        message = f"Found no address for {url.shown}.{hint}"
        raise failure(httpx.ConnectError, message, phase=Phase.LOOKUP) from error.__cause__
    except OSError as error:
        raise network_error(Phase.LOOKUP, f"Could not look up {url.shown}", error) from error


def network_error(phase: Phase, what: str, error: OSError, hint: str = "") -> httpx.TransportError:
    """A socket's or TLS's fault as httpx's error, worded without any resolved address."""
    if error.errno is None and not isinstance(error, ConnectionError):
        raise error  # not the kernel's: a signal handler's TimeoutError, say
    kinds = {Phase.SEND: httpx.WriteError, Phase.RECEIVE: httpx.ReadError}
    cause = printable(error.strerror or str(error), limit=200).rstrip(".")
    # A certificate or a protocol that is wrong now will be wrong in a minute.
    permanent = isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError)
    kind = kinds.get(phase, httpx.ConnectError)
    return failure(kind, f"{what}: {cause}.{hint}", phase=phase, permanent=permanent)


async def _connect_to_proxy(
    route: Route, upstream: Upstream, runtime: Runtime, until: float
) -> Stream:
    url = upstream.url
    resolver = system_resolver if url.is_localhost else route.resolver
    try:
        answers = [url.name]
        if not url.address:
            answers = await resolve(resolver, url.host, runtime, until, route.asker)
        # The operator chose the proxy, so its address may be private.
        addresses = Judged(tuple(map(parse_address, answers)))
    except (NoAddress, ValueError) as error:
        message = "Found no address for the proxy."
        raise failure(httpx.ConnectError, message, phase=Phase.LOOKUP) from error
    sock, _ = await connect(addresses, url.port, runtime, until, *route.socket_settings)
    stream: Stream = SocketStream(sock, runtime)
    try:
        if url.scheme == "https":
            # Never the origin's verify= or cert=: the proxy is about to be sent its password.
            stream = secured = TlsStream(
                stream, upstream.ssl_context or context_for(True), url.name
            )
            await secured.handshake(until)
    except BaseException as error:
        stream.close()
        if isinstance(error, ssl.SSLError):
            hint = " A proxy is verified by SSL_CERT_FILE, or by httpx.Proxy(url, ssl_context=)."
            hint = hint if handshake_hint(error) else ""
            raise network_error(Phase.TLS, "TLS with the proxy failed", error, hint) from error
        raise
    return stream


async def _open_tunnel(
    route: Route, upstream: Upstream, url: Url, addresses: Judged, runtime: Runtime, until: float
) -> Stream:
    # IPv4 first: the order of the answer reflects this machine's routes, not the proxy's.
    ordered = in_dialling_order(Judged(tuple(sorted(addresses, key=lambda a: a.version))))
    untried: list[str | None] = [a.text for a in ordered[:_MAX_TUNNEL_ATTEMPTS]] or [None]
    while True:
        address = untried.pop(0)
        stream = await _connect_to_proxy(route, upstream, runtime, until)
        share = min(_TUNNEL_ATTEMPT_SECONDS, (until - monotonic()) / (len(untried) + 1))
        patience = monotonic() + share if untried else until
        try:
            reply = await request_tunnel(stream, upstream, address or url.name, url, patience)
        except BaseException as error:
            stream.close()
            if isinstance(error, TimeUp) and untried:
                continue
            raise
        if reply.status < 300:
            stream.address = address
            return stream
        stream.close()
        if reply.status < 500 or not untried:
            raise proxy_error(url, reply.status, reply.headers, None if url.address else address)
