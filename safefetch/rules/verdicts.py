"""Steps 1 and 3: the policy applied to a URL and to the addresses of its host.

A message names the rule and the narrowest setting that would lift it. It never holds an
address that a name resolved to, since it may be shown to whoever chose the name.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NewType

from safefetch.errors import Blocked, Reason
from safefetch.rules.addresses import (
    LOOPBACK,
    LOOPBACK_NETWORKS,
    METADATA,
    Address,
    Block,
    ipv4_inside,
    non_public_block,
    parse_address,
)
from safefetch.rules.policy import Index, Policy
from safefetch.rules.url import DEFAULT_PORTS, Url

Judged = NewType("Judged", tuple[Address, ...])
"""Addresses that may be dialled."""

IsOwn = Callable[[str], bool]
"""Whether an address belongs to this machine."""

ANY_PROTOCOL = "tcp"
"""The scheme of a bare host and port. No URL parses to it, and the rules about HTTP skip it."""

# https://fetch.spec.whatwg.org/#port-blocking
BAD_PORTS = frozenset({
    0, 1, 7, 9, 11, 13, 15, 17, 19, 20, 21, 22, 23, 25, 37, 42, 43, 53, 69, 77, 79, 87, 95, 101,
    102, 103, 104, 109, 110, 111, 113, 115, 117, 119, 123, 135, 137, 139, 143, 161, 179, 389, 427,
    465, 512, 513, 514, 515, 526, 530, 531, 532, 540, 548, 554, 556, 563, 587, 601, 636, 989, 990,
    993, 995, 1719, 1720, 1723, 2049, 3659, 4045, 4190, 5060, 5061, 6000, 6566, 6665, 6666, 6667,
    6668, 6669, 6679, 6697, 10080,
})  # fmt: skip

_LAN = "a private network, such as a LAN"
_FAMILIAR_BLOCKS = {
    "10.0.0.0/8": _LAN,
    "192.168.0.0/16": _LAN,
    "172.16.0.0/12": "a private network, such as Docker's or a LAN",
    "100.64.0.0/10": "the shared range 100.64.0.0/10, which Tailscale and carrier NAT use",
    "fc00::/7": "a private IPv6 network, such as a LAN, Docker's or Tailscale's",
    "127.0.0.0/8": "this machine's loopback range",
    "::1/128": "this machine's loopback range",
}
_VPN_BLOCK = "198.18.0.0/15"


def check_destination(policy: Policy, url: Url, is_own: IsOwn) -> None:
    """Everything that can be decided before a lookup."""
    index = policy.index
    if url.scheme not in policy.allow_schemes and url.scheme != ANY_PROTOCOL:
        raise url.refusal(Reason.SCHEME, f"{url.scheme} is not in allow_schemes.")
    check_host_rules(policy, url)
    if not _is_open_port(index, url):
        raise _port_refusal(index, url)
    if url.address:
        _check_address(index, url, url.address, is_own)
    elif url.is_localhost and not (
        index.allow_private_hosts.matches(url)
        or any(map(index.allow_networks.overlaps, LOOPBACK_NETWORKS))
    ):
        raise _localhost_refusal(url)


def check_host_rules(policy: Policy, url: Url) -> None:
    """`deny_hosts` and `allow_hosts` alone."""
    index = policy.index
    if index.deny_hosts.matches(url):
        address = url.address.text if url.address else None
        raise url.refusal(Reason.HOST_DENIED, "the host is in deny_hosts.", address)
    if index.allow_hosts is not None and not index.allow_hosts.matches(url):
        why = f'the host is not in allow_hosts. To allow it, add "{_pattern(url)}" there.'
        raise url.refusal(Reason.HOST_NOT_ALLOWED, why)


def check_addresses(policy: Policy, url: Url, answers: Iterable[str], is_own: IsOwn) -> Judged:
    """Judge every address of a name. One bad address refuses it."""
    index = policy.index
    try:
        addresses = list(dict.fromkeys(map(parse_address, answers)))
    except ValueError:
        why = "its name resolves to something other than a plain IP address."
        raise url.refusal(Reason.INVALID_ADDRESS, why) from None
    if url.is_localhost and not index.allow_private_hosts.matches(url):
        addresses = _opened_for_localhost(index, url, addresses)
    for address in addresses:
        _check_address(index, url, address, is_own)
    return Judged(tuple(addresses))


def _opened_for_localhost(index: Index, url: Url, addresses: list[Address]) -> list[Address]:
    """localhost has an address in each family, and opening either one opens the name."""
    opened = [address for address in addresses if address.number in index.allow_networks]
    others = [address for address in addresses if address not in opened]
    if not opened or not all(address.number in LOOPBACK for address in others):
        raise _localhost_refusal(url)
    for address in others:
        _check_denies(index, url, address)
    return opened


def _check_denies(index: Index, url: Url, address: Address) -> None:
    for number in address.aliases:
        if index.deny_hosts.names_address(number, url.port):
            raise url.refusal(Reason.HOST_DENIED, "its address is in deny_hosts.", address.text)
        if number in index.deny_networks:
            why = "its address is in deny_networks."
            raise url.refusal(Reason.NETWORK_DENIED, why, address.text)


def _check_address(index: Index, url: Url, address: Address, is_own: IsOwn) -> None:
    _check_denies(index, url, address)
    for number in (address.number, address.tunnelled):
        if number is None:
            continue
        if number in METADATA:
            if not _names_exactly(index, url, number):
                why = (
                    "its address is a cloud metadata service. No wider exception opens one: "
                    "only naming that exact address in allow_networks does."
                )
                raise url.refusal(Reason.METADATA_ADDRESS, why, address.text)
        elif number in index.allow_networks or index.allow_private_hosts.matches(url):
            continue
        elif block := non_public_block(number):
            raise url.refusal(Reason.PRIVATE_ADDRESS, _why_private(url, block), address.text)
        elif is_own(address.text if len(address.aliases) == 1 else _judged_text(address, number)):
            why = f"its address belongs to this machine. {_open_host(url)}"
            raise url.refusal(Reason.OWN_ADDRESS, why, address.text)


def _judged_text(address: Address, number: int) -> str:
    return ipv4_inside(number) or address.text


def _names_exactly(index: Index, url: Url, number: int) -> bool:
    return number in index.allow_networks.single_addresses or (
        index.allow_private_hosts.names_address(number, url.port)
        and index.allow_private_hosts.matches(url)
    )


def _is_open_port(index: Index, url: Url) -> bool:
    ports = index.allow_ports
    is_ordinary = url.port not in BAD_PORTS or url.scheme == ANY_PROTOCOL
    return (
        (is_ordinary if ports is None else url.port in ports)
        or index.allow_private_hosts.names_port(url)
        or (index.allow_hosts is not None and index.allow_hosts.names_port(url))
    )


def _port_refusal(index: Index, url: Url) -> Blocked:
    rule = "is unsafe for HTTP" if index.allow_ports is None else "is not in allow_ports"
    if url.port == 0:
        fix = ""
    elif index.allow_hosts is None:
        fix = f' To allow it, use allow_hosts=["*", "{_with_port(url)}"] or allow_ports.'
    else:
        fix = f' To allow it, add "{_with_port(url)}" to allow_hosts.'
    return url.refusal(Reason.PORT, f"port {url.port} {rule}.{fix}")


def _localhost_refusal(url: Url) -> Blocked:
    return url.refusal(Reason.PRIVATE_ADDRESS, f"localhost is this machine. {_open_host(url)}")


def _why_private(url: Url, block: Block) -> str:
    if block.network == _VPN_BLOCK and not url.address:
        return (
            f"its address is in {_VPN_BLOCK}, where some VPNs and proxies put a placeholder for "
            "every name. Pass a resolver= that gives real addresses. Opening the range lets the "
            f'VPN reach anything a name points at, so use allow_networks=["{_VPN_BLOCK}"] only '
            "beside allow_hosts."
        )
    where = _FAMILIAR_BLOCKS.get(block.network) or f"a range that is not public ({block.name})"
    return f"its address is in {where}. {_open_host(url)}"


def _open_host(url: Url) -> str:
    return (
        f'To allow this host, add "{_pattern(url)}" to allow_private_hosts; '
        "allow_networks opens a whole range."
    )


def _bracketed(url: Url) -> str:
    return f"[{url.name}]" if ":" in url.name else url.name


def _with_port(url: Url) -> str:
    return f"{_bracketed(url)}:{url.port}"


def _pattern(url: Url) -> str:
    return _bracketed(url) if url.port == DEFAULT_PORTS.get(url.scheme) else _with_port(url)
