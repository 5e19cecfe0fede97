"""The proxy as a long-running command: its sockets, signals, reloads and drain."""

from __future__ import annotations

import asyncio
import logging
import re
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from safefetch.errors import PolicyError
from safefetch.proxy.config import Config
from safefetch.proxy.daemon.admin import Admin
from safefetch.proxy.daemon.worker import Worker, on_signal
from safefetch.proxy.daemon.workers import WorkerProcesses
from safefetch.proxy.server import BACKLOG
from safefetch.rules.text import printable

_ENDPOINT = re.compile(r"(?:(?:\[([^\]]+)\]|([^:\[\]/]+)):)?([0-9]{1,5})")


def listen_on(text: str) -> socket.socket:
    """`HOST:PORT`, `[IPV6]:PORT`, or a port alone for loopback."""
    parts = _ENDPOINT.fullmatch(text.strip())
    if parts is None or int(parts[3]) > 65535:
        raise ValueError(f"cannot listen on {text!r}: write HOST:PORT, as in 127.0.0.1:3128")
    host = parts[1] or parts[2] or "127.0.0.1"
    try:
        return socket.create_server(
            (host, int(parts[3])),
            family=socket.AF_INET6 if parts[1] else socket.AF_INET,
            backlog=BACKLOG,
            dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        raise OSError(f"cannot listen on {text}: {error.strerror or error}") from None


def _say(message: str) -> None:
    logging.getLogger(__name__).info("%s", printable(message))


def _take_every_descriptor() -> None:
    if sys.platform != "win32":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        for wanted in (hard, 10_240):  # macOS refuses its own hard limit
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                break


class Service:
    def __init__(
        self,
        load: Callable[[], Config],
        listener: socket.socket,
        admin_listener: socket.socket | None,
        workers: int,
        drain_seconds: float,
    ) -> None:
        self._load, self._listener, self._admin_listener = load, listener, admin_listener
        self._drain_seconds = drain_seconds
        _take_every_descriptor()
        self._config = config = self._checked_config(None)
        if config.access.named_only:
            raise PolicyError("[clients] is empty; define one, or remove it to serve unnamed ones")
        self._workers = (
            Worker(config) if workers == 1 else WorkerProcesses(config, workers, drain_seconds)
        )
        self._reloads = self._reload_failures = 0
        self._wants_reload, self._wants_stop = asyncio.Event(), asyncio.Event()
        self._stopping: asyncio.Task[None] | None = None

    async def run(self) -> None:
        on_signal("SIGHUP", self._wants_reload.set)
        on_signal("SIGTERM", self._on_stop_signal)
        on_signal("SIGINT", self._on_stop_signal)
        endpoint, admin = _endpoint(self._listener), None
        await self._workers.start(self._listener)
        if self._admin_listener is not None:
            serve = Admin(self.metrics, self._wants_stop.is_set).serve
            admin = await asyncio.start_server(serve, sock=self._admin_listener)
            _say(f"metrics and health on {_endpoint(self._admin_listener)}")
        _say(f"listening on {endpoint} {_summary(self._config)}")
        reloading = asyncio.create_task(self._reload_when_asked())
        await self._wants_stop.wait()
        reloading.cancel()
        _say(f"draining for up to {self._drain_seconds:g} s; signal again to stop now")
        self._stopping = asyncio.create_task(self._workers.stop(self._drain_seconds))
        with suppress(asyncio.CancelledError):
            await self._stopping
        if admin is not None:
            admin.close()

    async def metrics(self) -> dict[str, int]:
        return await self._workers.metrics() | {
            "safefetch_proxy_reloads_total": self._reloads,
            "safefetch_proxy_reload_failures_total": self._reload_failures,
        }

    def _on_stop_signal(self) -> None:
        if self._stopping is not None and not self._stopping.cancelling():
            self._stopping.cancel()
        self._wants_stop.set()

    def _checked_config(self, old: Config | None) -> Config:
        access, limits = self._load()
        access = access.replacing(old.access) if old else access
        access.check_listener(self._listener)
        return Config(access, limits.fitted())

    async def _reload_when_asked(self) -> None:
        while await self._wants_reload.wait():
            self._wants_reload.clear()
            try:
                # A long list takes a while to index, and clients should not wait for it.
                config = await asyncio.to_thread(self._checked_config, self._config)
                await self._workers.reload(config)
            except Exception as error:
                self._reload_failures += 1
                _say(f"reload failed, so the old policy stays: {error}")
            else:
                self._config, self._reloads = config, self._reloads + 1
                _say(f"reloaded {_summary(config)}")


def _endpoint(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _summary(config: Config) -> str:
    access, limits = config
    nobody = "none, so every request gets 407" if access.named_only else "unnamed"
    notes = [f"clients: {len(access.clients) or nobody}"]
    notes.append(f"max_connections: {limits.max_connections}")
    if any([client.report_only for client in access.clients] or [access.report_only]):
        notes.append("report mode: allow_hosts is not enforced")
    return f"({'; '.join(notes)})"
