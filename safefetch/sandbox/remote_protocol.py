"""What `safefetch serve` and its clients agree on: paths, headers and errors. No I/O.

A failure is `{"error": {"code": ..., "message": ...}}`. The service turns an exception into one
with `Failure.of`, and the client turns it back into what a local sandbox would have raised.
"""

from __future__ import annotations

import errno
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from safefetch.rules.text import printable
from safefetch.sandbox.errors import SandboxError

SANDBOXES = "/v1/sandboxes"
EVENT_LINES = "application/x-ndjson"
CELL_HEADER = "safefetch-cell"
ID_PATTERN = r"(?:0|[1-9][0-9]{0,4})-[0-9a-f]{40}"


class SandboxExpired(SandboxError):
    """The service no longer has this sandbox. Its state and files are gone: start a new one."""


class ServiceBusy(SandboxError):
    """The service is full or stopping, and did nothing. The same call may succeed later."""


class Code(StrEnum):
    """Why the service did not do what was asked. The values are stable."""

    BAD_REQUEST = "bad_request"
    UNAUTHORIZED = "unauthorized"
    QUOTA_TOO_HIGH = "quota_too_high"
    NOT_FOUND = "not_found"
    EXPIRED = "expired"
    NO_SUCH_FILE = "no_such_file"
    BODY_TIMEOUT = "body_timeout"
    FILE_ERROR = "file_error"
    SANDBOX_ERROR = "sandbox_error"
    TOO_LARGE = "too_large"
    TOO_MANY_CALLS = "too_many_calls"
    START_FAILED = "start_failed"
    REPLICA_UNREACHABLE = "replica_unreachable"
    FULL = "full"
    DRAINING = "draining"


# The HTTP status of each code, and what the client raises for it.
_MEANINGS: dict[Code, tuple[int, type[Exception]]] = {
    Code.BAD_REQUEST: (400, ValueError),
    Code.UNAUTHORIZED: (401, SandboxError),
    Code.QUOTA_TOO_HIGH: (403, ValueError),
    Code.NOT_FOUND: (404, SandboxError),
    Code.EXPIRED: (404, SandboxExpired),
    Code.NO_SUCH_FILE: (404, OSError),
    Code.BODY_TIMEOUT: (408, SandboxError),
    Code.FILE_ERROR: (409, OSError),
    Code.SANDBOX_ERROR: (409, SandboxError),
    Code.TOO_LARGE: (413, SandboxError),
    Code.TOO_MANY_CALLS: (429, ServiceBusy),
    Code.START_FAILED: (500, SandboxError),
    Code.REPLICA_UNREACHABLE: (502, SandboxError),
    Code.FULL: (503, ServiceBusy),
    Code.DRAINING: (503, ServiceBusy),
}


class Failure(Exception):
    """An error as the service sends it. `details` are further fields of its JSON object."""

    def __init__(self, code: Code, message: str, **details: str | None) -> None:
        super().__init__(message)
        self.code, self.details = code, details

    @classmethod
    def of(cls, error: Failure | OSError | ValueError) -> Failure:
        """The failure that stands for what a sandbox's method raised."""
        if isinstance(error, Failure):
            return error
        if isinstance(error, ValueError):
            return cls(Code.BAD_REQUEST, str(error))
        if isinstance(error, SandboxError) or error.errno is None:
            return cls(Code.SANDBOX_ERROR, str(error))
        code = Code.NO_SUCH_FILE if isinstance(error, FileNotFoundError) else Code.FILE_ERROR
        # By name, since the client's system may number its errors differently.
        name = errno.errorcode.get(error.errno)
        return cls(code, error.strerror or "", errno=name, name=error.filename)

    @classmethod
    def expired(cls) -> Failure:
        """One answer for every id that names no sandbox, so that it tells a guesser nothing."""
        return cls(
            Code.EXPIRED,
            "there is no such sandbox: it was closed or killed, was idle for too long, or the "
            "service was restarted. Its state and files are gone: start a new one",
        )

    @property
    def status(self) -> int:
        return _MEANINGS[self.code][0]

    def to_dict(self) -> dict[str, Any]:
        return {"error": {"code": self.code, "message": str(self), **self.details}}


def exception_for(error: Mapping[str, Any]) -> Exception:
    """What a client raises for the `error` object of a failure."""
    message = printable(str(error["message"]), limit=1000)
    _, kind = _MEANINGS.get(error["code"], (0, SandboxError))  # a later service may add codes
    if kind is OSError:
        return OSError(getattr(errno, str(error["errno"]), errno.EIO), message, error["name"])
    return kind(message)


def clean_token(token: str) -> str:
    """A token without the byte order mark and line end that its file may have had."""
    if not isinstance(token, str):
        raise TypeError(f"token must be a str, not {type(token).__name__}")
    token = token.removeprefix("\ufeff").strip()
    if not token:
        raise ValueError("the token is empty")
    if not (token.isascii() and token.isprintable()):
        raise ValueError("the token must be one line of printable ASCII")
    return token
