"""The names of the `safefetch` package."""

from safefetch.adapters.httpx import AsyncClient, AsyncSafeTransport, Client, SafeTransport
from safefetch.decisions import Decision
from safefetch.errors import (
    Blocked,
    BudgetExceeded,
    DeadlineExceeded,
    Phase,
    PolicyError,
    Reason,
    is_retryable,
    phase_of,
)
from safefetch.fetch.batch import FetchResult
from safefetch.fetch.check import Target, check_url, check_url_async
from safefetch.fetch.fetcher import AsyncFetcher, Fetcher, safe_fetch, safe_fetch_async
from safefetch.fetch.response import Response
from safefetch.fetch.sockets import check_host, check_host_async, connect, connect_async
from safefetch.rules.policy import Policy

__all__ = [
    "AsyncClient",
    "AsyncFetcher",
    "AsyncSafeTransport",
    "Blocked",
    "BudgetExceeded",
    "Client",
    "DeadlineExceeded",
    "Decision",
    "FetchResult",
    "Fetcher",
    "Phase",
    "Policy",
    "PolicyError",
    "Reason",
    "Response",
    "SafeTransport",
    "Target",
    "check_host",
    "check_host_async",
    "check_url",
    "check_url_async",
    "connect",
    "connect_async",
    "is_retryable",
    "phase_of",
    "safe_fetch",
    "safe_fetch_async",
]
