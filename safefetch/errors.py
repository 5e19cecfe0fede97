"""The errors that safefetch raises, and which of them are worth another try.

httpx.TransportError
└── Blocked                  every refusal
    └── BudgetExceeded       the hop, byte or time cap
        └── DeadlineExceeded the time cap; also an httpx.TimeoutException
"""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from traceback import clear_frames
from typing import Any, TypeVar

import httpx

ErrorT = TypeVar("ErrorT", bound=Exception)


class Reason(StrEnum):
    """Why a request was refused. The values are stable."""

    INVALID_URL = "invalid_url"
    SCHEME = "scheme_not_allowed"
    PORT = "port_not_allowed"
    HOST_DENIED = "host_denied"
    HOST_NOT_ALLOWED = "host_not_allowed"
    NETWORK_DENIED = "network_denied"
    PRIVATE_ADDRESS = "private_address"
    OWN_ADDRESS = "own_address"
    METADATA_ADDRESS = "metadata_address"
    INVALID_ADDRESS = "invalid_address"
    UNSAFE_REQUEST = "unsafe_request"
    BODY_REPLAY = "body_replay"
    CONTENT_TYPE = "content_type"
    TUNNEL_SERVER_NAME = "tunnel_server_name"
    TOO_MANY_HOPS = "too_many_hops"
    TOO_MANY_BYTES = "too_many_bytes"
    TOO_MUCH_FRAMING = "too_much_framing"
    DEADLINE = "deadline"


# Every refused host reads the same, so that the wording tells nothing of the network.
_ADDRESS_NOT_ALLOWED = "This address is not allowed."
_PUBLIC_MESSAGES: dict[str, str] = {
    Reason.INVALID_URL: "This address is not valid.",
    Reason.SCHEME: "This kind of address is not allowed. Use one that starts with https://.",
    Reason.PORT: "This port is not allowed.",
    Reason.UNSAFE_REQUEST: "This request cannot be sent.",
    Reason.BODY_REPLAY: "The server redirected the request, and it cannot be sent again.",
    Reason.CONTENT_TYPE: "This type of content is not accepted.",
    Reason.TOO_MANY_HOPS: "The server redirected too many times.",
    Reason.TOO_MANY_BYTES: "The response is too large.",
    Reason.TOO_MUCH_FRAMING: "The response is too large.",
    Reason.DEADLINE: "The server took too long to answer.",
}


class Phase(StrEnum):
    """The step of a request at which it failed or ran out of time. The values are stable."""

    POOL = "pool"
    LOOKUP = "lookup"
    CONNECT = "connect"
    TLS = "tls"
    SEND = "send"
    RECEIVE = "receive"
    CONVERT = "convert"  # in the reader


class Blocked(httpx.TransportError):
    """A refusal. Its message is for you, and `public_message` for whoever chose the URL.

    Attributes:
        reason: One of the values of `Reason`.
        url: The refused URL without its query or credentials, if it could be parsed.
        host: Its host.
        address: The refused address. It may be internal, so no message holds a resolved one.
        phase: The step at which the time ran out, for `DeadlineExceeded`.
    """

    def __init__(
        self,
        message: str,
        reason: str = "",
        url: str | None = None,
        host: str | None = None,
        address: str | None = None,
        phase: Phase | None = None,
    ) -> None:
        super().__init__(message)
        self.reason = str(reason)
        self.url = url
        self.host = host
        self.address = address
        self.phase = phase

    @property
    def public_message(self) -> str:
        """One or two sentences for an end user, with no setting and nothing about the network."""
        return _PUBLIC_MESSAGES.get(self.reason, _ADDRESS_NOT_ALLOWED)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.reason, self.url, self.host, self.address, self.phase)


class BudgetExceeded(Blocked):
    """The hop, byte or time cap was reached."""


class DeadlineExceeded(BudgetExceeded, httpx.TimeoutException):
    """`budget_seconds` ran out."""


class PolicyError(ValueError):
    """A policy, or the file that holds it, is not valid."""


class MissingExtra(ImportError):
    """An optional part of safefetch was used without its dependencies."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"this needs the '{extra}' extra of httpx-safefetch ({error.name} is missing): "
            f"run pip install '.[{extra}]' in a checkout of the project",
            name=error.name,
        ) from error


def failure(
    kind: type[ErrorT], message: str, *, phase: Phase | None = None, permanent: bool = False
) -> ErrorT:
    """One of a library's own errors, made to pickle without the request that it later gains."""
    error, state = kind(message), {"phase": phase, "permanent": permanent}
    vars(error).update(state)
    return pickled_as(error, kind, (message,), state)


def restated(kind: type[ErrorT], error: BaseException) -> ErrorT:
    """The same failure as another library's error."""
    return failure(kind, str(error), phase=phase_of(error), permanent=not is_retryable(error))


def pickled_as(error: ErrorT, *reduced: object) -> ErrorT:
    """Set on the instance, since a subclass would not be the very type that httpx raises."""
    # Not a lambda, as tblib, which Dask and Django use, pickles all of an error's attributes.
    vars(error)["__reduce_ex__"] = partial(_reduce_ex, reduced)
    return error


def _reduce_ex(reduced: object, protocol: int) -> object:
    return reduced


def is_descriptor_shortage(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


@contextmanager
def naming_descriptor_shortage() -> Iterator[None]:
    """Round what a first fetch loads from disk, so that it fails as a connection would."""
    try:
        yield
    except OSError as error:
        if not is_descriptor_shortage(error):
            raise
        message = f"Could not start the request: {error.strerror}."
        raise failure(httpx.ConnectError, message, phase=Phase.CONNECT) from error


def drop_locals(error: BaseException) -> None:
    """Empty the finished frames of an error and its causes, so that keeping it keeps no body."""
    for cause in _with_causes(error):
        clear_frames(cause.__traceback__)


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def phase_of(error: BaseException) -> Phase | None:
    """The step at which a request failed. None for a refusal, and for errors that are not ours.

    Args:
        error: Any error from a fetch, a client or a transport, or an SDK's that one caused.
            `DeadlineExceeded` has one too.
    """
    phases = (getattr(cause, "phase", None) for cause in _with_causes(error))
    return next((phase for phase in phases if isinstance(phase, Phase)), None)


# By name, so that httpx2's twins of these classes count without importing httpx2.
_PASSING_FAULTS = {"TimeoutException", "NetworkError", "RemoteProtocolError", "ProxyError"}
_REQUESTS_FAULTS = {"ConnectionError", "Timeout", "ChunkedEncodingError", "RetryError"}
_AIOHTTP_FAULTS = {"ClientConnectionError", "ClientPayloadError"}
_AIOHTTP_LASTING_FAULTS = {"ClientSSLError", "ServerFingerprintMismatch"}
PASSING_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504})


def is_retryable(error: BaseException) -> bool:
    """Whether the same request might succeed later.

    True for timeouts, network faults and the statuses that mean "not now". False for refusals,
    bad certificates and undecodable bodies. An SDK's error is judged by the one that caused it.
    """
    for cause in _with_causes(error):
        kinds = _class_names(cause, "httpx", "httpx2")
        if "HTTPStatusError" in kinds:
            return vars(cause)["response"].status_code in PASSING_STATUSES
        if kinds:
            return bool(kinds & _PASSING_FAULTS) and not getattr(cause, "permanent", False)
        kinds = _class_names(cause, "requests")
        if "HTTPError" in kinds:
            return getattr(vars(cause)["response"], "status_code", None) in PASSING_STATUSES
        if kinds & _REQUESTS_FAULTS:
            return not getattr(cause, "permanent", "SSLError" in kinds)
        kinds = _class_names(cause, "aiohttp")
        if "ClientResponseError" in kinds:
            return vars(cause)["status"] in PASSING_STATUSES
        if kinds and not isinstance(cause.__cause__, httpx.RequestError):
            return bool(kinds & _AIOHTTP_FAULTS) and not kinds & _AIOHTTP_LASTING_FAULTS
    return False


def _class_names(error: BaseException, *packages: str) -> set[str]:
    classes = type(error).__mro__
    return {kind.__name__ for kind in classes if kind.__module__.partition(".")[0] in packages}
