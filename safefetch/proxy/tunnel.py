"""A CONNECT tunnel: bytes copied both ways, once the first of them have been judged."""

from __future__ import annotations

from contextlib import suppress
from time import monotonic

from safefetch.errors import Reason
from safefetch.proxy.gate import Gate
from safefetch.proxy.origin import Origin
from safefetch.proxy.relay import Relay
from safefetch.rules.client_hello import Hello, read_hello

ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"  # a fatal TLS alert


class Tunnel(Relay):
    hello: Hello | None = None
    is_shut = False  # nothing passes either way until the hello has
    hello_deadline = 0.0
    _opening = b""  # the client's bytes, until they show what the tunnel carries
    _unsent = b""
    _origin_has_ended = False

    def start(self) -> None:
        self._dial()

    def from_client(self, data: bytes) -> None:
        origin = self.origin
        if origin is None:
            self._unsent += data
            self.connection.hold_reading()
            return
        if self.hello is None:
            data = self._inspect(data)
        if data and not origin.transport.is_closing():
            origin.transport.write(data)

    def from_origin(self, data: bytes) -> None:
        if self.is_shut:
            self.refuse_silence()
        elif self.connection.count_download(len(data)):
            self.connection.write(data)

    def client_ended(self) -> None:
        if self.origin is not None:
            if self._origin_has_ended or self.is_shut:
                self._close()
            elif not self.origin.transport.is_closing():
                with suppress(OSError):  # the loop reports a reset by itself
                    self.origin.transport.write_eof()

    def origin_ended(self) -> None:
        self._origin_has_ended = True
        if self.connection.has_ended:
            self._close()
        else:
            self.connection.write_eof()

    def origin_lost(self) -> None:
        self.connection.close()

    def refuse_silence(self) -> None:
        why = "the tunnel did not begin with a TLS ClientHello from the client."
        self.connection.fail_with(self.url.refusal(Reason.TUNNEL_SERVER_NAME, why))

    def review(self, gate: Gate) -> None:
        super().review(gate)
        if gate.inspects_tunnels and self.hello is not None:
            gate.check_hello(self.url, self.hello)
        elif self.origin is not None:
            self._await_hello()

    def _begin(self, origin: Origin) -> None:
        connection = self.connection
        self.has_replied = True
        connection.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        self._await_hello()
        if self._unsent:
            early, self._unsent = self._unsent, b""
            self.from_client(early)
            connection.adjust_reading()
        if connection.has_ended and connection.relay is self:
            self.client_ended()

    def _await_hello(self) -> None:
        gate, connection = self.gate, self.connection
        self.is_shut = self.hello is None and gate.inspects_tunnels and gate.needs_hello(self.url)
        if self.is_shut:
            self.hello_deadline = monotonic() + connection.hub.limits.header_seconds

    def _inspect(self, data: bytes) -> bytes:
        """The bytes that may now be sent. The hello is always read: a reload may need it."""
        self._opening += data
        self.hello = read_hello(self._opening)
        if self.gate.inspects_tunnels:
            self._unsent += data
            if self.hello is None or not self._passes(self.hello):
                return b""
            data = b""
        if self.hello is not None:
            self._opening, self.is_shut = b"", False
        data, self._unsent = self._unsent + data, b""
        return data

    def _passes(self, hello: Hello) -> bool:
        connection = self.connection
        assert self.origin is not None
        try:
            waived = self.gate.check_hello(self.url, hello)
            if waived is not None and self._waived is None:
                address = self.origin.address
                connection.hub.journal.allow(
                    connection.caller, b"CONNECT", self.url, address, waived
                )
        except Exception as error:
            if hello.is_tls:
                connection.write(ACCESS_DENIED)
            connection.fail_with(error)
            return False
        return True

    def _close(self) -> None:
        """Both sides have ended. The client's is closed once the origin has had every byte."""
        assert self.origin is not None
        self.origin.transport.close()
