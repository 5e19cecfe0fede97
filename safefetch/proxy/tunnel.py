"""A tunnel: bytes copied both ways, once the first of them have been judged."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic

from safefetch.errors import Blocked, Reason
from safefetch.proxy.channel import BULK_BYTES, Channel, Splicer
from safefetch.proxy.checks import ClientChecks
from safefetch.proxy.poller import Stop, next_event
from safefetch.rules.client_hello import NOT_TLS, Hello, read_hello
from safefetch.rules.tunnels import TELLING_BYTES, begins_request, check_hello
from safefetch.rules.url import Url

ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"  # a fatal TLS alert
_PLAIN_HTTP = Hello(is_tls=False)  # told from NOT_TLS by identity
_Report = Callable[[Blocked], None] | None


class Tunnel:
    __slots__ = (
        "_checks", "_client", "_held", "_hello", "_opening", "_server", "_unread", "_url",
        "farewell",
    )  # fmt: skip

    def __init__(self, client: Channel, server: Channel, url: Url, checks: ClientChecks) -> None:
        self.farewell = b""  # for the client, once a refusal has been reported
        self._client, self._server, self._url, self._checks = client, server, url, checks
        self._hello: Hello | None = None
        self._opening = b""  # the client's bytes, until they show what the tunnel carries
        self._held = b""  # those of them that have not been sent
        self._unread = b""  # the start of what may be HTTP, when there were no host rules to apply

    def review(self, checks: ClientChecks) -> None:
        """Go on under a new policy, or raise `Blocked`."""
        self._checks = checks
        if self._hello is not None and checks.inspects_tunnels:
            checks.apply(check_hello, self._url, self._hello)
            if self._unread and self._hides_hosts(checks):
                why = "the tunnel was opened before the host rules, so its requests were not read."
                raise self._url.refusal(Reason.TUNNEL_SERVER_NAME, why)
        elif self._hello is None and (self._opening != self._held or self._client.is_mid_stream):
            checks.apply(check_hello, self._url, NOT_TLS)

    async def judge_opening(self, seconds: float, report: _Report) -> bool:
        """Judge what the client begins with. `report` is given a refusal that is not enforced.

        False if it is plain HTTP, which is left in the channel to be judged request by request.
        The hello is read under any policy, since a reload may ask for it.
        """
        client, server = self._client, self._server
        deadline = monotonic() + seconds
        while True:
            if client.received and not server.backlog:
                hello = self._read_opening(client.take())
                if hello is _PLAIN_HTTP:
                    client.received = self._held
                    return False
                if hello is not None:
                    self._check(hello, report)
                    server.write(self._held)
                    self._hello, self._opening, self._held = hello, b"", b""
                    return True
                if not self._checks.inspects_tunnels:
                    server.is_mid_stream = True
                    server.write(self._held)
                    self._held = b""
            is_late = monotonic() >= deadline
            if self._held and (is_late or client.has_ended):
                why = "the tunnel stopped before it showed which site it leads to."
                raise self._url.refusal(Reason.TUNNEL_SERVER_NAME, why)
            if is_late or server.received:  # a server that speaks first was told no site's name
                self._checks.apply(check_hello, self._url, NOT_TLS)
            if server.is_broken or (client.has_ended and not client.received):
                return True  # nothing of the client's can reach the server any more
            if server.received and not client.backlog:
                client.is_mid_stream = True
                client.write(server.take())
            if server.has_ended and not server.received:
                client.write_end()
            await next_event(inf if is_late else deadline)

    async def copy(self, splicer: Splicer) -> None:
        """Until both sides have ended cleanly. If one is reset, so is the other."""
        client, server = self._client, self._server
        client.is_mid_stream = server.is_mid_stream = True  # even no bytes can be a whole answer
        client.sink, server.sink = server, client
        directions = (client, server), (server, client)
        while True:
            for source, sink in directions:
                if source.received and not sink.backlog:
                    sink.write(data := source.take())
                    if len(data) >= BULK_BYTES:
                        source.splice = partial(splicer.move, source, sink)
                if not source.has_ended or source.received:
                    continue
                if source.is_broken:
                    sink.is_mid_stream = True
                    while sink.has_unsent():  # what came before the reset still counts
                        sink.take()
                        await next_event(0.0)
                    raise Stop
                is_busy = sink.received or sink.backlog or source.backlog
                if sink.has_ended and not (sink.is_broken or is_busy):
                    source.is_mid_stream = sink.is_mid_stream = False
                    return
                sink.write_end()
            await next_event()

    def _hides_hosts(self, checks: ClientChecks) -> bool:
        policy = checks.policy  # in report mode, it enforces deny_hosts alone
        can_refuse = policy is checks.stated_policy or bool(policy.deny_hosts)
        return can_refuse and begins_request(policy, self._url, self._unread) is not False

    def _read_opening(self, data: bytes) -> Hello | None:
        """What the tunnel carries, or None until enough of it has come."""
        self._opening += data
        self._held += data
        hello = read_hello(self._opening)
        if hello is not NOT_TLS or self._client.is_mid_stream:
            return hello
        if not self._checks.inspects_tunnels:
            if self._url.port == 80:
                self._unread = self._opening[:TELLING_BYTES]
            return hello
        is_http = begins_request(self._checks.stated_policy, self._url, self._opening)
        return None if is_http is None else _PLAIN_HTTP if is_http else NOT_TLS

    def _check(self, hello: Hello, report: _Report) -> None:
        if not self._checks.inspects_tunnels:
            return
        try:
            waived = self._checks.apply(check_hello, self._url, hello)
        except Blocked:
            self.farewell = ACCESS_DENIED if hello.is_tls else b""
            raise
        if waived is not None and report is not None:
            report(waived)
