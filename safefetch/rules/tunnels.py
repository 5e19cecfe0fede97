"""What a tunnel may carry.

An allowed name on a shared address, such as a CDN's, leads to every site at that address. The
TLS server name picks the site, so the host rules apply to it too.
"""

from __future__ import annotations

from safefetch.errors import Blocked, Reason
from safefetch.rules.client_hello import Hello
from safefetch.rules.forwarding import origin_of
from safefetch.rules.policy import Policy
from safefetch.rules.url import Url
from safefetch.rules.verdicts import check_host_rules


def inspects_tunnels(policy: Policy) -> bool:
    """Whether `check_hello` can refuse anything under this policy."""
    has_host_rules = policy.allow_hosts is not None or bool(policy.deny_hosts)
    return has_host_rules or "http" not in policy.allow_schemes


def check_hello(policy: Policy, url: Url, hello: Hello) -> None:
    """Judge the first bytes of a tunnel to `url`, a destination that the policy allows."""
    if hello.is_malformed:
        raise url.refusal(Reason.TUNNEL_SERVER_NAME, "the tunnel's TLS ClientHello is malformed.")
    if not hello.is_tls and "http" not in policy.allow_schemes:
        why = "the tunnel carries no TLS, and http is not in allow_schemes."
        raise url.refusal(Reason.SCHEME, why)
    if hello.server_name is None:
        if not _may_be_nameless(policy, url):
            lack = "TLS server name" if hello.is_tls else "TLS"
            why = (
                f"the tunnel carries no {lack}, so the site it leads to is unknown. "
                f'To allow that, add "{url.name}:{url.port}" to allow_hosts.'
            )
            raise url.refusal(Reason.TUNNEL_SERVER_NAME, why)
    elif hello.server_name != url.name:
        _check_server_name(policy, url, hello.server_name)


def _check_server_name(policy: Policy, url: Url, name: str) -> None:
    try:
        check_host_rules(policy, origin_of(b"https://", f"{name}:{url.port}".encode()))
    except Blocked as refusal:
        rule = "is in deny_hosts" if refusal.reason == Reason.HOST_DENIED else "is not allowed"
        why = f'the tunnel\'s TLS server name, "{name}", {rule}.'
        raise url.refusal(Reason.TUNNEL_SERVER_NAME, why) from None


def _may_be_nameless(policy: Policy, url: Url) -> bool:
    allowed = policy.index.allow_hosts
    return (
        allowed is None
        or url.address is not None  # listed itself, or through "*"
        or allowed.names_port(url)
        or policy.index.allow_private_hosts.names_port(url)
        or "*" in (policy.allow_hosts or ())
    )
