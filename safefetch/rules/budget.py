"""The time and the bytes that one redirect chain may spend."""

from __future__ import annotations

from math import inf
from time import monotonic
from typing import NamedTuple

from safefetch.errors import Blocked, BudgetExceeded, DeadlineExceeded, Reason
from safefetch.rules.url import Url

# What one response may spend on headers, 1xx replies, chunk extensions and trailers.
MAX_FRAMING_BYTES = 256 * 1024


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

    def until(self, timeout: float | None = None) -> float:
        """When a step with its own `timeout` must end. Raises if the deadline has passed."""
        now = monotonic()
        if now >= self.deadline:
            raise self.out_of_time()
        return self.deadline if timeout is None else min(self.deadline, now + timeout)

    def out_of_time(self, hint: str = "") -> Blocked:
        why = f"it took longer than budget_seconds={self.caps.budget_seconds:g}.{hint}"
        return self.url.refusal(Reason.DEADLINE, why, kind=DeadlineExceeded)

    def out_of_bytes(self) -> Blocked:
        why = f"the body is larger than budget_bytes={self.caps.budget_bytes}."
        return self.url.refusal(Reason.TOO_MANY_BYTES, why, kind=BudgetExceeded)

    def out_of_hops(self) -> Blocked:
        why = f"the redirect to it would take more requests than max_hops={self.caps.max_hops}."
        return self.url.refusal(Reason.TOO_MANY_HOPS, why, kind=BudgetExceeded)

    def out_of_framing(self) -> Blocked:
        why = "its headers, 1xx replies or chunk framing are larger than any ordinary server's."
        return self.url.refusal(Reason.TOO_MUCH_FRAMING, why, kind=BudgetExceeded)
