"""The guard's errors, as the ones that aiohttp raises."""

from __future__ import annotations

import ssl
from typing import Any

import httpx

from safefetch import errors
from safefetch.errors import Phase, Reason, phase_of

with errors.needs_extra("aiohttp"):
    import aiohttp


class Blocked(errors.Blocked, aiohttp.ClientConnectionError):
    """A `safefetch.Blocked` that is also aiohttp's error."""


class _InvalidUrl(aiohttp.InvalidUrlClientError, aiohttp.NonHttpUrlClientError):
    """aiohttp's two errors for a URL, without the text that repeats it."""

    __init__, __str__, __repr__ = Exception.__init__, Exception.__str__, Exception.__repr__
    url: Any = None
    description = None


class _TooManyRedirects(aiohttp.TooManyRedirects):
    """aiohttp's error, made from a message."""

    __init__, __str__, __repr__ = Exception.__init__, Exception.__str__, Exception.__repr__
    request_info: Any = None
    history, status, message, headers = (), 0, "", None


class InvalidUrl(Blocked, _InvalidUrl):  # type: ignore[misc]
    """For the URLs that aiohttp itself refuses, under whichever of its names a caller catches."""


class BudgetExceeded(errors.BudgetExceeded, Blocked):
    """The hop, byte or time cap was reached."""


class TooManyHops(BudgetExceeded, _TooManyRedirects):
    """`max_hops` was reached."""


class DeadlineExceeded(errors.DeadlineExceeded, BudgetExceeded, aiohttp.ServerTimeoutError):
    """`budget_seconds` ran out. It is a `TimeoutError`, as aiohttp's own timeouts are."""


_REFUSALS: dict[str, type[Blocked]] = {
    Reason.INVALID_URL: InvalidUrl,
    Reason.SCHEME: InvalidUrl,
    Reason.TOO_MANY_HOPS: TooManyHops,
    Reason.TOO_MANY_BYTES: BudgetExceeded,
    Reason.TOO_MUCH_FRAMING: BudgetExceeded,
    Reason.DEADLINE: DeadlineExceeded,
}


def refusal(error: errors.Blocked) -> Blocked:
    """The same refusal, as aiohttp's error too."""
    return _REFUSALS.get(error.reason, Blocked)(*error.__reduce__()[1])


def connect_error(error: httpx.RequestError, request: aiohttp.ClientRequest) -> Exception:
    """What `TCPConnector` would raise. Raise it from `error`, which `is_retryable` reads."""
    key, cause = request.connection_key, error.__cause__
    if isinstance(error, httpx.TimeoutException):
        return aiohttp.ConnectionTimeoutError(str(error))
    if isinstance(cause, ssl.SSLCertVerificationError):
        reworded = ssl.SSLCertVerificationError(cause.errno, str(error))
        vars(reworded).update(vars(cause))
        return aiohttp.ClientConnectorCertificateError(key, reworded)
    kind = aiohttp.ClientConnectorError
    if isinstance(error, httpx.ProxyError):
        kind = aiohttp.ClientProxyConnectionError
    elif isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
        kind = aiohttp.ClientConnectorSSLError
    elif phase_of(error) is Phase.LOOKUP:
        kind = aiohttp.ClientConnectorDNSError
    return kind(key, OSError(getattr(cause, "errno", None), str(error)))
