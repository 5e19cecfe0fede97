"""`connect` and `check_host`: steps 2 to 4 for any protocol.

They hand over a socket or the judged addresses, never just a yes, because whoever then connected
by name would look it up again and could get another answer.
"""

import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Annotated, Any, TypedDict, Unpack

import httpx

from safefetch.decisions import OnDecision, report_allow, report_refusal
from safefetch.errors import Blocked, Reason, restated
from safefetch.fetch.check import Target, find_target
from safefetch.net.dial import Route, dial
from safefetch.net.runtimes import BLOCKING, Runtime, current_async_runtime, run_blocking
from safefetch.rules.budget import Budget, Caps
from safefetch.rules.policy import Policy
from safefetch.rules.url import Url, origin_url
from safefetch.rules.verdicts import ANY_PROTOCOL
from safefetch.settings import DestinationOptions, Resolver, caps_from, check_names, documented

_MAX_HOST_LENGTH = 1024
_Seconds = Annotated[
    float | None, Caps().budget_seconds, "The time to look up and to connect. None lifts it."
]


class CheckHostOptions(TypedDict, total=False):
    """What `check_host` takes. It has no proxy, since its caller connects to the addresses."""

    policy: Annotated[Policy | None, None, "Which hosts are allowed. By default, any public one."]
    resolver: Annotated[Resolver | None, None, "A function from a host name to its addresses."]
    on_decision: Annotated[OnDecision | None, None, "Called with the `Decision`."]
    budget_seconds: _Seconds


class ConnectOptions(DestinationOptions, total=False):
    """What `connect` takes."""

    budget_seconds: _Seconds


class ConnectionFailed(httpx.ConnectError, OSError):
    """httpx's error, which code written for plain sockets also catches."""


@documented(ConnectOptions)
def connect(host: str, port: int, **settings: Unpack[ConnectOptions]) -> socket.socket:
    """Open a TCP connection to a host that the policy allows, for any protocol.

    Args:
        host: A name or an IP address.
        port: Any port that `allow_ports` permits. Those that are unsafe for HTTP are allowed.

    Returns:
        A blocking socket, connected to a judged address. Closing it is up to you.

    Raises:
        Blocked: The host, the port or an address is refused, or `budget_seconds` ran out.
        OSError: There is no address, or no connection. It is also an `httpx.ConnectError`.
    """
    sock = run_blocking(_connect(host, port, settings, BLOCKING))
    sock.settimeout(socket.getdefaulttimeout())
    return sock


@documented(ConnectOptions)
async def connect_async(host: str, port: int, **settings: Unpack[ConnectOptions]) -> socket.socket:
    """`connect` for asyncio and trio. The socket is non-blocking."""
    return await _connect(host, port, settings, current_async_runtime())


@documented(CheckHostOptions)
def check_host(host: str, port: int, **settings: Unpack[CheckHostOptions]) -> Target:
    """Judge a host as `connect` would, for a library that opens its own socket.

    Args:
        host: A name or an IP address.
        port: Any port that `allow_ports` permits.

    Returns:
        A `Target` with at least one address. Connect to its `addresses`, never to the name.

    Raises:
        Blocked: The host, the port or an address is refused, or `budget_seconds` ran out.
        OSError: The name has no address. It is also an `httpx.ConnectError`.
    """
    return run_blocking(_check_host(host, port, settings, BLOCKING))


@documented(CheckHostOptions)
async def check_host_async(host: str, port: int, **settings: Unpack[CheckHostOptions]) -> Target:
    """`check_host` for asyncio and trio."""
    return await _check_host(host, port, settings, current_async_runtime())


async def _connect(
    host: str, port: int, settings: Mapping[str, Any], runtime: Runtime
) -> socket.socket:
    check_names(settings, ConnectOptions)
    route, on_decision = Route.from_settings(settings), settings.get("on_decision")
    with _as_os_errors():
        try:
            url = _destination(host, port)
            if (upstream := route.upstream_for(url)) and upstream.url.scheme != "http":
                raise ValueError("a plain socket cannot carry TLS to a proxy: use an http:// one")
            budget = Budget(caps_from(settings), url)
            on_allow = partial(report_allow, on_decision, url)
            stream = await dial(route, url, runtime, budget, budget.deadline, on_allow=on_allow)
        except Blocked as refusal:
            report_refusal(on_decision, refusal)
            raise
    return stream.socket


async def _check_host(
    host: str, port: int, settings: Mapping[str, Any], runtime: Runtime
) -> Target:
    check_names(settings, CheckHostOptions)
    with _as_os_errors():
        return await find_target(partial(_destination, host, port), settings, runtime)


def _destination(host: str, port: int) -> Url:
    if not isinstance(host, str) or not isinstance(port, int) or isinstance(port, bool):
        raise TypeError("the host must be a string, and the port a whole number")
    if not 0 < port < 65536:
        raise Blocked("Refused the port: it must be from 1 to 65535.", Reason.PORT)
    if len(host) <= _MAX_HOST_LENGTH:
        with suppress(Blocked):
            url = origin_url("http", host.strip(), 1)  # on port 80 the authority would lack one
            authority = f"{url.authority.removesuffix(':1')}:{port:d}"
            return url._replace(scheme=ANY_PROTOCOL, port=port, authority=authority, target="")
    why = "it must be a name or an IP address alone, with no scheme, port or path"
    raise Blocked(f"Refused the host: {why}.", Reason.INVALID_URL)


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except (httpx.ConnectError, httpx.ProxyError) as error:
        failed = restated(ConnectionFailed, error)
        failed.errno = getattr(error.__cause__, "errno", None)
        raise failed from error.__cause__
