"""Steps 2 to 4 in order: resolve once, judge every address, connect to a judged one."""

from __future__ import annotations

import ssl
from time import monotonic

import httpx

from safefetch.errors import failure
from safefetch.net.connect import SocketOptions, connect, in_dialling_order
from safefetch.net.faults import network_error, timeout_error
from safefetch.net.own_addresses import is_own
from safefetch.net.resolver import NoAddress, Resolver, resolve, system_resolver
from safefetch.net.runtime import Runtime, TimeUp
from safefetch.net.stream import SocketStream, Stream
from safefetch.net.tls import TlsStream
from safefetch.net.trust import Certificate, Verify, context_for
from safefetch.net.upstream import (
    ProxySetting,
    Upstream,
    parse_upstream,
    proxy_error,
    request_tunnel,
    unused_proxy_hint,
)
from safefetch.rules.addresses import parse_address
from safefetch.rules.budget import Budget
from safefetch.rules.policy import Policy
from safefetch.rules.url import Url
from safefetch.rules.verdicts import Judged, check_addresses, check_destination

DEFAULT_POLICY = Policy()
_MAX_TUNNEL_ATTEMPTS = 4
_TUNNEL_ATTEMPT_SECONDS = 5.0


class Route:
    """The settings that decide where a connection goes and whom it trusts."""

    def __init__(
        self,
        policy: Policy | None = None,
        resolver: Resolver | None = None,
        verify: Verify = True,
        proxy: ProxySetting | None = None,
        proxy_resolves: bool = False,
        cert: Certificate | None = None,
        local_address: str | None = None,
        socket_options: SocketOptions | None = None,
    ) -> None:
        if not (policy is None or isinstance(policy, Policy)):
            raise TypeError(f"policy must be a Policy, not {type(policy).__name__}")
        if not (resolver is None or callable(resolver)):
            raise TypeError("resolver must be a callable from a host name to addresses")
        self.policy = DEFAULT_POLICY if policy is None else policy
        self.resolver = system_resolver if resolver is None else resolver
        self.upstream = parse_upstream(proxy, proxy_resolves)
        self._trust = (verify, cert)
        self._ssl_context: ssl.SSLContext | None = None
        self._socket_settings = (local_address, tuple(socket_options or ()))

    @property  # not cached_property, whose lock a forked child can inherit held
    def ssl_context(self) -> ssl.SSLContext:
        if self._ssl_context is None:
            self._ssl_context = context_for(*self._trust)
        return self._ssl_context

    @property
    def identity(self) -> object:
        """Equal for two routes only if each may use the other's connections."""
        resolver: object = self.resolver
        try:
            hash(resolver)
        except TypeError:
            resolver = id(resolver)  # kept alive by the connections that it made
        return self.policy, resolver, self.ssl_context, self.upstream, self._socket_settings

    def forwards(self, url: Url) -> bool:
        """Whether requests are handed to the proxy whole, with no tunnel."""
        return self.upstream is not None and self.upstream.resolves and url.scheme == "http"

    def check(self, url: Url) -> None:
        """The rules that need no lookup. They apply to each request, pooled or not."""
        check_destination(self.policy, url, is_own)

    async def locate(self, url: Url, runtime: Runtime, budget: Budget, until: float) -> Judged:
        """The addresses of a URL that has passed `check`. None, when the proxy resolves."""
        if url.address:
            return Judged((url.address,))
        if self.upstream is not None and self.upstream.resolves:
            if url.is_localhost:  # the one name whose addresses are known without DNS
                check_addresses(self.policy, url, system_resolver(url.name), is_own)
            return Judged(())
        try:
            answers = await _answers(self.resolver, url, runtime, until)
        except TimeUp:
            hint = self._lookup_hint()
            raise timeout_error(httpx.ConnectTimeout, "looking up", budget, until, hint) from None
        except NoAddress as error:
            message = f"Found no address for {url.shown}.{self._lookup_hint()}"
            raise failure(httpx.ConnectError, message) from error.__cause__
        return check_addresses(self.policy, url, answers, is_own)

    async def open(
        self, url: Url, addresses: Judged, runtime: Runtime, budget: Budget, until: float
    ) -> tuple[Stream, str | None]:
        """A stream to one of the addresses, directly or through a tunnel, and that address."""
        if self.upstream is not None:
            return await self._open_tunnel(self.upstream, url, addresses, runtime, budget, until)
        try:
            sock, address = await connect(
                addresses, url.port, runtime, until, *self._socket_settings
            )
        except (OSError, TimeUp) as error:
            raise _unreachable(url.shown, error, budget, until, unused_proxy_hint()) from error
        return SocketStream(sock, runtime), address.text

    async def open_to_proxy(self, runtime: Runtime, budget: Budget, until: float) -> Stream:
        assert self.upstream is not None
        url, stream = self.upstream.url, None
        resolver = system_resolver if url.is_localhost else self.resolver
        try:
            answers = [url.name] if url.address else await _answers(resolver, url, runtime, until)
            # The operator chose the proxy, so its address may be private.
            addresses = Judged(tuple(map(parse_address, answers)))
            sock, _ = await connect(addresses, url.port, runtime, until, *self._socket_settings)
            stream = SocketStream(sock, runtime)
            if url.scheme == "http":
                return stream
            secured = TlsStream(stream, self.upstream.ssl_context or self.ssl_context, url.name)
            await secured.handshake(until)
            return secured
        except BaseException as error:
            if stream is not None:
                stream.close()
            if isinstance(error, OSError | TimeUp):
                raise _unreachable("the proxy", error, budget, until) from error
            if isinstance(error, NoAddress | ValueError):
                raise failure(httpx.ConnectError, "Found no address for the proxy.") from error
            raise

    async def _open_tunnel(
        self,
        upstream: Upstream,
        url: Url,
        addresses: Judged,
        runtime: Runtime,
        budget: Budget,
        until: float,
    ) -> tuple[Stream, str | None]:
        # IPv4 first: the order of the answer reflects this machine's routes, not the proxy's.
        ordered = in_dialling_order(Judged(tuple(sorted(addresses, key=lambda a: a.version))))
        untried: list[str | None] = [a.text for a in ordered[:_MAX_TUNNEL_ATTEMPTS]] or [None]
        while True:
            address = untried.pop(0)
            stream = await self.open_to_proxy(runtime, budget, until)
            share = min(_TUNNEL_ATTEMPT_SECONDS, (until - monotonic()) / (len(untried) + 1))
            patience = monotonic() + share if untried else until
            try:
                status, headers = await request_tunnel(
                    stream, upstream, address or url.name, url.port, patience
                )
            except BaseException as error:
                stream.close()
                if isinstance(error, TimeUp) and untried:
                    continue
                if isinstance(error, OSError | TimeUp):
                    raise _unreachable("the proxy", error, budget, until) from error
                raise
            if status < 300:
                return stream, address
            stream.close()
            if status < 500 or not untried:
                raise proxy_error(url, status, headers, None if url.address else address)

    def _lookup_hint(self) -> str:
        if self.upstream is None:
            return unused_proxy_hint()
        return " If only the proxy has DNS, and it enforces your policy, pass proxy_resolves=True."


async def _answers(resolver: Resolver, url: Url, runtime: Runtime, until: float) -> list[str]:
    try:
        return await resolve(resolver, url.host, runtime, until)
    except OSError as error:
        if error.errno is None:  # not the system's: a signal handler's TimeoutError, say
            raise
        raise network_error(httpx.ConnectError, f"Could not look up {url.shown}", error) from error


def _unreachable(
    whom: str, error: OSError | TimeUp, budget: Budget, until: float, hint: str = ""
) -> httpx.TransportError:
    if isinstance(error, TimeUp):
        return timeout_error(httpx.ConnectTimeout, "connecting to", budget, until, hint)
    return network_error(httpx.ConnectError, f"Could not connect to {whom}", error, hint)
