"""Which request headers may leave, and how far they may follow a redirect."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto
from functools import lru_cache

from safefetch.rules.text import printable

RawHeaders = list[tuple[bytes, bytes]]

_INTERNAL_NAMES = frozenset({
    # Forwarding and client addresses
    b"forwarded", b"forwarded-for", b"via", b"x-real-ip", b"x-client-ip", b"client-ip",
    b"true-client-ip", b"x-cluster-client-ip", b"x-originating-ip", b"x-remote-ip",
    b"x-remote-addr", b"cf-connecting-ip", b"cf-connecting-ipv6", b"fastly-client-ip",
    b"fly-client-ip", b"x-azure-clientip", b"x-azure-socketip", b"x-appengine-user-ip",
    b"cloudfront-viewer-address",
    # Tracing context
    b"traceparent", b"tracestate", b"baggage", b"b3", b"x-amzn-trace-id", b"sentry-trace",
    b"x-cloud-trace-context", b"uber-trace-id", b"jaeger-baggage", b"grpc-trace-bin", b"newrelic",
    b"x-ot-span-context", b"elastic-apm-traceparent", b"correlation-context", b"sw8",
    # Cloud metadata services
    b"metadata", b"metadata-flavor", b"x-google-metadata-request", b"x-identity-header",
})  # fmt: skip
_INTERNAL_PREFIXES = (
    b"proxy-", b"x-forwarded", b"x-original-forwarded-", b"x-envoy-",
    b"x-b3-", b"x-datadog-", b"uberctx-", b"ot-tracer-", b"ot-baggage-",
    b"x-aws-ec2-metadata-", b"x-aliyun-ecs-metadata-", b"metadata-token", b"x-metadata-token",
)  # fmt: skip
_CREDENTIAL_NAMES = frozenset({b"authorization", b"cookie", b"cookie2"})
_CREDENTIAL_SUFFIXES = (b"api-key", b"apikey", b"token", b"secret", b"password")
_PORTABLE_NAMES = frozenset({
    b"accept", b"accept-charset", b"accept-encoding", b"accept-language", b"cache-control",
    b"connection", b"pragma", b"range", b"if-range", b"if-modified-since", b"if-none-match",
    b"user-agent",
})  # fmt: skip

BODY_HEADERS = frozenset({
    b"content-encoding", b"content-language", b"content-length", b"content-location",
    b"content-type", b"transfer-encoding",
})  # fmt: skip


class Reach(Enum):
    INTERNAL = auto()  # never leaves
    CREDENTIAL = auto()  # to the first origin, if send_credentials is on
    FIRST_ORIGIN = auto()
    ANY_ORIGIN = auto()


@lru_cache(maxsize=1024)
def reach_of(name: bytes) -> Reach:
    name = name.lower().replace(b"_", b"-")  # CGI and WSGI servers read the two alike
    if name in _INTERNAL_NAMES or name.startswith(_INTERNAL_PREFIXES):
        return Reach.INTERNAL
    if name in _CREDENTIAL_NAMES or name.endswith(_CREDENTIAL_SUFFIXES):
        return Reach.CREDENTIAL
    return Reach.ANY_ORIGIN if name in _PORTABLE_NAMES else Reach.FIRST_ORIGIN


def values_of(headers: RawHeaders, lower_name: bytes) -> list[bytes]:
    return [value for name, value in headers if name.lower() == lower_name]


def held_back_hint(status: int, stripped: Iterable[str]) -> str:
    """For a 401 or 403: a sentence on the credentials that the server was not sent, if any."""
    names = [
        name
        for name in stripped
        if name == "userinfo" or reach_of(name.encode("latin-1")) is Reach.CREDENTIAL
    ]
    if status not in (401, 403) or not names:
        return ""
    return (
        f" safefetch held back {printable(', '.join(names))}: credentials go to the first origin "
        "only, and only with send_credentials=True."
    )
