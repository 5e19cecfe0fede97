"""Fetch URLs chosen by people and models you do not trust."""

from typing import TYPE_CHECKING

from safefetch.lazy import lazy_names

if TYPE_CHECKING:
    from safefetch.adapters.httpx import AsyncClient, AsyncSafeTransport, Client, SafeTransport
    from safefetch.decisions import Decision
    from safefetch.errors import (
        Blocked,
        BudgetExceeded,
        DeadlineExceeded,
        PolicyError,
        Reason,
        is_retryable,
    )
    from safefetch.fetch.batch import FetchResult
    from safefetch.fetch.check import Target, check_url, check_url_async
    from safefetch.fetch.fetcher import AsyncFetcher, Fetcher, safe_fetch, safe_fetch_async
    from safefetch.fetch.response import Response
    from safefetch.fetch.sockets import check_host, check_host_async, connect, connect_async
    from safefetch.rules.policy import Policy
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "adapters.httpx": "AsyncClient AsyncSafeTransport Client SafeTransport",
            "decisions": "Decision",
            "errors": "Blocked BudgetExceeded DeadlineExceeded PolicyError Reason is_retryable",
            "fetch.batch": "FetchResult",
            "fetch.check": "Target check_url check_url_async",
            "fetch.fetcher": "AsyncFetcher Fetcher safe_fetch safe_fetch_async",
            "fetch.response": "Response",
            "fetch.sockets": "check_host check_host_async connect connect_async",
            "rules.policy": "Policy",
        },
    )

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
    "safe_fetch",
    "safe_fetch_async",
]
