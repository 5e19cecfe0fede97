"""Passing a request to the replica that holds its sandbox or MCP session.

Any replica can be asked anything, so the load balancer needs no affinity and the replicas share
no store: an id says which of them holds it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping

import httpx

from safefetch.sandbox import Result, SandboxError
from safefetch.sandbox.remote_async import AsyncRemoteSandbox
from safefetch.sandbox.remote_protocol import Code, Failure
from safefetch.server.call import Call
from safefetch.server.ids import Ids

PLACEHOLDER = "{replica}"
_FORWARDED = "safefetch-forwarded"
_CONNECT_SECONDS = 5
_NOT_PASSED_ON = {"connection", "date", "expect", "host", "keep-alive", "transfer-encoding"}


class Replicas:
    """The other replicas, found by putting a number into `url_template`. None means no others."""

    def __init__(self, ids: Ids, token: str, url_template: str | None, max_body_bytes: int) -> None:
        self._ids, self._token, self._template = ids, token, url_template
        self._max_body_bytes = max_body_bytes
        if url_template is not None:
            if PLACEHOLDER not in url_template:
                raise ValueError(f"--replica-url must hold {PLACEHOLDER}, where the number goes")
            AsyncRemoteSandbox(self._url(ids.replica), token=token)  # which checks the URL
        # No read timeout: the client has one, and its leaving cancels the request.
        self._http = httpx.AsyncClient(
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=32),
            verify=httpx.create_ssl_context(),
            trust_env=False,
        )

    def holder_of(self, id: str) -> str | None:
        """The URL of the replica that holds `id`, if that is another one."""
        parsed = self._ids.parse(id)
        if parsed is None or parsed.replica == self._ids.replica or self._template is None:
            return None
        return self._url(parsed.replica)

    async def run_cell(self, holder: str, id: str, code: str, files: Mapping[str, str]) -> Result:
        """Save `files` and run a cell in another replica's sandbox. Cancelling interrupts it."""
        box = AsyncRemoteSandbox(holder, token=self._token, id=id)
        try:
            for name, text in files.items():
                await box.write_file(name, text)
            return await box.run(code)
        except SandboxError as error:
            if isinstance(error.__cause__, httpx.RequestError):
                raise _unreachable() from None  # the error names the replica's address
            raise
        finally:
            await box.detach()

    async def close_sandbox(self, holder: str, id: str) -> None:
        await AsyncRemoteSandbox(holder, token=self._token, id=id).aclose()

    async def forward(self, call: Call, holder: str) -> None:
        """Relay the request and its answer, each as it comes."""
        request = call.request
        if _FORWARDED in request.headers:
            raise Failure(Code.REPLICA_UNREACHABLE, "--replica-url leads to the wrong replica")
        body = call.chunks(self._max_body_bytes, "the limit for any request")
        query = request.scope["query_string"]
        target = request.scope["raw_path"] + (b"?" + query if query else b"")
        passed_on = self._http.build_request(
            request.method,
            holder + target.decode("ascii"),
            headers=[*_passed_on(request.headers.raw), (_FORWARDED.encode(), b"1")],
            content=body,
        )
        try:
            response = await self._http.send(passed_on, stream=True)
            async with contextlib.aclosing(response):
                headers = _passed_on(response.headers.raw)
                await call.begin(response.status_code, {n.decode(): v.decode() for n, v in headers})
                async for chunk in response.aiter_raw():
                    await call.write(chunk)
                await call.write(b"", last=True)
        except httpx.RequestError:
            raise _unreachable() from None

    async def aclose(self) -> None:
        await self._http.aclose()

    def _url(self, replica: int) -> str:
        return (self._template or "").strip().rstrip("/").replace(PLACEHOLDER, str(replica))


def _unreachable() -> Failure:
    return Failure(
        Code.REPLICA_UNREACHABLE,
        "the replica that holds this sandbox does not answer. If it has stopped, the sandbox's "
        "state and files are gone: start a new one",
    )


def _passed_on(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    lowered = ((name.lower(), value) for name, value in headers)
    return [(name, value) for name, value in lowered if name.decode() not in _NOT_PASSED_ON]
