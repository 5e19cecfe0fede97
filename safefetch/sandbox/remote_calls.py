"""The requests of a remote sandbox and the reading of their answers, with no I/O.

`RemoteSandbox` and `AsyncRemoteSandbox` only send these, so the two cannot drift apart. They use a
stock httpx client: the service's URL is the operator's choice, and is usually private.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import re
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any
from urllib.parse import quote

import httpx

from safefetch.sandbox import messages
from safefetch.sandbox.errors import SandboxError
from safefetch.sandbox.files import Name
from safefetch.sandbox.output import Output
from safefetch.sandbox.quotas import Quotas
from safefetch.sandbox.remote_protocol import (
    CELL_HEADER,
    EVENT_LINES,
    ID_PATTERN,
    SANDBOXES,
    Failure,
    SandboxExpired,
    clean_token,
    exception_for,
)
from safefetch.sandbox.result import Result

LowerQuotas = Quotas | Mapping[str, float]

# A full or stopping replica closes the connection, so the next try may reach another.
START_TRIES = 4
_CONNECT_SECONDS = 10
_ANSWER_SECONDS = 90
_SLICE_BYTES = 1 << 18


class Calls:
    """What a client knows of its sandbox, and the request for each thing that it can ask."""

    def __init__(self, url: str, token: str, quotas: LowerQuotas | None, id: str | None) -> None:
        self._url = _service_url(url)
        self._authorization = f"Bearer {clean_token(token)}"
        if id is not None and quotas is not None:
            raise ValueError("quotas are set when a sandbox starts, so they do not go with id")
        self._asked = dataclasses.asdict(quotas) if isinstance(quotas, Quotas) else quotas
        self._owner = os.getpid()
        self.id = id
        self.audit_id: str | None = None
        self.quotas: Quotas | None = None  # known once it has started
        self.closed = self.expired = False

    def client_options(self, verify: ssl.SSLContext | None) -> dict[str, Any]:
        """For httpx. Proxy variables are ignored, or the token would go to their proxy."""
        if not isinstance(verify, ssl.SSLContext | None):
            raise TypeError("verify must be an ssl.SSLContext")
        return {"verify": verify or _default_context(self._url.scheme), "trust_env": False}

    @property
    def alive(self) -> bool:
        return self.quotas is not None and not self.closed and not self.expired

    @property
    def can_close(self) -> bool:
        """Whether the service may hold a sandbox that is this process's to end."""
        is_open = self.id is not None and not self.closed and not self.expired
        return is_open and self._owner == os.getpid()

    def check_usable(self) -> None:
        if self._owner != os.getpid():
            raise SandboxError("a fork cannot share the connection: open another with the same id")
        if self.closed:
            raise SandboxError("the sandbox is closed")

    def start(self) -> httpx.Request:
        if self.id is not None:
            return self._about_sandbox("GET")
        return self._request("POST", SANDBOXES, fields={"quotas": dict(self._asked or {})})

    def started(self, response: httpx.Response) -> None:
        with _understood():
            fields = response.json()
            known = [field.name for field in dataclasses.fields(Quotas)]
            self.id, self.audit_id = fields["id"], fields["audit_id"]
            self.quotas = Quotas(**{name: fields["quotas"][name] for name in known})

    def run(self, code: str, *, stream_output: bool) -> httpx.Request:
        messages.encode_source(code)  # raises what a local sandbox would, before it is sent
        request = self._about_sandbox(
            "POST", "/cells", fields={"code": code, "stream_output": stream_output}
        )
        request.headers["accept"] = EVENT_LINES
        return request

    def interrupt(self) -> httpx.Request:
        return self._about_sandbox("POST", "/interrupt")

    def kill(self, running: httpx.Response) -> httpx.Request:
        """Names the cell, so that a late request cannot kill the next one."""
        with _understood():
            return self._about_sandbox("DELETE", f"/cells/{int(running.headers[CELL_HEADER])}")

    def write_file(self, name: Name, data: bytes | str) -> httpx.Request:
        content = data.encode() if isinstance(data, str) else data
        if not isinstance(content, bytes):
            content = bytes(memoryview(content))
        # The service would refuse it too, but httpx reads that answer only after sending it all.
        if self.quotas and len(content) > (most := self.quotas.disk_bytes):
            raise SandboxError(f"{os.fspath(name)!r} is over disk_bytes, {most:,} bytes")
        return self._about_sandbox("PUT", _file_target(name), content=content)

    def read_file(self, name: Name, max_bytes: int | None) -> httpx.Request:
        limit = "" if max_bytes is None else f"&max_bytes={int(max_bytes)}"
        return self._about_sandbox("GET", _file_target(name) + limit)

    def list_files(self) -> httpx.Request:
        return self._about_sandbox("GET", "/files")

    def close(self) -> httpx.Request:
        return self._about_sandbox("DELETE")

    def check(self, response: httpx.Response) -> httpx.Response:
        """Raise the error that a failed response stands for. Its body must have been read."""
        if response.is_success:
            return response
        try:
            error = exception_for(response.json()["error"])
        except (ValueError, LookupError, TypeError):
            raise SandboxError(
                f"{self._url} answered with status {response.status_code}, and not as safefetch "
                "serve does: check the URL, and any proxy in between"
            ) from None
        self.expired |= isinstance(error, SandboxExpired)
        raise error

    @contextlib.contextmanager
    def network_errors(self) -> Iterator[None]:
        """A caller handles one family of errors, whether its sandbox is local or remote."""
        try:
            yield
        except httpx.RequestError as error:
            cause = str(error) or type(error).__name__
            raise SandboxError(f"no answer from the service at {self._url}: {cause}") from error

    def _about_sandbox(self, method: str, target: str = "", **body: Any) -> httpx.Request:
        # An id may have come from a cookie or a model, and must not add to the path.
        if not re.fullmatch(ID_PATTERN, self.id or ""):
            self.expired = True
            raise SandboxExpired(str(Failure.expired()))
        return self._request(method, f"{SANDBOXES}/{self.id}{target}", **body)

    def _request(
        self, method: str, target: str, content: bytes | None = None, fields: object = None
    ) -> httpx.Request:
        headers = {"authorization": self._authorization}
        if fields is not None:
            content = json.dumps(fields, ensure_ascii=False).encode(errors="surrogatepass")
            headers["content-type"] = "application/json"
        # A call may have to wait for another client's cell.
        seconds = _ANSWER_SECONDS + (self.quotas.wall_seconds if self.quotas else 0)
        timeout = httpx.Timeout(seconds, connect=_CONNECT_SECONDS).as_dict()
        url = str(self._url).rstrip("/") + target
        request = httpx.Request(
            method, url, headers=headers, content=content, extensions={"timeout": timeout}
        )
        if content and len(content) > _SLICE_BYTES:
            request.stream = _Slices(content)
        return request


class _Slices(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A body in pieces. Given it whole, httpcore copies all the rest after each partial write."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, len(self._content), _SLICE_BYTES):
            yield self._content[start : start + _SLICE_BYTES]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self:
            yield piece


class CellEvents:
    """Reads the answer to `Calls.run`: lines of output, then one line with the result."""

    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._outcome: Result | Exception | None = None

    def feed(self, chunk: bytes) -> list[Output]:
        """The pieces of output that this chunk completes."""
        self._unfinished += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._unfinished = self._unfinished.split(b"\n")
        pieces = []
        with _understood():
            for event in map(json.loads, filter(None, lines)):  # an empty line is a sign of life
                if "output" in event:
                    pieces.append(Output(event["output"]["text"], event["output"]["stream"]))
                elif "result" in event:
                    self._outcome = Result.from_dict(event["result"])
                elif "error" in event:
                    self._outcome = exception_for(event["error"])
        return pieces

    def result(self) -> Result:
        if isinstance(self._outcome, Result):
            return self._outcome
        raise self._outcome or SandboxError("the service's answer ended before the cell's result")


def field_of(response: httpx.Response, name: str) -> Any:
    with _understood():
        return response.json()[name]


@contextlib.contextmanager
def _understood() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError) as error:
        raise SandboxError("the answer is not one of safefetch serve: check the URL") from error


def _service_url(text: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL(str(text).strip())
        is_plain = not (url.userinfo or url.query or url.fragment)
        if url.scheme in ("http", "https") and url.host and is_plain:
            return url
    raise ValueError("the service's URL must look like http://127.0.0.1:8194, with no credentials")


def _file_target(name: Name) -> str:
    # In the query, since a path's dot segments and slashes are rewritten on the way.
    text = name if isinstance(name, str) else os.fspath(name).replace(os.sep, "/")
    return "/file?name=" + quote(text, safe="", errors="surrogateescape")


@functools.cache
def _default_context(scheme: str) -> ssl.SSLContext:
    """Loading certificates takes longer than starting a sandbox, so it is done once, if at all."""
    return (
        httpx.create_ssl_context() if scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    )
