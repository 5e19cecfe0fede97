"""Who may use the proxy, and under which policy."""

from __future__ import annotations

import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from safefetch.errors import PolicyError
from safefetch.net.dial import DEFAULT_POLICY
from safefetch.net.upstream import parse_upstreams
from safefetch.rules.addresses import LOOPBACK, parse_address
from safefetch.rules.policy import Policy
from safefetch.settings import ProxySetting

_CLIENT_NAME = re.compile(r"[A-Za-z0-9._-]{1,64}")


@dataclass(frozen=True)
class Client:
    """A caller that gives its name and secret as Basic credentials in Proxy-Authorization.

    Args:
        name: 1 to 64 letters, digits, `.`, `_` or `-`. It appears in logs and metrics.
        secret: Printable text. Make it long and random.
        policy: Where this client's requests may go.
        report_only: Report what `allow_hosts` would refuse, and let it pass.

    Raises:
        PolicyError: If the name or the secret is not valid.
    """

    name: str
    secret: str = field(repr=False)
    policy: Policy = DEFAULT_POLICY
    report_only: bool = False

    def __post_init__(self) -> None:
        if not _CLIENT_NAME.fullmatch(self.name):
            raise PolicyError("a client's name is 1 to 64 letters, digits, '.', '_' or '-'")
        if not (self.secret and self.secret.isprintable()):
            raise PolicyError("a client's secret must be printable text, and not empty")


@dataclass(frozen=True)
class Access:
    """Who is served, under which policy, and through which upstream proxy.

    Args:
        policy: The policy of callers with no name. It is not used when there are `clients`.
        clients: Named clients, each with its own policy. Nobody else is then served.
        report_only: Report what the `allow_hosts` of `policy` would refuse, and let it pass.
        open_relay: Serve callers with no name on an address other than loopback.
        proxy: The URL of an upstream proxy. In a reload, `""` removes the one in use.
        proxy_resolves: Send that proxy names, and trust it to refuse internal addresses.
        named_only: Demand credentials even if `clients` is empty, and so serve nobody.

    Raises:
        PolicyError: If two clients have one name, or `proxy` is not an http or https URL.
    """

    policy: Policy = DEFAULT_POLICY
    clients: Sequence[Client] = ()
    report_only: bool = False
    open_relay: bool = False
    proxy: ProxySetting | None = field(default=None, repr=False)
    proxy_resolves: bool = False
    named_only: bool = False

    def __post_init__(self) -> None:
        if len({client.name for client in self.clients}) < len(self.clients):
            raise PolicyError("two clients have the same name")
        try:
            parse_upstreams(self.proxy, self.proxy_resolves)
        except ValueError as error:
            raise PolicyError(str(error)) from None

    @property
    def needs_credentials(self) -> bool:
        """Whether callers with no name are turned away."""
        return self.named_only or bool(self.clients)

    @property
    def is_shared(self) -> bool:
        """Whether there may be several clients, so that none may have every connection."""
        return len(self.clients) > 1 or (self.open_relay and not self.clients)

    def replacing(self, old: Access) -> Access:
        """What a reload from `old` puts in force: never less authentication, nor a way round.

        Raises:
            PolicyError: If it would drop the upstream proxy without saying so.
        """
        if old.proxy and self.proxy is None:
            raise PolicyError(
                'it names no upstream proxy, and one is in use. To stop using it, write proxy = ""'
            )
        # Not an error, which would leave the last client in force after it had been removed.
        return replace(self, named_only=True) if old.needs_credentials else self

    def check_listener(self, listener: socket.socket) -> None:
        """Raises `PolicyError` if this socket would make the proxy an open relay by accident."""
        if self.needs_credentials or self.open_relay:
            return
        if listener.family in (socket.AF_INET, socket.AF_INET6) and not is_on_loopback(listener):
            raise PolicyError(
                f"on {listener.getsockname()[0]} the proxy would serve anyone who can reach it. "
                "Define clients, or pass --open-relay (open_relay=True) if a firewall decides "
                "who can"
            )


def is_on_loopback(listener: socket.socket) -> bool:
    """Whether only this machine can reach a TCP socket."""
    return parse_address(listener.getsockname()[0].partition("%")[0]).number in LOOPBACK
