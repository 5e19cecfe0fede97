"""The service as an ASGI application: the token check, then the way to each handler."""

from __future__ import annotations

import contextlib
import hmac

from starlette.types import Receive, Scope, Send

from safefetch.sandbox.remote_protocol import SANDBOXES, Code, Failure
from safefetch.server.api import Api, no_such_request
from safefetch.server.call import Call
from safefetch.server.listener import Listener
from safefetch.server.log import AuditLog
from safefetch.server.mcp_http import SESSION_HEADER, McpEndpoint
from safefetch.server.pool import SandboxPool
from safefetch.server.replicas import Replicas

_TEXT = "text/plain; version=0.0.4; charset=utf-8"
# Closing the connection lets a load balancer give the client's next try to another replica.
_TRY_ELSEWHERE = {"retry_after": "1", "connection": "close"}
_FAILURE_HEADERS = {
    Code.UNAUTHORIZED: {"www_authenticate": "Bearer"},
    Code.BODY_TIMEOUT: {"connection": "close"},
    Code.FULL: _TRY_ELSEWHERE,
    Code.DRAINING: _TRY_ELSEWHERE,
}


class App:
    """Only /healthz and /metrics are open to a caller without the token, and hold only counts."""

    def __init__(
        self,
        token: str,
        listener: Listener,
        pool: SandboxPool,
        replicas: Replicas,
        mcp: McpEndpoint,
        log: AuditLog,
    ) -> None:
        self.requests_in_progress = 0
        self._token, self._listener = token.encode(), listener
        self._pool, self._replicas, self._mcp, self._log = pool, replicas, mcp, log
        self._api = Api(pool)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call(scope, receive, send)
        with contextlib.closing(call), call.until_client_leaves():
            try:
                await self._answer(call)
            except (Failure, OSError, ValueError) as error:
                failure = Failure.of(error)
                self._pool.metrics.add("failures_total", code=failure.code)
                if not call.has_answered:  # or else the connection is cut, which the client sees
                    headers = _FAILURE_HEADERS.get(failure.code, {})
                    await call.answer_json(failure.to_dict(), failure.status, **headers)

    async def _answer(self, call: Call) -> None:
        method, path = call.request.method, call.request.scope["path"].rstrip("/")
        if method in ("GET", "HEAD") and path == "/healthz":
            text, status = (b"draining\n", 503) if self._pool.draining else (b"ok\n", 200)
            return await call.answer(text, _TEXT, status)
        if method in ("GET", "HEAD") and path == "/metrics":
            return await call.answer(self._metrics().encode(), _TEXT)
        self._check_token(call)
        self.requests_in_progress += 1
        try:
            if path == "/mcp":
                return await self._answer_mcp(call)
            if (method, path) == ("POST", SANDBOXES):
                return await self._api.open(call)
            if not path.startswith(f"{SANDBOXES}/"):
                raise no_such_request()
            id, _, rest = path.removeprefix(f"{SANDBOXES}/").partition("/")
            if holder := self._replicas.holder_of(id):
                return await self._forward(call, holder)
            return await self._api.about_sandbox(call, id, rest)
        finally:
            self.requests_in_progress -= 1

    def _check_token(self, call: Call) -> None:
        scheme, _, token = call.request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(token.strip().encode("latin-1"), self._token)
        if scheme.lower() != "bearer" or not is_right:
            why = "the token is wrong or missing: send the header 'Authorization: Bearer TOKEN'"
            raise Failure(Code.UNAUTHORIZED, why)
        self._listener.forget((call.request.scope["client"], call.request.scope["server"]))

    async def _forward(self, call: Call, holder: str) -> None:
        self._pool.metrics.add("forwarded_total")
        await self._replicas.forward(call, holder)

    async def _answer_mcp(self, call: Call) -> None:
        """Protocol versions before 2026 have sessions, whose ids are routed as sandboxes' are."""
        if call.request.method == "GET":
            # The server sends nothing unasked, and an open stream would hold up a drain.
            return await call.answer(b"", _TEXT, 405, allow="POST, DELETE")
        session = call.request.headers.get(SESSION_HEADER, "")
        if holder := self._replicas.holder_of(session):
            try:
                return await self._forward(call, holder)
            except Failure as failure:
                if failure.code is not Code.REPLICA_UNREACHABLE:
                    raise
                # Told by a 404 that its session has ended, a client starts another.
                raise Failure(Code.EXPIRED, "this MCP session has ended: start another") from None
        return await self._mcp.answer(call)

    def _metrics(self) -> str:
        return self._pool.metrics.render(
            {
                "sandboxes": self._pool.in_use,
                "sandboxes_max": self._pool.settings.max_sandboxes,
                "sandboxes_warm": self._pool.warm,
                "log_lines_dropped_total": self._log.dropped,
            }
        )
