"""Socket, TLS and timing faults as httpx's errors, worded without any resolved address."""

from __future__ import annotations

import ssl

import httpx

from safefetch.errors import failure
from safefetch.rules.budget import Budget
from safefetch.rules.text import printable


def network_error(
    kind: type[httpx.TransportError], what: str, error: OSError, hint: str = ""
) -> httpx.TransportError:
    cause = printable(error.strerror or str(error), limit=200).rstrip(".")
    # A certificate or a protocol that is wrong now will be wrong in a minute.
    permanent = isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError)
    return failure(kind, f"{what}: {cause}.{hint}", permanent=permanent)


def timeout_error(
    kind: type[httpx.TimeoutException], doing: str, budget: Budget, until: float, hint: str = ""
) -> httpx.TransportError:
    """The deadline's error if that is what ended the wait, or else the step's own."""
    if until >= budget.deadline:
        return budget.out_of_time(hint)
    return failure(kind, f"Timed out {doing} {budget.url.shown}.{hint}")
