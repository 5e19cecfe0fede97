"""The network inside a sandbox: which sockets listen there, and what each address stands for.

A sandbox's network holds nothing but loopback. An allowed name resolves to a placeholder, a
loopback address of its own, so the address that a connection was made to tells which host the
client meant. The sandbox sends out unbound sockets and they are bound from here, because the
owner of a user namespace may use ports below 1024 in it and the sandbox then needs no capability.

This module does not load the proxy, since `safefetch exec` starts its command before that.
"""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import itertools
import os
import socket
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from safefetch.rules import placeholders
from safefetch.rules.addresses import parse_address
from safefetch.rules.patterns import Pattern, parse_pattern
from safefetch.rules.policy import Policy
from safefetch.rules.url import Url, origin_url
from safefetch.sandbox import netlink
from safefetch.sandbox.errors import SandboxUnavailable

WEB_PORTS = (80, 443)
MAX_NAMES = 16_384
MAX_LISTENERS = 200  # one message carries 253 descriptors

_PROXY_PORT = 3128
_NAME_SERVER = "127.0.0.53"
_LOOPBACK = "127.0.0.1"
_EVERY_ADDRESS = "0.0.0.0"
# Development servers print the last two as their address. /etc/hosts has "sandbox".
_OWN_HOSTS = ("localhost", "127.0.0.1", "::1", _EVERY_ADDRESS, "sandbox")
_MAX_LISTENERS_A_PORT = 16
_BACKLOG = 4096


class Sockets(NamedTuple):
    """Sockets of the sandbox's network, bound and listening, for `Egress` to serve."""

    proxy: socket.socket
    dns: socket.socket
    direct: list[socket.socket]

    def all(self) -> list[socket.socket]:
        return [self.proxy, self.dns, *self.direct]

    def close(self) -> None:
        for each in self.all():
            each.close()


class Network:
    """The plan of one sandbox's network, and its table of placeholders.

    Attributes:
        ports: The ports on which a client needs no proxy settings.
        socket_kinds: The family and type of each socket that the sandbox must send out.
        variables: The proxy variables for the sandbox.
        files: The files that point its resolver at our name server, by path.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._unused = itertools.chain.from_iterable(itertools.repeat(placeholders.NUMBERS))
        self._listed: dict[str, str] = {}  # placeholders that have listeners of their own
        self._looked_up: dict[str, str] = {}  # the others, oldest first
        self._hosts: dict[str, str] = {}  # both, the other way round
        patterns = [*map(parse_pattern, [*(policy.allow_hosts or ()), *policy.allow_private_hosts])]
        self._literals = {each.address.text for each in patterns if each.address}
        if not os.path.exists("/proc/net/if_inet6"):  # this kernel has no IPv6
            self._literals = {address for address in self._literals if ":" not in address}
        self._listeners = list(itertools.islice(self._plan_listeners(patterns), MAX_LISTENERS))
        self.ports = list(dict.fromkeys(port for _, port in self._listeners))
        self._proxy_port = next(p for p in itertools.count(_PROXY_PORT) if p not in self.ports)
        self.socket_kinds = [
            (int(socket.AF_NETLINK), int(socket.SOCK_RAW)),
            (int(socket.AF_INET), int(socket.SOCK_STREAM)),
            (int(socket.AF_INET), int(socket.SOCK_DGRAM)),
            *((int(_family(address)), int(socket.SOCK_STREAM)) for address, _ in self._listeners),
        ]
        self.variables = self._proxy_variables()
        self.files = {
            "/etc/resolv.conf": f"nameserver {_NAME_SERVER}\n",
            "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
            placeholders.MARKER: placeholders.describe(policy),
        }

    def bind(self, descriptors: Sequence[int]) -> Sockets:
        """Take over the sockets of `socket_kinds`, and make them listen.

        Raises:
            OSError: If that fails. They are then closed.
        """
        received = [socket.socket(fileno=number) for number in descriptors]
        try:
            if len(received) < len(self.socket_kinds):  # the kernel drops those that do not fit
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            routing, proxy, dns, *direct = received
            with routing:
                # With no address but 127.0.0.1, getaddrinfo takes it that there is no IPv4.
                for address in (_NAME_SERVER, *self._literals):
                    with contextlib.suppress(OSError):  # it stays unreachable, which is safe
                        netlink.add_address(routing, address)
            dns.bind((_NAME_SERVER, 53))
            _listen(proxy, _LOOPBACK, self._proxy_port)
            for listener, (address, port) in zip(direct, self._listeners, strict=True):
                try:
                    _listen(listener, address, port)
                except OSError:
                    if address not in self._literals:
                        raise
                    listener.close()
        except OSError as error:
            for each in received:
                each.close()
            if not isinstance(error, PermissionError):
                raise
            raise SandboxUnavailable(
                f"the sandbox's network could not be set up ({error.strerror}). "
                "Root needs CAP_NET_BIND_SERVICE for that; an ordinary user needs nothing"
            ) from error
        return Sockets(proxy, dns, [each for each in direct if each.fileno() != -1])

    def placeholder_for(self, name: str) -> str:
        """The address that stands for a name. Past `MAX_NAMES`, the stalest name is forgotten."""
        if name in self._listed:
            return self._listed[name]
        address = self._looked_up.pop(name, None) or self._assign(name)
        self._looked_up[name] = address
        if len(self._looked_up) > MAX_NAMES:
            del self._hosts[self._looked_up.pop(next(iter(self._looked_up)))]
        return address

    def host_at(self, address: str, port: int) -> str | None:
        """The host outside that a connection to this address means, if there is one."""
        if address == _LOOPBACK:
            by_name = url_of("localhost", port)
            if self._opens(by_name) or (address not in self._literals and self._lists(by_name)):
                return "localhost"
        return address if address in self._literals else self._hosts.get(address)

    def is_listening(self, address: str, port: int) -> bool:
        return (address, port) in self._listeners or (_EVERY_ADDRESS, port) in self._listeners

    def _assign(self, name: str) -> str:
        # In turn through four million, so that a forgotten address is slow to mean another name.
        addresses = (str(ipaddress.IPv4Address(number)) for number in self._unused)
        address = next(a for a in addresses if a not in self._hosts and a not in self._literals)
        self._hosts[address] = name
        return address

    def _plan_listeners(self, patterns: list[Pattern]) -> Iterator[tuple[str, int]]:
        """Each takes one address where it can, which leaves the port free on 127.0.0.1."""
        by_port: dict[int, list[Pattern]] = {port: [] for port in WEB_PORTS}
        for pattern in patterns:
            if pattern.port is not None:
                by_port.setdefault(pattern.port, []).append(pattern)
        on_any_port = [pattern for pattern in patterns if pattern.port is None]
        for port in dict.fromkeys([*by_port, *(self.policy.allow_ports or ())]):
            is_open = port in WEB_PORTS or port in (self.policy.allow_ports or ())
            reachable = [*by_port.get(port, ()), *(on_any_port if is_open else ())]
            ipv6 = {each.address.text for each in reachable if each.address} & self._literals
            yield from ((address, port) for address in ipv6 if ":" in address)
            others = {each.host for each in reachable if not each.host.startswith("[")}
            has_wildcard = any(host.startswith("*") for host in others)
            if port in WEB_PORTS or has_wildcard or len(others) > _MAX_LISTENERS_A_PORT:
                yield _EVERY_ADDRESS, port
            else:
                yield from ((address, port) for address in {*map(self._address_of, others)})

    def _address_of(self, host: str) -> str:
        if host == "localhost":
            return _LOOPBACK
        if host in self._literals:
            return host
        if host not in self._listed:
            self._listed[host] = self._assign(host)
        return self._listed[host]

    def _proxy_variables(self) -> dict[str, str]:
        # Loopback means the sandbox's own, unless the policy opens the host's on ports that have
        # no listener. Only the proxy leads to those.
        own = [host for host in _OWN_HOSTS if not self._opens(url_of(host, self._proxy_port))]
        url = f"http://{_LOOPBACK}:{self._proxy_port}"
        variables = {"http_proxy": url, "https_proxy": url, "no_proxy": ",".join(own)}
        return variables | {name.upper(): value for name, value in variables.items()}

    def _lists(self, url: Url) -> bool:
        listed = self.policy.index.allow_hosts
        return listed is not None and listed.matches(url)

    def _opens(self, url: Url) -> bool:
        """Whether the policy opens this loopback destination. The proxy still judges it."""
        index = self.policy.index
        address = url.address or parse_address(_LOOPBACK)
        return self._lists(url) and (
            index.allow_private_hosts.matches(url) or address.number in index.allow_networks
        )


def url_of(host: str, port: int) -> Url:
    """A host and port in the form that the rules judge. Raises `Blocked` for a malformed host."""
    return origin_url("https" if port == 443 else "http", host, port)


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _listen(listener: socket.socket, address: str, port: int) -> None:
    listener.bind((address, port))
    listener.listen(_BACKLOG)
