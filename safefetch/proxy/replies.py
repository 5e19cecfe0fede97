"""The responses that the proxy makes itself. Each carries a Proxy-Status (RFC 9209)."""

from __future__ import annotations

import errno
from http import HTTPStatus

import httpx

from safefetch.decisions import logger
from safefetch.errors import Blocked, Phase, phase_of
from safefetch.http1.framing import BadMessage
from safefetch.rules.proxy_status import ProxyStatus

_CHALLENGE = b'Proxy-Authenticate: Basic realm="safefetch", charset="UTF-8"\r\n'
_SOCKET_ERRORS: dict[int | None, tuple[int, str]] = {
    errno.ECONNREFUSED: (502, "connection_refused"),
    errno.ENETUNREACH: (502, "destination_ip_unroutable"),
    errno.EHOSTUNREACH: (502, "destination_ip_unroutable"),
    errno.EMFILE: (503, "connection_limit_reached"),
    errno.ENFILE: (503, "connection_limit_reached"),
}


class ErrorReply(Exception):
    """Raised to answer a request with the proxy's own response, and close its connection."""

    def __init__(self, status: int, error: str, message: str, reason: str = "") -> None:
        """`error` is one of RFC 9209's proxy error types, and `reason` is a refusal's code."""
        self.status, self.error, self.message, self.reason = status, error, message, reason

    def encode(self, token: bytes, with_body: bool) -> bytes:
        # Most clients show nothing of a failed CONNECT but its phrase, so the code goes there.
        reason, challenge = ("", _CHALLENGE) if self.status == 407 else (self.reason, b"")
        phrase = f"{HTTPStatus(self.status).phrase} ({reason or self.error})".encode()
        status = ProxyStatus(self.error, self.message, reason, token.decode("latin-1"))
        body = f"{self.message}\n".encode()
        head = (
            b"HTTP/1.1 %d %b\r\nProxy-Status: %b\r\n%b"
            b"Content-Type: text/plain; charset=utf-8\r\nContent-Length: %d\r\n"
            b"Cache-Control: no-store\r\nConnection: close\r\n\r\n"
        ) % (self.status, phrase, status.header_value(), challenge, len(body))
        return head + body if with_body else head


def reply_for(error: Exception) -> ErrorReply:
    """The one place where an error becomes a status."""
    match error:
        case ErrorReply():
            return error
        case Blocked():
            return ErrorReply(403, ProxyStatus.of_refusal(error).error, str(error), error.reason)
        case BadMessage():
            return ErrorReply(error.status, "http_request_error", f"Rejected the request: {error}.")
        case httpx.TimeoutException():
            kind = "dns_timeout" if phase_of(error) is Phase.LOOKUP else "connection_timeout"
            return ErrorReply(504, kind, str(error))
        case httpx.TransportError():
            kind = "dns_error" if phase_of(error) is Phase.LOOKUP else "destination_unavailable"
            code = getattr(error.__cause__, "errno", None)
            return ErrorReply(*_SOCKET_ERRORS.get(code, (502, kind)), str(error))
    logger.error("The proxy failed to handle a request", exc_info=error)
    return ErrorReply(500, "proxy_internal_error", "The proxy failed to handle the request.")
