"""The engine's errors, as the ones that requests and urllib3 raise."""

from __future__ import annotations

from typing import Any

import httpx

from safefetch import errors
from safefetch.errors import Phase, Reason, phase_of

with errors.needs_extra("requests"):
    from requests import exceptions as theirs
    from urllib3 import exceptions as urllib3_errors


class Blocked(errors.Blocked, theirs.ConnectionError):
    """A `safefetch.Blocked` that is also requests' error."""

    request: Any = None  # as in requests, not httpx's property that raises


class InvalidUrl(Blocked, theirs.InvalidURL, theirs.MissingSchema, theirs.InvalidSchema):
    """For the URLs that requests itself refuses, under whichever of its names a caller catches."""


class BudgetExceeded(errors.BudgetExceeded, Blocked):
    """The hop, byte or time cap was reached."""


class TooManyHops(BudgetExceeded, theirs.TooManyRedirects):
    """`max_hops` was reached."""


class DeadlineExceeded(errors.DeadlineExceeded, BudgetExceeded, theirs.Timeout):
    """`budget_seconds` ran out."""


_REFUSALS: dict[str, type[Blocked]] = {
    Reason.INVALID_URL: InvalidUrl,
    Reason.SCHEME: InvalidUrl,
    Reason.TOO_MANY_HOPS: TooManyHops,
    Reason.TOO_MANY_BYTES: BudgetExceeded,
    Reason.TOO_MUCH_FRAMING: BudgetExceeded,
    Reason.DEADLINE: DeadlineExceeded,
}
_FAILURES: dict[type[Exception], type[theirs.RequestException]] = {
    httpx.ConnectTimeout: theirs.ConnectTimeout,
    httpx.PoolTimeout: theirs.ConnectTimeout,
    httpx.ReadTimeout: theirs.ReadTimeout,
    httpx.ProxyError: theirs.ProxyError,
    httpx.DecodingError: theirs.ContentDecodingError,
    httpx.LocalProtocolError: theirs.InvalidHeader,
}


def refusal(error: errors.Blocked, request: Any = None) -> Blocked:
    """The same refusal, as requests' error too."""
    translated = _REFUSALS.get(error.reason, Blocked)(*error.__reduce__()[1])
    translated.request = request
    return translated


def before_the_body(error: httpx.RequestError, request: Any) -> Exception:
    """What `HTTPAdapter.send` would raise."""
    if isinstance(error, errors.Blocked):
        return refusal(error, request)
    is_tls = isinstance(error, httpx.ConnectError) and phase_of(error) is Phase.TLS
    kind = theirs.SSLError if is_tls else _FAILURES.get(type(error), theirs.ConnectionError)
    translated = errors.restated(kind, error)
    translated.request = request
    return translated


def in_the_body(error: httpx.RequestError) -> Exception:
    """What urllib3 would raise from a read, which `iter_content` turns into requests' own."""
    if isinstance(error, errors.Blocked):
        return refusal(error)
    if isinstance(error, httpx.TimeoutException):
        return urllib3_errors.ReadTimeoutError(_NAME, "", str(error))
    if isinstance(error, httpx.DecodingError):
        return urllib3_errors.DecodeError(str(error))
    return urllib3_errors.ProtocolError(str(error))


def for_retry(error: httpx.RequestError) -> Exception:
    """An error of the kind by which urllib3's `Retry` tells "never sent" from "may have been"."""
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
        return urllib3_errors.ConnectTimeoutError(str(error))
    return in_the_body(error)


_NAME: Any = "safefetch"  # urllib3 opens its messages with the pool's name
