"""Each decision, told to `on_decision`, the `safefetch` logger, the JSON log and the counters."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable

from safefetch.decisions import Decision, OnDecision, logger, report, report_allow
from safefetch.errors import Blocked
from safefetch.proxy.replies import ErrorReply
from safefetch.rules.url import Url

FIELDS = ("decision", "reason", "client", "peer", "method", "host", "port", "address", "message")
Entry = tuple[str | int | bytes | None, ...]
"""The values of `FIELDS`: one line of the log, but for its time."""

Subject = tuple[str | None, str, bytes | None, Url | None]
"""What a decision is about, as far as it is known: the client, its address, a method, a URL."""


class DecisionLog:
    def __init__(self, on_decision: OnDecision | None, log: Callable[[Entry], object] | None):
        self.counts: defaultdict[tuple[str, str, str | None], int] = defaultdict(int)
        self._on_decision = on_decision
        self._log = log

    def allow(self, subject: Subject, address: str | None, waived: Blocked | None) -> None:
        """`waived` is a refusal that report mode lets pass. Raises what `on_decision` raises."""
        if waived is None:
            url = subject[-1]
            assert url is not None
            report_allow(self._on_decision, url, address)
            self._record("allow", "allowed", subject, address, None)
        else:
            decision = Decision.refuse(waived)._replace(allowed=True, address=address)
            report(self._on_decision, logging.WARNING, decision)
            self._record("report", waived.reason, subject, address, str(waived))

    def fail(self, subject: Subject, error: Exception, reply: ErrorReply) -> None:
        if not reply.reason:
            self._record("error", reply.error, subject, None, reply.message)
            return
        if not isinstance(error, Blocked):  # a 407
            origin, host = (url.origin, url.host) if (url := subject[-1]) else (None, None)
            error = Blocked(reply.message, reply.reason, origin, host)
        # git and browsers send no credentials until they are asked, and that is no denial.
        is_challenge = reply.reason == "credentials_required"
        kind, level = ("challenge", logging.INFO) if is_challenge else ("deny", logging.WARNING)
        self._record(kind, reply.reason, subject, error.address, reply.message)
        try:
            report(self._on_decision, level, Decision.refuse(error))
        except Exception:
            logger.exception("on_decision failed")

    def _record(
        self, decision: str, reason: str, subject: Subject, address: str | None, message: str | None
    ) -> None:
        client, peer, method, url = subject
        self.counts[decision, reason, client] += 1
        if self._log is not None:
            host, port = (url.host, url.port) if url else (None, None)
            self._log((decision, reason, client, peer, method, host, port, address, message))
