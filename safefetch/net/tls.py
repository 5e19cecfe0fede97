"""TLS over any stream, a proxy's tunnel included."""

from __future__ import annotations

import ssl
from time import monotonic
from typing import Any

from safefetch.net.runtime import TimeUp
from safefetch.net.stream import READ_SIZE, Stream, scratch
from safefetch.net.trust import OwnContext

_RECORD_SIZE = 16 * 1024


class TlsStream(Stream):
    def __init__(self, inner: Stream, context: ssl.SSLContext, name: str) -> None:
        self._inner, self.socket = inner, inner.socket
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._unchecked_name = None
        # Browsers let a wildcard cover my_blog.example.com, and OpenSSL does not.
        if (
            "_" in name.partition(".")[0]
            and isinstance(context, OwnContext)
            and context.check_hostname
        ):
            context, self._unchecked_name = context.without_name_check(), name
        self.session = context.wrap_bio(self._incoming, self._outgoing, server_hostname=name)
        self._has_ended = False

    async def handshake(self, until: float) -> None:
        """The last flight is left to go out with the first write, in one packet."""
        while True:
            try:
                self.session.do_handshake()
                break
            except ssl.SSLWantReadError:
                pass
            if not await self._exchange(until, READ_SIZE):
                raise ssl.SSLEOFError(
                    ssl.SSL_ERROR_EOF, "the server closed the connection during the handshake"
                )
        if self._unchecked_name is not None:
            self._check_name(self._unchecked_name)
        if self.session.selected_alpn_protocol() not in (None, "http/1.1"):
            raise ssl.SSLError(
                ssl.SSL_ERROR_SSL, "the TLS context offers a protocol other than HTTP/1.1"
            )

    async def borrow(self, until: float, size: int) -> memoryview:
        while not (data := self._decrypt()) and not self._has_ended:
            # Many servers close without close_notify. HTTP's own framing notices a cut.
            self._has_ended = not await self._exchange(until, size)
        return data

    async def write(self, data: bytes, until: float) -> None:
        self.session.write(data)
        await self._inner.write(self._outgoing.read(), until)

    def has_input(self) -> bool:
        return self._has_ended or self._inner.has_input()

    def close(self) -> None:
        self._inner.close()

    def _check_name(self, name: str) -> None:
        parent = name.partition(".")[2]
        covering = {("DNS", name), ("DNS", f"*.{parent}" if "." in parent else name)}
        certificate: Any = self.session.getpeercert()
        listed = (entry for entry in certificate.get("subjectAltName", ()) if entry[0] == "DNS")
        if covering.isdisjoint((kind, value.lower()) for kind, value in listed):
            why = f"the certificate is not valid for '{name}'"
            raise ssl.SSLCertVerificationError(ssl.SSL_ERROR_SSL, why)

    def _decrypt(self) -> memoryview:
        """Every whole record that has arrived, so that nothing readable stays hidden here."""
        buffer, filled, incoming = scratch.buffer, 0, self._incoming
        read: Any = self.session.read  # with a buffer it returns a count, which typeshed omits
        try:
            while incoming.pending:
                if not (size := read(_RECORD_SIZE, buffer[filled:])):
                    self._has_ended = True
                    break
                filled += size
        except ssl.SSLWantReadError:
            pass
        return buffer[:filled]

    async def _exchange(self, until: float, size: int) -> bool:
        """Send what TLS has to send and take in more. False at the end of the stream."""
        # A flood of records with no data in them would otherwise never meet a wait.
        if monotonic() >= until:
            raise TimeUp
        if self._outgoing.pending:
            await self._inner.write(self._outgoing.read(), until)
        return self._incoming.write(await self._inner.borrow(until, size)) > 0
