"""TLS over any stream, a proxy's tunnel included, and what its failures mean."""

from __future__ import annotations

import ssl
import threading
from time import monotonic
from typing import Any

from safefetch.net.runtimes import TimeUp
from safefetch.net.stream import Stream, scratch
from safefetch.net.trust import without_name_check

_RECORD_SIZE = 16 * 1024
_HEADER_SIZE = 5
_NO_SHARED_PROTOCOL_ALERT = b"\0\2\2\x78"
_UNKNOWN_ISSUER_CODES = (20, 21)
_OLD_TLS_REASONS = {
    "DH_KEY_TOO_SMALL", "SSLV3_ALERT_HANDSHAKE_FAILURE", "TLSV1_ALERT_INSUFFICIENT_SECURITY",
    "TLSV1_ALERT_PROTOCOL_VERSION", "UNSAFE_LEGACY_RENEGOTIATION_DISABLED", "UNSUPPORTED_PROTOCOL",
    "WRONG_SIGNATURE_TYPE",
}  # fmt: skip


class TlsStream(Stream):
    """One task or thread may read while another writes, as under HTTP/2."""

    def __init__(self, inner: Stream, context: ssl.SSLContext, name: str | None) -> None:
        self.inner, self.socket, self.address = inner, inner.socket, inner.address
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._unchecked_name = None
        # Browsers let a wildcard cover my_blog.example.com, and OpenSSL does not.
        if name and "_" in name.partition(".")[0] and (twin := without_name_check(context)):
            context, self._unchecked_name = twin, name
        self.session = context.wrap_bio(self.incoming, self.outgoing, server_hostname=name)
        self._lock = threading.RLock()  # OpenSSL runs without the GIL
        self.has_ended = self._is_writing = False
        # OpenSSL keeps part of a record to itself, so the records are followed here.
        self._record_left, self._header = 0, b""

    async def handshake(self, until: float) -> None:
        """The last flight is left to go out with the first write, in one packet."""
        received = b""
        while True:
            try:
                self.session.do_handshake()
                break
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError:
                if received.endswith(_NO_SHARED_PROTOCOL_ALERT):  # Python has no name for it
                    why = "the server does not speak HTTP/1.1; it may speak only HTTP/2"
                    raise ssl.SSLError(ssl.SSL_ERROR_SSL, why) from None
                raise
            await self._flush(until)
            if not (received := await self.inner.read(until)):
                why = "the server closed the connection during the handshake"
                raise ssl.SSLEOFError(ssl.SSL_ERROR_EOF, why)
            self._take_in(received)
        if self._unchecked_name is not None:
            self._check_name(self._unchecked_name)

    async def borrow(self, until: float, size: int) -> memoryview:
        while True:
            if self.incoming.pending and not self.has_ended and (data := self._decrypt()):
                return data
            if self.has_ended:
                return scratch.buffer[:0]
            if self.outgoing.pending or monotonic() >= until:
                await self._flush(until)
            self._take_in(await self.inner.borrow(until, size))

    async def write(self, data: bytes, until: float) -> None:
        self._is_writing = True
        await self.inner.write(self.encrypt(data), until)
        self._is_writing = False

    def encrypt(self, data: bytes) -> bytes:
        """With `decrypt`, for the proxy, which reads and writes the socket itself."""
        with self._lock:
            self.session.write(data)
            return self.outgoing.read()

    def decrypt(self, received: bytes) -> bytes:
        self._take_in(received)
        return bytes(self._decrypt())

    def has_input(self) -> bool:
        return bool(self.has_ended or self._record_left or self._header or self.inner.has_input())

    def close(self) -> None:
        self.inner.close()

    def _check_name(self, name: str) -> None:
        parent = name.partition(".")[2]
        covering = {("DNS", name), ("DNS", f"*.{parent}" if "." in parent else name)}
        certificate: Any = self.session.getpeercert()
        listed = (entry for entry in certificate.get("subjectAltName", ()) if entry[0] == "DNS")
        if covering.isdisjoint((kind, value.lower()) for kind, value in listed):
            why = f"the certificate is not valid for '{name}'"
            raise ssl.SSLCertVerificationError(ssl.SSL_ERROR_SSL, why)

    def _take_in(self, data: bytes | memoryview) -> None:
        if not data:
            if self._record_left or self._header:
                why = "the connection was cut in the middle of a TLS record"
                raise ssl.SSLEOFError(ssl.SSL_ERROR_EOF, why)
            self.has_ended = True  # many servers close without close_notify; browsers accept that
        self.incoming.write(data)
        at, size = self._record_left, len(data)
        while at + _HEADER_SIZE <= size and not self._header:  # as below, for whole headers
            at += _HEADER_SIZE + (data[at + 3] << 8 | data[at + 4])
        while at < size:
            wanted = _HEADER_SIZE - len(self._header)
            header = self._header + data[at : at + wanted]
            if len(header) < _HEADER_SIZE:
                self._header, at = header, size
            else:
                self._header, at = b"", at + wanted + (header[3] << 8 | header[4])
        self._record_left = at - size

    def _decrypt(self) -> memoryview:
        """Every whole record that has arrived, so that nothing readable stays hidden here."""
        buffer, filled, incoming = scratch.buffer, 0, self.incoming
        read: Any = self.session.read  # with a buffer it returns a count, which typeshed omits
        try:
            with self._lock:
                while incoming.pending:
                    if not (size := read(_RECORD_SIZE, buffer[filled:])):
                        self.has_ended = True
                        break
                    filled += size
        except ssl.SSLWantReadError:
            pass
        return buffer[:filled]

    async def _flush(self, until: float) -> None:
        """Send what TLS itself has to say, unless a write is under way."""
        if monotonic() >= until:  # a flood of records with no data in them never meets a wait
            raise TimeUp
        with self._lock:
            records = b"" if self._is_writing else self.outgoing.read()
        if records:
            await self.inner.write(records, until)


def handshake_hint(error: OSError) -> str:
    """The likely cause of a failed handshake, where OpenSSL's own words do not give it."""
    reason = getattr(error, "reason", None)
    if getattr(error, "verify_code", None) in _UNKNOWN_ISSUER_CODES:
        return (
            " Either the server leaves out an intermediate certificate, which browsers fetch for "
            "themselves, or its authority is a private one. Add that certificate with verify=."
        )
    if reason in _OLD_TLS_REASONS:
        return (
            " The server may have only old ciphers or an old TLS version, or want a client "
            "certificate. To allow old ones, pass verify= an ssl.SSLContext that enables them."
        )
    if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return " The server does not seem to speak TLS on this port; try http://."
    return ""
