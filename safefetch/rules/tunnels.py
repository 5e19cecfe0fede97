"""What a tunnel may carry.

An allowed name on a shared address, such as a CDN's, leads to every site at that address. The
TLS server name or the Host header picks the site, so the host rules apply to those too. In each
function, `url` is the tunnel's destination, which the policy allows.
"""

from __future__ import annotations

import re

from safefetch.errors import Blocked, Reason
from safefetch.rules.client_hello import Hello
from safefetch.rules.policy import Policy
from safefetch.rules.url import Url, parse_url
from safefetch.rules.verdicts import check_host_rules

TELLING_BYTES = 256
"""So many of a tunnel's first bytes always show whether it is HTTP."""

# Wider than the grammar, since a request that some server would read must not pass unread.
_REQUEST = re.compile(rb"\s*+(?:[A-Z-]++ |[!-~]++[ \t\v\f]++(?:[/*]|[A-Za-z]++://))")
_PART_OF_REQUEST = re.compile(rb"\s*+[!-~]*+[ \t\v\f]*+[A-Za-z]*+:?/?")
_HTTP2 = b"PRI * HTTP/2"


def inspects_tunnels(policy: Policy) -> bool:
    """Whether the checks here can refuse anything under this policy."""
    has_host_rules = policy.allow_hosts is not None or bool(policy.deny_hosts)
    return has_host_rules or "http" not in policy.allow_schemes


def begins_request(policy: Policy, url: Url, data: bytes) -> bool | None:
    """Whether a tunnel's first bytes are HTTP whose every Host is judged. None if too few."""
    # On another port that may carry anything, "GET key" can as well be for Redis.
    if "http" not in policy.allow_schemes or (url.port != 80 and _may_be_nameless(policy, url)):
        return False
    if _HTTP2.startswith(data[: len(_HTTP2)]):
        return False if len(data) >= len(_HTTP2) else None
    if _REQUEST.match(data):
        return True
    if _PART_OF_REQUEST.fullmatch(data[:TELLING_BYTES]):
        return len(data) >= TELLING_BYTES or None
    return False


def check_hello(policy: Policy, url: Url, hello: Hello) -> None:
    """Judge the first bytes of any other tunnel."""
    if hello.is_malformed:
        raise url.refusal(Reason.TUNNEL_SERVER_NAME, "the tunnel's TLS ClientHello is malformed.")
    if not hello.is_tls and "http" not in policy.allow_schemes:
        why = "the tunnel carries no TLS, and http is not in allow_schemes."
        raise url.refusal(Reason.SCHEME, why)
    if hello.server_name is not None:
        check_site(policy, url, hello.server_name, "TLS server name")
    elif not _may_be_nameless(policy, url):
        lack = "has no TLS server name" if hello.is_tls else "does not begin with TLS or HTTP"
        why = (
            f"the tunnel {lack}, so the site it leads to is unknown. "
            f'To allow that, add "{url.name}:{url.port}" to allow_hosts.'
        )
        raise url.refusal(Reason.TUNNEL_SERVER_NAME, why)


def check_site(policy: Policy, url: Url, name: str, source: str = "Host header") -> None:
    """Judge the site that is asked for inside a tunnel. A refusal's `host` is that site."""
    if name == url.name:
        return
    try:
        host = f"[{name}]" if ":" in name else name
        check_host_rules(policy, parse_url(f"{url.scheme}://{host}:{url.port}"))
    except Blocked as cause:
        rule = "is in deny_hosts" if cause.reason == Reason.HOST_DENIED else "is not allowed"
        why = f'the tunnel\'s {source}, "{name}", {rule}.'
        refusal = url.refusal(Reason.TUNNEL_SERVER_NAME, why)
        refusal.host = name
        raise refusal from None


def _may_be_nameless(policy: Policy, url: Url) -> bool:
    allowed = policy.index.allow_hosts
    return (
        allowed is None
        or url.address is not None  # listed itself, or through "*"
        or allowed.names_port(url)
        or policy.index.allow_private_hosts.names_port(url)
        or "*" in (policy.allow_hosts or ())
    )
