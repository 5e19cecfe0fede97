"""TLS contexts, each built once, and TLS over any stream (a proxy's tunnel included)."""

from __future__ import annotations

import os
import ssl
from functools import lru_cache
from time import monotonic
from typing import Any

from safefetch.net.runtime import TimeUp
from safefetch.net.stream import READ_SIZE, Stream, scratch

Verify = ssl.SSLContext | bool | str | os.PathLike[str]
Certificate = str | tuple[str, str] | tuple[str, str, str]

_RECORD_SIZE = 16 * 1024
_WRITE_SLICE = 256 * 1024


def context_for(verify: Verify, cert: Certificate | None = None) -> ssl.SSLContext:
    if isinstance(verify, ssl.SSLContext):
        context = verify
    else:
        # A context that is about to hold a client certificate is never shared.
        context = (_new_context if cert else _shared_context)(_trust_store(verify))
    if cert:
        context.load_cert_chain(*((cert,) if isinstance(cert, str) else cert))
    return context


def _trust_store(verify: bool | str | os.PathLike[str]) -> str | None:
    if verify is False:
        return None
    if verify is not True:
        return os.fspath(verify)
    return os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR") or _certifi()


@lru_cache(maxsize=1)
def _certifi() -> str:
    import certifi

    return certifi.where()


def _new_context(store: str | None) -> ssl.SSLContext:
    # Not create_default_context, which writes session keys to $SSLKEYLOGFILE.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if store is None:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif os.path.isfile(store):
        context.load_verify_locations(cafile=store)
    elif all(map(os.path.isdir, store.split(os.pathsep))):
        for directory in store.split(os.pathsep):
            context.load_verify_locations(capath=directory)
    else:
        raise ValueError(f"no trust store at {store!r}: see verify=, SSL_CERT_FILE, SSL_CERT_DIR")
    return context


_shared_context = lru_cache(maxsize=8)(_new_context)


class TlsStream(Stream):
    def __init__(self, inner: Stream, context: ssl.SSLContext, name: str) -> None:
        self._inner, self.socket = inner, inner.socket
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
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
                raise ssl.SSLEOFError("the server closed the connection during the handshake")
        if self.session.selected_alpn_protocol() not in (None, "http/1.1"):
            raise ssl.SSLError("the TLS context offers a protocol other than HTTP/1.1")

    async def borrow(self, until: float, size: int) -> memoryview:
        while not (data := self._decrypt()) and not self._has_ended:
            # Many servers close without close_notify. HTTP's own framing notices a cut.
            self._has_ended = not await self._exchange(until, size)
        return data

    async def write(self, data: bytes, until: float) -> None:
        view = memoryview(data)
        for offset in range(0, len(view), _WRITE_SLICE):
            self.session.write(view[offset : offset + _WRITE_SLICE])
            await self._inner.write(self._outgoing.read(), until)

    def has_input(self) -> bool:
        return self._has_ended or self._inner.has_input()

    def close(self) -> None:
        self._inner.close()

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
