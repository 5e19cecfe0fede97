"""The DNS server of a sandbox. It answers from the policy alone and never asks another server."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable

from safefetch.errors import Blocked, needs_extra
from safefetch.rules.policy import Policy
from safefetch.rules.url import Url
from safefetch.rules.verdicts import check_host_rules
from safefetch.sandbox.network import Network, url_of

with needs_extra("sandbox"):
    import dns.exception
    import dns.message
    import dns.rcode
    import dns.rdatatype
    import dns.rrset

_TTL_SECONDS = 60
_MAX_QUERY_BYTES = 512  # a question fits, and nothing after it is read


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
            query = dns.message.from_wire(packet, question_only=True)
            (question,) = query.question
            response = dns.message.make_response(query, recursion_available=True)
        except (dns.exception.DNSException, ValueError):
            return None
        name = question.name.to_text(omit_final_dot=True).lower()
        wants_address = question.rdtype == dns.rdatatype.A
        try:
            is_allowed = self._check(name)
        except Blocked as refusal:
            is_allowed = False
            if wants_address:  # clients ask for IPv6 too, which would count each refusal twice
                self._on_refusal(refusal)
        if not is_allowed:
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif wants_address:
            address = self._network.placeholder_for(name)
            record = dns.rrset.from_text(question.name, _TTL_SECONDS, "IN", "A", address)
            response.answer.append(record)
        return response.to_wire()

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
