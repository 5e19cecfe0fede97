"""Who may use the proxy, and under which policy."""

from __future__ import annotations

import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from safefetch.errors import PolicyError
from safefetch.net.dial import DEFAULT_POLICY
from safefetch.net.upstream import parse_upstreams
from safefetch.rules.addresses import LOOPBACK, parse_address
from safefetch.rules.policy import Policy
from safefetch.settings import ProxySetting

_CLIENT_NAME = re.compile(r"[A-Za-z0-9._-]{1,64}")


@dataclass(frozen=True)
class Client:
    """A caller that gives its name and secret as Basic credentials in Proxy-Authorization."""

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
    """With `clients`, each has its own policy and nobody else is served."""

    policy: Policy = DEFAULT_POLICY
    clients: Sequence[Client] = ()
    report_only: bool = False
    open_relay: bool = False  # serve unnamed clients on an address other than loopback
    proxy: ProxySetting | None = field(default=None, repr=False)
    proxy_resolves: bool = False

    def __post_init__(self) -> None:
        if len({client.name for client in self.clients}) < len(self.clients):
            raise PolicyError("two clients have the same name")
        try:
            parse_upstreams(self.proxy, self.proxy_resolves)
        except ValueError as error:
            raise PolicyError(str(error)) from None

    def check_listener(self, listener: socket.socket) -> None:
        if self.clients or self.open_relay:
            return
        if listener.family in (socket.AF_INET, socket.AF_INET6):
            host = listener.getsockname()[0].partition("%")[0]
            if parse_address(host).number not in LOOPBACK:
                raise PolicyError(
                    f"on {host} the proxy would serve anyone who can reach it. Define clients, "
                    "or pass --open-relay (open_relay=True) if a firewall decides who can"
                )
