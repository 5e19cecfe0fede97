"""The httpcore network backends: a `Wire` in the shape that httpcore calls, sync and async.

Each serves one connection to one origin. They extend httpcore's bare interfaces, so there is no
stock code to fall back on, and no Unix socket.
"""

from __future__ import annotations

import ssl
from typing import Any

import httpcore

from safefetch.client.wire import Wire
from safefetch.net.runtime import run_blocking


async def _write(wire: Wire, buffer: bytes, timeout: float | None) -> None:
    try:
        await wire.write(buffer, timeout)
    except OSError as error:
        # On this error alone, httpcore goes on to read what the server said before it closed.
        raise httpcore.WriteError from error


class GuardedBackend(httpcore.NetworkBackend, httpcore.NetworkStream):
    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *_: Any, **__: Any
    ) -> httpcore.NetworkStream:
        run_blocking(self._wire.connect(timeout))
        return self

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.NetworkStream:
        run_blocking(self._wire.start_tls(ssl_context, timeout))
        return self

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return run_blocking(self._wire.read(timeout))  # type: ignore[return-value]

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if buffer:
            run_blocking(_write(self._wire, buffer, timeout))

    def close(self) -> None:
        self._wire.close()

    def get_extra_info(self, info: str) -> Any:
        return self._wire.extra_info(info)


class AsyncGuardedBackend(httpcore.AsyncNetworkBackend, httpcore.AsyncNetworkStream):
    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    async def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *_: Any, **__: Any
    ) -> httpcore.AsyncNetworkStream:
        await self._wire.connect(timeout)
        return self

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.AsyncNetworkStream:
        await self._wire.start_tls(ssl_context, timeout)
        return self

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return await self._wire.read(timeout)  # type: ignore[return-value]

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if buffer:
            await _write(self._wire, buffer, timeout)

    async def aclose(self) -> None:
        self._wire.close()

    def get_extra_info(self, info: str) -> Any:
        return self._wire.extra_info(info)
