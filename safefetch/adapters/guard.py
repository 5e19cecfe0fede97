"""The settings of a transport, and the engine and chain rules that they make."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import httpx

from safefetch.adapters.redirects import ChainRules
from safefetch.client.engine import Engine
from safefetch.client.pool import Pool
from safefetch.decisions import report_refusal
from safefetch.errors import Blocked
from safefetch.settings import Settings, SocketOptions, check_names

# httpx keeps only 20 idle, because its pool slows down with each one. Ours does not.
_DEFAULT_LIMITS = httpx.Limits(max_connections=100, max_keepalive_connections=100)


class TransportOptions(Settings, total=False):
    limits: Any  # httpx's or httpx2's Limits
    local_address: str | None
    socket_options: SocketOptions | None


class Guard:
    def __init__(self, options: Mapping[str, Any]) -> None:
        check_names(options, TransportOptions)
        self.rules = ChainRules(options)
        self.pool = Pool(options.get("limits") or _DEFAULT_LIMITS)
        self.engine = Engine(options, self.pool)

    def report(self, error: BaseException) -> None:
        """Tell `on_decision` and the log of an error, if it is a refusal."""
        if isinstance(error, Blocked):
            report_refusal(self.engine.on_decision, error)
