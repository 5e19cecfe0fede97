"""Placeholders: the loopback addresses that stand for allowed names inside a sandbox.

A client inside cannot judge a name's real addresses, since only the proxy outside learns them. It
may leave that step to the proxy when the sandbox's policy is at least as strict as its own. The
sandbox says what its policy is in the file `MARKER`, which exists nowhere else.
"""

from __future__ import annotations

import ipaddress
import json
from functools import lru_cache

from safefetch.rules.patterns import parse_pattern
from safefetch.rules.policy import Policy
from safefetch.rules.url import Url

MARKER = "/etc/safefetch-sandbox.json"
NUMBERS = range(0x7F40_0001, 0x7F7F_FFFF)  # 127.64.0.0/10


@lru_cache(maxsize=1024)
def is_placeholder(address: str) -> bool:
    try:
        return address.startswith("127.") and int(ipaddress.IPv4Address(address)) in NUMBERS
    except ValueError:
        return False


def describe(policy: Policy) -> str:
    """The text of `MARKER`: the fields of a policy that bear on addresses."""
    fields = ("allow_networks", "allow_private_hosts", "deny_networks")
    table = {field: list(getattr(policy, field)) for field in fields}
    return json.dumps({**table, "deny_hosts": _denied_addresses(policy)})


def is_as_strict(outer: Policy, inner: Policy, url: Url) -> bool:
    """Whether `outer` refuses every address for this name that `inner` would refuse."""
    opens_no_more = inner.index.allow_private_hosts.matches(url) or (
        not outer.index.allow_private_hosts.matches(url)
        and {*outer.allow_networks} <= {*inner.allow_networks}
    )
    return (
        opens_no_more
        and {*inner.deny_networks} <= {*outer.deny_networks}
        and {*_denied_addresses(inner)} <= {*outer.deny_hosts}
    )


def _denied_addresses(policy: Policy) -> list[str]:
    return [entry for entry in policy.deny_hosts if parse_pattern(entry).address]
