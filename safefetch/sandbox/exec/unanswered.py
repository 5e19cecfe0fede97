"""Notices connections that no listener will answer, so that they can be reported.

They are the ones to a literal address, and to a port of a placeholder that the policy does not
name. Neither can leave the sandbox's network, so this is only for the user's sake: where it cannot
be set up they fail just the same, in silence.

A raw socket sees the first packet of each connection. A default route into loopback makes the
kernel send that packet for an outside address too, and we answer it with a reset.
"""

from __future__ import annotations

import contextlib
import ctypes
import socket
import struct
from collections.abc import Iterator

from safefetch.sandbox import netlink
from safefetch.sandbox.network import Network

_SO_ATTACH_FILTER = 26
_SYN, _RST_ACK = 0x02, 0x14
_PACKETS_A_TURN = 64
_ONLY_SYN = (  # classic BPF: operation, jump if true, jump if false, operand
    (0xB1, 0, 0, 0),  # X = the length of the IP header
    (0x50, 0, 0, 13),  # A = the TCP flags
    (0x54, 0, 0, 0x3F),  # without those for congestion
    (0x15, 0, 1, _SYN),
    (0x06, 0, 0, 80),  # keep the headers
    (0x06, 0, 0, 0),  # drop
)


def open_watch() -> socket.socket:
    """The raw socket. The caller must have entered the sandbox's network, with capabilities."""
    watch = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
    watch.setsockopt(socket.IPPROTO_IP, socket.IP_HDRINCL, 1)
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in _ONLY_SYN))
    header = struct.pack("HP", len(_ONLY_SYN), ctypes.addressof(program))
    watch.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, header)
    netlink.add_default_route(socket.socket(socket.AF_NETLINK, socket.SOCK_RAW))
    return watch


def read_attempts(watch: socket.socket, network: Network) -> Iterator[tuple[str, int]]:
    """The host and port of each unanswered connection that is waiting to be read."""
    for _ in range(_PACKETS_A_TURN):
        try:
            packet = watch.recv(80, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        source, target = packet[12:16], packet[16:20]
        client_port, port, sequence = struct.unpack_from("!HHI", packet, (packet[0] & 15) * 4)
        address = socket.inet_ntoa(target)
        host = None if address == "127.0.0.1" else network.host_at(address, port)
        if host is None and not address.startswith("127."):
            with contextlib.suppress(OSError):
                reset = _reset(target, port, source, client_port, sequence)
                watch.sendto(reset, socket.MSG_DONTWAIT, (socket.inet_ntoa(source), 0))
            yield address, port
        elif host is not None and not network.is_listening(address, port):
            yield host, port


def _reset(server: bytes, port: int, client: bytes, client_port: int, sequence: int) -> bytes:
    """The packet with which a server refuses a connection. The kernel completes its IP header."""
    acknowledged = (sequence + 1) % (1 << 32)
    tcp = struct.pack("!HH4xIBB2x", port, client_port, acknowledged, 5 << 4, _RST_ACK)
    summed = server + client + struct.pack("!HH", socket.IPPROTO_TCP, 20) + tcp
    checksum = -int.from_bytes(summed) % 0xFFFF
    ip = struct.pack("!B7xBB2x4s4s", 0x45, 64, socket.IPPROTO_TCP, server, client)
    return ip + tcp + struct.pack("!H2x", checksum)
