"""Each decision, told to `on_decision`, the `safefetch` logger, the JSON log and the counters."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable

from safefetch.decisions import Decision, OnDecision, report, report_allow, report_refusal
from safefetch.errors import Blocked
from safefetch.proxy.replies import Fault
from safefetch.rules.url import Url

FIELDS = ("decision", "reason", "client", "peer", "method", "host", "port", "address", "message")
Entry = tuple[str | int | bytes | None, ...]
"""The values of `FIELDS`: one line of the log, but for its time."""

Caller = tuple[str | None, str]
"""A client's name, and the address that it connected from."""


class Journal:
    def __init__(self, on_decision: OnDecision | None, log: Callable[[Entry], object] | None):
        self.counts: defaultdict[tuple[str, str, str | None], int] = defaultdict(int)
        self._on_decision = on_decision
        self._log = log

    def allow(
        self, caller: Caller, method: bytes, url: Url, address: str | None, waived: Blocked | None
    ) -> None:
        """`waived` is the refusal that report mode did not enforce."""
        if waived is None:
            report_allow(self._on_decision, url, address)
            self._record("allow", "allowed", caller, method, url, address, None)
        else:
            decision = Decision.refuse(waived)._replace(allowed=True, address=address)
            report(self._on_decision, logging.WARNING, decision)
            self._record("report", waived.reason, caller, method, url, address, str(waived))

    def refuse(self, caller: Caller, method: bytes | None, url: Url | None, error: Blocked) -> None:
        self._record("deny", error.reason, caller, method, url, error.address, str(error))
        report_refusal(self._on_decision, error)

    def fail(self, caller: Caller, method: bytes | None, url: Url | None, fault: Fault) -> None:
        is_stranger = fault.status == 407
        decision, reason = ("deny", "unknown_client") if is_stranger else ("error", fault.error)
        self._record(decision, reason, caller, method, url, None, fault.message)

    def _record(
        self,
        decision: str,
        reason: str,
        caller: Caller,
        method: bytes | None,
        url: Url | None,
        address: str | None,
        message: str | None,
    ) -> None:
        client, peer = caller
        self.counts[decision, reason, client] += 1
        if self._log is not None:
            host, port = (url.host, url.port) if url else (None, None)
            self._log((decision, reason, client, peer, method, host, port, address, message))
