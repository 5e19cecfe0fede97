"""The DNS server of a sandbox. It answers from the policy alone and never asks another server."""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Callable

from safefetch.errors import Blocked, needs_extra
from safefetch.rules.policy import Policy
from safefetch.rules.url import Url
from safefetch.rules.verdicts import check_host_rules
from safefetch.sandbox.network import Network, url_of

with needs_extra("sandbox"):
    import dns.exception
    import dns.name  # not dns.message, whose import would be a fifth of a command's start

_TTL_SECONDS = 60
_MAX_QUERY_BYTES = 512  # a question fits, and nothing after it is read
# The fixed parts of a message (RFC 1035 section 4.1).
_HEADER, _QUESTION, _RECORD = struct.Struct("!6H"), struct.Struct("!2H"), struct.Struct("!3HIH")
_IS_REPLY_OR_NO_QUERY, _WANTS_RECURSION, _RECURSIVE_REPLY, _NO_SUCH_NAME = 0xF800, 0x100, 0x8080, 3
_ADDRESS_QUESTION = (1, 1)  # type A, class IN
_NAME_IN_THE_QUESTION = 0xC000 | _HEADER.size


class NameServer:
    """Gives each name that `policy` allows its placeholder. Any other name does not exist."""

    def __init__(
        self, network: Network, policy: Policy, on_refusal: Callable[[Blocked], object]
    ) -> None:
        self._network, self._policy, self._on_refusal = network, policy, on_refusal

    def answer(self, server: socket.socket) -> None:
        """Answer the next query on a non-blocking socket. A reply that does not fit is dropped."""
        with contextlib.suppress(OSError):
            packet, client = server.recvfrom(_MAX_QUERY_BYTES)
            if reply := self.reply_to(packet):
                server.sendto(reply, client)

    def reply_to(self, packet: bytes) -> bytes | None:
        """The answer to a query, or None for a packet that is not one."""
        try:
            number, flags, questions, *_ = _HEADER.unpack_from(packet)
            asked, size = dns.name.from_wire(packet, _HEADER.size)
            question = _QUESTION.unpack_from(packet, _HEADER.size + size)
        except (dns.exception.DNSException, struct.error):
            return None
        if flags & _IS_REPLY_OR_NO_QUERY or questions != 1:
            return None
        name = asked.to_text(omit_final_dot=True).lower()
        wants_address = question == _ADDRESS_QUESTION
        try:
            is_allowed = self._check(name)
        except Blocked as refusal:
            is_allowed = False
            if wants_address:  # clients ask for IPv6 too, which would count each refusal twice
                self._on_refusal(refusal)
        flags = _RECURSIVE_REPLY | flags & _WANTS_RECURSION | (0 if is_allowed else _NO_SUCH_NAME)
        record = b""
        if is_allowed and wants_address:
            address = socket.inet_aton(self._network.placeholder_for(name))
            record = _RECORD.pack(_NAME_IN_THE_QUESTION, *question, _TTL_SECONDS, 4) + address
        header = _HEADER.pack(number, flags, 1, bool(record), 0, 0)
        return header + (asked.to_wire() or b"") + _QUESTION.pack(*question) + record

    def _check(self, name: str) -> bool:
        """Whether this is a host name at all. Raises `Blocked` if no port of it is allowed."""
        try:
            url = url_of(name, 443)
        except Blocked:
            return False
        if url.name != name or url.address:
            return False
        try:
            check_host_rules(self._policy, url)
        except Blocked:
            if not any(self._allows(url._replace(port=port)) for port in self._network.ports):
                raise
        return True

    def _allows(self, url: Url) -> bool:
        index = self._policy.index
        assert index.allow_hosts is not None
        return index.allow_hosts.matches(url) and not index.deny_hosts.matches(url)
