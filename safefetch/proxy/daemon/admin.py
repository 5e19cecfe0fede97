"""`/metrics` and `/healthz`, on a port of their own."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

_REQUEST_SECONDS = 5.0
_MAX_CONNECTIONS = 64
_HELP = {
    "bytes_total": "Bytes received from clients (up) and from servers (down).",
    "connections": "Client connections open now.",
    "connections_total": "Client connections accepted.",
    "decisions_total": "Lines of the decision log, by client, decision and reason.",
    "log_lines_dropped_total": "Log lines lost because standard output did not take them.",
    "reload_failures_total": "Reloads that were rejected, leaving the old policy in force.",
    "reloads_total": "Reloads that took effect.",
    "workers": "Worker processes that answered.",
}


def render_metrics(series: Mapping[str, int]) -> str:
    """Prometheus's text format."""
    lines = []
    for suffix, summary in _HELP.items():
        name = f"safefetch_proxy_{suffix}"
        kind = "counter" if name.endswith("_total") else "gauge"
        lines += [f"# HELP {name} {summary}", f"# TYPE {name} {kind}"]
        lines += [f"{key} {series[key]}" for key in sorted(series) if key.partition("{")[0] == name]
    return "\n".join(lines) + "\n"


class Admin:
    def __init__(
        self, metrics: Callable[[], Awaitable[Mapping[str, int]]], is_stopping: Callable[[], bool]
    ) -> None:
        self._metrics, self._is_stopping = metrics, is_stopping
        self._open: dict[asyncio.StreamWriter, None] = {}

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._open) >= _MAX_CONNECTIONS:  # idle connections must not fail a health check
            oldest = next(iter(self._open))
            del self._open[oldest]
            oldest.close()
        self._open[writer] = None
        try:
            with suppress(OSError, EOFError, asyncio.LimitOverrunError, asyncio.CancelledError):
                async with asyncio.timeout(_REQUEST_SECONDS):
                    response = await self._respond(await reader.readuntil(b"\r\n\r\n"))
                    if not writer.is_closing():
                        writer.write(response)
        finally:
            self._open.pop(writer, None)
            writer.close()

    async def _respond(self, request: bytes) -> bytes:
        method, _, rest = request.partition(b" ")
        path = rest.partition(b" ")[0].partition(b"?")[0]
        if path == b"/metrics":
            status, body = "200 OK", render_metrics(await self._metrics())
        elif path != b"/healthz":
            status, body = "404 Not Found", "Try /metrics or /healthz.\n"
        elif not self._is_stopping() and (await self._metrics())["safefetch_proxy_workers"]:
            status, body = "200 OK", "ok\n"
        else:
            status, body = "503 Service Unavailable", "not serving\n"
        head = (
            f"HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        return (head if method == b"HEAD" else head + body).encode()
