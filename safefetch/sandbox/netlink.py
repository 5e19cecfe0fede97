"""Two changes to a sandbox's loopback interface, made through a routing socket of its network."""

from __future__ import annotations

import ipaddress
import os
import socket
import struct

# From linux/netlink.h, rtnetlink.h and if_addr.h.
_RTM_NEWADDR, _RTM_NEWROUTE = 20, 24
_REQUEST_ACK_CREATE = 0x405
_IFA_LOCAL, _IFA_F_NODAD = 2, 2
_RTA_OIF, _RTA_PREFSRC = 4, 7
_RT_TABLE_MAIN, _RTPROT_STATIC, _RTN_UNICAST = 254, 4, 1
_RT_SCOPE_LINK, _RT_SCOPE_HOST = 253, 254
_LOOPBACK_INDEX = 1
_HEADER = struct.Struct("=IHHII")


def add_address(routing: socket.socket, text: str) -> None:
    """Make an address local, so that a socket can listen on it."""
    packed = ipaddress.ip_address(text).packed
    family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
    fields = (family, len(packed) * 8, _IFA_F_NODAD, _RT_SCOPE_HOST, _LOOPBACK_INDEX)
    _ask(routing, _RTM_NEWADDR, struct.pack("=4BI", *fields) + _attribute(_IFA_LOCAL, packed))


def add_default_route(routing: socket.socket) -> None:
    """Send packets for every other IPv4 address to loopback, where nothing can answer them."""
    fields = (socket.AF_INET, _RT_TABLE_MAIN, _RTPROT_STATIC, _RT_SCOPE_LINK, _RTN_UNICAST)
    interface = _attribute(_RTA_OIF, struct.pack("=I", _LOOPBACK_INDEX))
    source = _attribute(_RTA_PREFSRC, socket.inet_aton("127.0.0.1"))
    _ask(routing, _RTM_NEWROUTE, struct.pack("=B3x4B4x", *fields) + interface + source)


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), kind) + value


def _ask(routing: socket.socket, kind: int, body: bytes) -> None:
    header = _HEADER.pack(_HEADER.size + len(body), kind, _REQUEST_ACK_CREATE, 0, 0)
    # Given a destination, the kernel checks our privileges and not those of the socket's maker.
    routing.sendto(header + body, (0, 0))
    (result,) = struct.unpack_from("=i", routing.recv(4096), _HEADER.size)
    if result:
        raise OSError(-result, os.strerror(-result))
