"""A CONNECT tunnel: bytes copied both ways, once the first of them have been judged."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import monotonic

from safefetch.errors import Blocked, Reason
from safefetch.proxy.channel import Channel
from safefetch.proxy.gate import Gate
from safefetch.proxy.origin import Origin
from safefetch.proxy.relay import Relay
from safefetch.rules.client_hello import Hello, read_hello

ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"  # a fatal TLS alert
_BULK_BYTES = 32 * 1024


class Tunnel(Relay):
    hello: Hello | None = None
    _opened = 0.0
    _opening = b""  # the client's bytes, until they show what the tunnel carries
    _held = b""  # those of them that have not been sent

    def from_client(self, data: bytes) -> None:
        origin = self.origin
        assert origin is not None
        if self.hello is None:
            data = self._inspect(data)
        if data:
            origin.write(data)
            if origin.backlog:
                self.connection.set_reading(False)
            elif len(data) >= _BULK_BYTES and self.hello is not None:
                self._go_bulk(self.connection, origin, self.connection.count_upload)

    def from_origin(self, data: bytes) -> None:
        if self.hello is None and self.gate.needs_hello(self.url):
            self._refuse_silence()
        else:
            self.ends_with_close = True
            self.connection.write(data)
            if len(data) >= _BULK_BYTES:
                assert self.origin is not None
                self._go_bulk(self.origin, self.connection, self.connection.count_download)

    def client_ended(self) -> None:
        assert self.origin is not None
        if self._held or (self.origin.has_ended and not self.origin.backlog):
            self.connection.close()
        else:
            self.origin.write_end()

    def origin_ended(self) -> None:
        assert self.origin is not None
        if self.connection.has_ended and not self.origin.backlog:
            self.connection.close()
        else:
            self.connection.write_end()

    def origin_lost(self) -> None:
        self.connection.close()

    def origin_flushed(self) -> None:
        assert self.origin is not None
        if self.connection.has_ended and self.origin.has_ended:
            self.connection.close()
        else:
            self.connection.set_reading(True)

    def review(self, gate: Gate) -> None:
        super().review(gate)
        if self.hello is not None:
            gate.check_hello(self.url, self.hello)
        elif self.has_replied:
            self._opened = monotonic()

    def check_time(self, now: float) -> None:
        """Once, when its time is up, see whether the tunnel may go on without a hello."""
        if self._opened and now - self._opened >= self.connection.hub.limits.header_seconds:
            self._opened = 0.0
            if self.hello is None and (self._held or self.gate.needs_hello(self.url)):
                self._refuse_silence()

    def _begin(self, origin: Origin) -> None:
        self.has_replied, self._opened = True, monotonic()
        self.connection.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        self.connection.become_tunnel(self)

    def _go_bulk(self, source: Channel, sink: Channel, count: Callable[[int], bool]) -> None:
        source.move_in_bulk = partial(self.connection.hub.splicer.move, source, sink, count)

    def _inspect(self, data: bytes) -> bytes:
        """The bytes that may now be sent. The hello is always read, since a reload may ask."""
        self._opening += data
        self._held += data
        hello = read_hello(self._opening)
        if self.gate.inspects_tunnels and (hello is None or not self._passes(hello)):
            return b""
        if hello is not None:
            self.hello, self._opening = hello, b""
        data, self._held = self._held, b""
        return data

    def _passes(self, hello: Hello) -> bool:
        connection = self.connection
        try:
            waived = self.gate.check_hello(self.url, hello)
        except Blocked as refusal:
            if hello.is_tls:
                connection.write(ACCESS_DENIED)
            connection.fail_with(refusal)
            return False
        if waived is not None and self._waived is None:
            assert self.origin is not None
            address = self.origin.address
            connection.hub.journal.allow(connection.caller, b"CONNECT", self.url, address, waived)
        return True

    def _refuse_silence(self) -> None:
        why = (
            "the tunnel did not begin with the client's TLS ClientHello. "
            f'To allow that, add "{self.url.name}:{self.url.port}" to allow_hosts.'
        )
        self.connection.fail_with(self.url.refusal(Reason.TUNNEL_SERVER_NAME, why))
