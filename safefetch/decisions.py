"""What `on_decision` and the `safefetch` logger are told."""

from __future__ import annotations

import logging
from collections.abc import Callable
from types import CoroutineType
from typing import NamedTuple
from urllib.parse import urlsplit

from safefetch.errors import Blocked
from safefetch.rules.url import DEFAULT_PORTS, Url

logger = logging.getLogger("safefetch")
logger.addHandler(logging.NullHandler())


class Decision(NamedTuple):
    """One allow or refusal. It is meant for the operator, since `address` may be internal.

    Attributes:
        allowed: Whether the request may go ahead.
        reason: "allowed", or one of the values of `Reason`.
        url: The origin alone, or None if the URL could not be read.
        host: Its host.
        port: Its port.
        address: The address that was used or refused, if one was.
        message: One line for a log.
    """

    allowed: bool
    reason: str
    url: str | None
    host: str | None
    port: int | None
    address: str | None
    message: str

    @classmethod
    def allow(cls, url: Url, address: str | None) -> Decision:
        """The decision to let a request go to `url`, at `address`."""
        origin = url.origin
        return cls(True, "allowed", origin, url.host, url.port, address, f"Allowed {origin}")

    @classmethod
    def refuse(cls, error: Blocked) -> Decision:
        """The decision that a refusal stands for."""
        origin = error.url and "/".join(error.url.split("/", 3)[:3])
        parts = urlsplit(origin or "")
        port = DEFAULT_PORTS.get(parts.scheme) if parts.port is None else parts.port
        return cls(False, error.reason, origin, error.host, port, error.address, str(error))


OnDecision = Callable[[Decision], object]


def report_allow(on_decision: OnDecision | None, url: Url, address: str | None) -> None:
    if on_decision is not None or logger.isEnabledFor(logging.INFO):
        report(on_decision, logging.INFO, Decision.allow(url, address))


def report_refusal(on_decision: OnDecision | None, error: Blocked) -> None:
    report(on_decision, logging.WARNING, Decision.refuse(error))


def report(on_decision: OnDecision | None, level: int, decision: Decision) -> None:
    details = (decision.message, decision.reason, decision.address)
    logger.log(level, "%s [reason=%s address=%s]", *details, extra={"decision": decision})
    if on_decision is not None and isinstance(result := on_decision(decision), CoroutineType):
        result.close()
        raise TypeError("on_decision must be a plain function: an async one would never run")
