"""`safefetch serve` as a process: putting its parts together, its socket, and its signals."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import signal
import socket
import ssl
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from safefetch.reader.document import PAGE_CHARS
from safefetch.server.app import App
from safefetch.server.call import MAX_JSON_BYTES
from safefetch.server.ids import Ids
from safefetch.server.listener import Listener, share_descriptors
from safefetch.server.log import AuditLog, say
from safefetch.server.mcp import build_server
from safefetch.server.mcp_http import McpEndpoint
from safefetch.server.pool import PoolSettings, SandboxPool
from safefetch.server.python_tool import add_tool_for_many_users
from safefetch.server.replicas import Replicas

# Longer than load balancers and clients keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 75
_FIRST_REQUEST_SECONDS = 30
_LAST_ANSWER_SECONDS = 3
_DRAIN_POLL_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class ServiceSettings:
    """All that the command line decides. `reader` holds the options of the `fetch` tool."""

    token: str = dataclasses.field(repr=False)
    pool: PoolSettings
    reader: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    page_chars: int = PAGE_CHARS
    replica: int = 0
    replica_url: str | None = None
    drain_seconds: float = 0
    drain_idle_seconds: float = 0
    tls_cert: Path | None = None
    tls_key: Path | None = None


async def serve(listening: socket.socket, settings: ServiceSettings) -> None:
    """Serve until SIGTERM or SIGINT, then drain. A second signal cuts the drain short."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    _check_certificate(settings)
    fitted, max_strangers = share_descriptors(settings.pool)
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(Listener(listening, max_strangers))
        app, pool = await _assemble(stack, listener, dataclasses.replace(settings, pool=fitted))
        server = _HttpServer(_http_config(app, settings))
        serving = asyncio.create_task(server.serve([listener]))
        host, port = listener.getsockname()[:2]
        scheme, shown = (
            "https" if settings.tls_cert else "http",
            f"[{host}]" if ":" in host else host,
        )
        say(f"listening on {scheme}://{shown}:{port}")

        signalled = asyncio.create_task(signals.get())
        await asyncio.wait([serving, signalled], return_when=asyncio.FIRST_COMPLETED)
        say("draining")
        # The listener stays open, since users and other replicas still come for their sandboxes.
        pool.drain(settings.drain_idle_seconds)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(settings.drain_seconds):
                while (pool.in_use or app.requests_in_progress) and signals.empty():
                    await asyncio.sleep(_DRAIN_POLL_SECONDS)
        await pool.end_all()  # first, so that a cell which is killed still gets its result out
        server.should_exit = True
        await serving


async def _assemble(
    stack: contextlib.AsyncExitStack, listener: Listener, settings: ServiceSettings
) -> tuple[App, SandboxPool]:
    log = stack.enter_context(contextlib.closing(AuditLog(sys.stdout.fileno())))
    ids = Ids(settings.token, settings.replica)
    max_body_bytes = max(MAX_JSON_BYTES, settings.pool.quotas.disk_bytes)
    replicas = Replicas(ids, settings.token, settings.replica_url, max_body_bytes)
    stack.push_async_callback(replicas.aclose)
    options = {**settings.pool.options, "on_audit": log.add_cell}
    pool = SandboxPool(dataclasses.replace(settings.pool, options=options), ids)

    mcp = build_server(settings.page_chars, **{**settings.reader, "on_decision": log.add_fetch})
    add_tool_for_many_users(mcp, pool, replicas, settings.page_chars)
    endpoint = McpEndpoint(mcp, ids, settings.pool.idle_seconds)
    await stack.enter_async_context(pool.running())
    await stack.enter_async_context(endpoint.running())
    return App(settings.token, listener, pool, replicas, endpoint, log), pool


def _check_certificate(settings: ServiceSettings) -> None:
    """uvicorn would find a bad one only after we have said that we listen."""
    if settings.tls_cert is not None:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except OSError as error:
            raise ValueError(f"cannot use --tls-cert and --tls-key: {error}") from None


def _http_config(app: App, settings: ServiceSettings) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # a path holds its sandbox's id, which is a secret
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_LAST_ANSWER_SECONDS,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handlers would close the listener at once, with no drain."""
        yield


class _Connection(H11Protocol):
    """uvicorn waits for ever for a request's head, so a silent connection would never end."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.call_later(_FIRST_REQUEST_SECONDS, self._close_unless_busy)

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._deadline = self.loop.call_later(_KEEP_ALIVE_SECONDS, self._close_unless_busy)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def _close_unless_busy(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
