"""The responses that the proxy makes itself. Each carries a Proxy-Status (RFC 9209)."""

from __future__ import annotations

import errno
from http import HTTPStatus
from typing import NamedTuple

import httpx

from safefetch.errors import Blocked
from safefetch.rules.forwarding import BadMessage
from safefetch.rules.proxy_status import ProxyStatus

_CHALLENGE = b'Proxy-Authenticate: Basic realm="safefetch", charset="UTF-8"\r\n'
_SOCKET_ERRORS: dict[int | None, tuple[int, str]] = {
    errno.ECONNREFUSED: (502, "connection_refused"),
    errno.ENETUNREACH: (502, "destination_ip_unroutable"),
    errno.EHOSTUNREACH: (502, "destination_ip_unroutable"),
    errno.EMFILE: (503, "connection_limit_reached"),
    errno.ENFILE: (503, "connection_limit_reached"),
}


class Fault(NamedTuple):
    """Why a request got no answer from its origin."""

    status: int
    error: str  # one of RFC 9209's proxy error types
    message: str
    reason: str = ""  # a refusal's code

    @classmethod
    def of_refusal(cls, refusal: Blocked) -> Fault:
        return cls(403, ProxyStatus.of_refusal(refusal).error, str(refusal), refusal.reason)

    @classmethod
    def of_bad_request(cls, error: BadMessage) -> Fault:
        return cls(error.status, "http_request_error", f"Rejected the request: {error}.")

    @classmethod
    def of_dialling(cls, error: httpx.TransportError) -> Fault:
        message = str(error)
        if isinstance(error, httpx.TimeoutException):
            return cls(
                504, "dns_timeout" if "looking up" in message else "connection_timeout", message
            )
        if message.startswith("Found no address"):
            return cls(502, "dns_error", message)
        code = getattr(error.__cause__, "errno", None)
        return cls(*_SOCKET_ERRORS.get(code, (502, "destination_unavailable")), message)

    def reply(self, token: bytes = b"", with_body: bool = True) -> bytes:
        # Most clients show nothing of a failed CONNECT but its phrase, so the code goes there.
        phrase = f"{HTTPStatus(self.status).phrase} ({self.reason or self.error})"
        body = f"{self.message}\n".encode()
        return (
            b"HTTP/1.1 %d %b\r\nProxy-Status: %b\r\n%b"
            b"Content-Type: text/plain; charset=utf-8\r\nContent-Length: %d\r\n"
            b"Cache-Control: no-store\r\nConnection: close\r\n\r\n%b"
        ) % (
            self.status,
            phrase.encode(),
            ProxyStatus(
                self.error, self.message, self.reason, token.decode("latin-1")
            ).header_value(),
            _CHALLENGE if self.status == 407 else b"",
            len(body),
            body if with_body else b"",
        )


UNKNOWN_CLIENT = Fault(
    407,
    "http_request_denied",
    "The proxy needs a client's name and secret, as in http://name:secret@host:port.",
)
SLOW_REQUEST = Fault(408, "http_request_error", "The request took too long to arrive.")
SLOW_RESPONSE = Fault(504, "connection_read_timeout", "The server was silent for too long.")
PROXY_IS_FULL = Fault(503, "connection_limit_reached", "The proxy is at max_connections.")
CLIENT_IS_FULL = Fault(
    429, "connection_limit_reached", "This client is at max_connections_per_client."
)
INTERNAL_ERROR = Fault(500, "proxy_internal_error", "The proxy failed to handle the request.")
