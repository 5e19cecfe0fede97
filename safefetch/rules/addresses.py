"""What an address stands for, and whether it is public.

Addresses are compared as integers on one line: IPv6 first, then IPv4. So no IPv6 network,
not even ::/0, holds an IPv4 address.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from functools import cache, lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from typing import NamedTuple

from safefetch.rules.ranges import SPECIAL_PURPOSE

Network = IPv4Network | IPv6Network

_IPV4 = 1 << 128
_LOW_32 = 0xFFFF_FFFF
_MAPPED_PREFIX = 0xFFFF
_NAT64_PREFIX = 0x64_FF9B << 64
_ISATAP_MARK = 0x5EFE
_ISATAP_MASK = 0xFCFF_FFFF  # the interface id's "universal" and "group" bits may be set

# What the registries leave out.
_OTHER_BLOCKS = (
    ("::/0", "Unassigned", False),
    ("2000::/3", "Global unicast", True),
    ("224.0.0.0/4", "Multicast", False),
    ("ff00::/8", "Multicast", False),
    ("168.63.129.16/32", "Azure wire server", False),
)


class Address(NamedTuple):
    """One IP address, however it was spelt."""

    text: str  # as it is dialled
    version: int
    number: int  # as it is judged: the IPv4 inside, for mapped and NAT64 addresses
    aliases: tuple[int, ...]  # every number that it stands for; a deny may match any
    tunnelled: int | None  # the IPv4 inside an ISATAP address


@lru_cache(maxsize=4096)
def parse_address(text: str) -> Address:
    """Raises ValueError for anything but a plain address; a zone id is not one."""
    if ":" not in text:
        return _ipv4(int(IPv4Address(text)))
    if "%" in text:
        raise ValueError("an address may not have a zone id")
    parsed = IPv6Address(text)
    number = int(parsed)
    inner = _IPV4 + (number & _LOW_32)
    if number >> 32 == _MAPPED_PREFIX:
        return _ipv4(number & _LOW_32)
    if number >> 32 == _NAT64_PREFIX:
        return Address(str(parsed), 6, inner, (inner, number), None)
    if (number >> 32) & _ISATAP_MASK == _ISATAP_MARK:
        return Address(str(parsed), 6, number, (number, inner), inner)
    return Address(str(parsed), 6, number, (number,), None)


def _ipv4(value: int) -> Address:
    return Address(str(IPv4Address(value)), 4, _IPV4 + value, (_IPV4 + value,), None)


def ipv4_inside(number: int) -> str | None:
    """The text of a number on the IPv4 part of the line."""
    return str(IPv4Address(number - _IPV4)) if number >= _IPV4 else None


def _span(network: Network) -> tuple[int, int]:
    """The first number of a network, and the first one past it."""
    first = int(network.network_address)
    if network.version == 4:
        first += _IPV4
    elif first >> 32 == _MAPPED_PREFIX:
        first = _IPV4 + (first & _LOW_32)
    return first, first + (1 << network.max_prefixlen - network.prefixlen)


class NetworkSet:
    """Networks merged into sorted spans, so that a lookup is one bisection."""

    def __init__(self, networks: Iterable[Network]) -> None:
        spans = sorted(map(_span, networks))
        self.single_addresses = {first for first, end in spans if end - first == 1}
        self._edges: list[int] = []
        for first, end in spans:
            if self._edges and first <= self._edges[-1]:
                self._edges[-1] = max(self._edges[-1], end)
            else:
                self._edges += first, end

    def __contains__(self, number: int) -> bool:
        return bisect_right(self._edges, number) % 2 == 1

    def overlaps(self, network: Network) -> bool:
        first, end = _span(network)
        before = bisect_right(self._edges, first)
        return before % 2 == 1 or before != bisect_right(self._edges, end - 1)


class Block(NamedTuple):
    """A range that is not public."""

    network: str
    name: str


@cache
def _blocks() -> tuple[list[int], list[Block | None]]:
    """The table flattened: each edge, and the most specific block from there to the next."""
    spans = [
        (*_span(ip_network(network)), None if public else Block(network, name))
        for network, name, public in (*_OTHER_BLOCKS, *SPECIAL_PURPOSE)
        if network != "::ffff:0:0/96"  # judged as the IPv4 inside
    ]
    spans.append((_IPV4, _IPV4 + (1 << 32), None))
    spans.sort(key=lambda span: span[1] - span[0])
    edges = sorted({edge for first, end, _ in spans for edge in (first, end)})[:-1]
    return edges, [next(b for first, end, b in spans if first <= edge < end) for edge in edges]


def non_public_block(number: int) -> Block | None:
    edges, blocks = _blocks()
    return blocks[bisect_right(edges, number) - 1]


LOOPBACK_NETWORKS = (ip_network("127.0.0.0/8"), ip_network("::1"))
LOOPBACK = NetworkSet(LOOPBACK_NETWORKS)

METADATA = frozenset(
    parse_address(text).number
    for text in (
        "169.254.169.254",  # most clouds
        "169.254.170.2",  # AWS ECS
        "169.254.170.23",  # AWS EKS
        "fd00:ec2::23",
        "fd00:ec2::254",  # AWS
        "169.254.100.1",  # AWS Lambda
        "fd20:ce::254",  # Google
        "169.254.169.252",  # Google GKE
        "168.63.129.16",  # Azure
        "100.100.100.200",  # Alibaba
        "fd00:100::100:200",
        "100.96.0.96",  # Volcengine and BytePlus
        "100.80.80.80",  # UCloud
        "192.0.0.192",  # Oracle
        "fd00:c1::a9fe:a9fe",
        "169.254.0.23",  # Tencent
        "169.254.42.42",  # Scaleway
        "fd00:42::42",
        "fd00:a9fe:a9fe::1",  # Akamai
        "fe80::a9fe:a9fe",  # OpenStack
        "169.254.169.250",  # Rancher
    )
)
