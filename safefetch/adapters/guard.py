"""The settings of a transport, and the engine and chain rules that they make."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import httpx

from safefetch.adapters.redirects import ChainRules
from safefetch.client.engine import Engine
from safefetch.client.pool import Pool
from safefetch.errors import Blocked
from safefetch.fetch.options import Settings, check_names, route_from
from safefetch.net.connect import SocketOptions
from safefetch.net.trust import Certificate
from safefetch.rules.decision import report_refusal

# httpx keeps only 20 idle, because its pool slows down with each one. Ours does not.
_DEFAULT_LIMITS = httpx.Limits(max_connections=100, max_keepalive_connections=100)


class TransportOptions(Settings, total=False):
    limits: Any  # httpx's or httpx2's Limits
    cert: Certificate | None
    local_address: str | None
    socket_options: SocketOptions | None


class Guard:
    def __init__(self, options: Mapping[str, Any]) -> None:
        check_names(options, TransportOptions)
        self.rules = ChainRules(options)
        self.pool = Pool(options.get("limits") or _DEFAULT_LIMITS)
        self.engine = Engine(route_from(options), self.pool, options.get("on_decision"))

    def report(self, error: BaseException) -> None:
        """Tell `on_decision` and the log of an error, if it is a refusal."""
        if isinstance(error, Blocked):
            report_refusal(self.engine.on_decision, error)
