"""The time and the bytes that one redirect chain may spend."""

from __future__ import annotations

from math import inf
from time import monotonic
from typing import NamedTuple

import httpx

from safefetch.errors import Blocked, BudgetExceeded, DeadlineExceeded, Phase, Reason, failure
from safefetch.rules.url import Url

# What one response may spend on headers, 1xx replies, chunk extensions and trailers.
MAX_FRAMING_BYTES = 256 * 1024

_TIMEOUTS: dict[Phase, tuple[type[httpx.TimeoutException], str]] = {
    Phase.POOL: (httpx.PoolTimeout, "waiting for a free connection to"),
    Phase.LOOKUP: (httpx.ConnectTimeout, "looking up"),
    Phase.CONNECT: (httpx.ConnectTimeout, "connecting to"),
    Phase.TLS: (httpx.ConnectTimeout, "in the TLS handshake with"),
    Phase.SEND: (httpx.WriteTimeout, "sending to"),
    Phase.RECEIVE: (httpx.ReadTimeout, "receiving from"),
    Phase.CONVERT: (httpx.ReadTimeout, "converting the page from"),
}


class Caps(NamedTuple):
    """The three budget settings. `None` lifts a byte or time budget."""

    max_hops: int = 10
    budget_bytes: int | None = 10_000_000
    budget_seconds: float | None = 30

    def validated(self) -> Caps:
        hops, size, seconds = self
        if not isinstance(hops, int) or hops < 1:
            raise ValueError(f"max_hops counts the first request, so it is 1 or more: not {hops!r}")
        if size is not None and not (isinstance(size, int) and size >= 0):
            raise ValueError(f"budget_bytes is a whole number, 0 or more, or None: not {size!r}")
        if seconds is not None and not (isinstance(seconds, (int, float)) and seconds >= 0):
            raise ValueError(f"budget_seconds is a number, 0 or more, or None: not {seconds!r}")
        return self


class Meter:
    """Counts bytes against `budget_bytes`."""

    def __init__(self, limit: int | None) -> None:
        self.left: float = inf if limit is None else limit

    def take(self, data: bytes) -> bytes:
        """The part of `data` that is within the budget."""
        if len(data) > self.left:
            data = data[: int(self.left)]
        self.left -= len(data)
        return data


class Budget:
    """Starts to run when it is made. Times are on the `time.monotonic` clock."""

    def __init__(self, caps: Caps, url: Url) -> None:
        self.caps = caps
        self.url = url  # the hop in progress
        self.started = monotonic()
        self.deadline = inf if caps.budget_seconds is None else self.started + caps.budget_seconds
        self.received = Meter(caps.budget_bytes)
        self.decoded = Meter(caps.budget_bytes)

    def until(self, phase: Phase, timeout: float | None = None) -> float:
        """When a step with its own `timeout` must end. Raises if the deadline has passed."""
        now = monotonic()
        if now >= self.deadline:
            raise self.past_deadline(phase)
        return self.deadline if timeout is None else min(self.deadline, now + timeout)

    def out_of_time(self, phase: Phase, until: float, hint: str = "") -> httpx.TransportError:
        """The error for a wait that reached `until`: the deadline's, or else the step's own."""
        kind, doing = _TIMEOUTS[phase]
        if until < self.deadline:
            return failure(kind, f"Timed out {doing} {self.url.shown}.{hint}", phase=phase)
        return self.past_deadline(phase, hint)

    def past_deadline(self, phase: Phase, hint: str = "") -> Blocked:
        error = self.url.refusal(Reason.DEADLINE, "", kind=DeadlineExceeded)
        why = f"it took longer than budget_seconds={self.caps.budget_seconds:g}."
        error.args = (f"Timed out {_TIMEOUTS[phase][1]} {self.url.shown}: {why}{hint}",)
        error.phase = phase
        return error

    def out_of_bytes(self) -> Blocked:
        why = f"the body is larger than budget_bytes={self.caps.budget_bytes}."
        return self.url.refusal(Reason.TOO_MANY_BYTES, why, kind=BudgetExceeded)

    def out_of_hops(self) -> Blocked:
        why = f"the redirect to it would take more requests than max_hops={self.caps.max_hops}."
        return self.url.refusal(Reason.TOO_MANY_HOPS, why, kind=BudgetExceeded)

    def out_of_framing(self) -> Blocked:
        why = "its headers, 1xx replies or chunk framing are larger than any ordinary server's."
        return self.url.refusal(Reason.TOO_MUCH_FRAMING, why, kind=BudgetExceeded)
