"""The `Proxy-Status` header (RFC 9209), as the egress proxy writes it and the library reads it."""

from __future__ import annotations

import re
from typing import NamedTuple

from safefetch.errors import Blocked, Reason
from safefetch.rules.headers import RawHeaders, values_of

# The reply to a plain HTTP request may be the origin's, relayed by a proxy that passes any header
# on. So the library sends a random token in this hop-by-hop header, which no origin is shown,
# and believes only a status that repeats it.
TOKEN_HEADER = b"Proxy-Status-Token"

_ADDRESS_REASONS = {
    Reason.NETWORK_DENIED,
    Reason.PRIVATE_ADDRESS,
    Reason.OWN_ADDRESS,
    Reason.METADATA_ADDRESS,
    Reason.INVALID_ADDRESS,
}
_PARAMETER = r';\s*(\w+)=(?:"((?:[^"\\]|\\.)*+)"|([\w-]+))'


class ProxyStatus(NamedTuple):
    error: str  # one of RFC 9209's proxy error types
    details: str = ""
    reason: str = ""  # a refusal's code; empty for any other error
    token: str = ""

    @classmethod
    def of_refusal(cls, refusal: Blocked, token: str = "") -> ProxyStatus:
        by_address = refusal.reason in _ADDRESS_REASONS
        error = "destination_ip_prohibited" if by_address else "http_request_denied"
        return cls(error, str(refusal), refusal.reason, token)

    @classmethod
    def find(cls, headers: RawHeaders) -> ProxyStatus | None:
        for value in values_of(headers, b"proxy-status"):
            text = value.decode("latin-1")
            if text.startswith("safefetch;"):
                found = {
                    name: bare or re.sub(r"\\(.)", r"\1", quoted)
                    for name, quoted, bare in re.findall(_PARAMETER, text)
                }
                return cls(*(found.get(name, "") for name in cls._fields))
        return None

    def header_value(self) -> bytes:
        strings = {"reason": self.reason, "token": self.token, "details": self.details}
        parameters = [f"{name}={_quoted(value)}" for name, value in strings.items() if value]
        return "; ".join(["safefetch", f"error={self.error}", *parameters]).encode()


def _quoted(text: str) -> str:
    visible = re.sub(r"[^ -~]", "?", text)
    return '"' + re.sub(r'(["\\])', r"\\\1", visible) + '"'
