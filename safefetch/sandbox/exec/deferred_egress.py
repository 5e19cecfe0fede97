"""Loads the proxy behind a command that is already running, and not at all for a brief one."""

from __future__ import annotations

import contextlib
import importlib.util
import resource
import select
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from safefetch.decisions import OnDecision
from safefetch.errors import needs_extra
from safefetch.sandbox.network import Network, Sockets

if TYPE_CHECKING:
    from safefetch.sandbox.egress import Egress

_HEAD_START_MS = 50
_DELIVERY_SECONDS = 30
# A database session or an ssh connection may be silent for as long as its command runs.
_FOREVER_SECONDS = 10.0**9
_MAX_CONNECTIONS = 4096


class DeferredEgress:
    """An `Egress` for one command. Its first connections wait in the listeners' queues.

    Args:
        network: The command's network.
        on_decision: Called with each decision, on the proxy's thread.
        on_failure: Called with a message when an allowed host could not be reached.
        report_only: Let pass what only `allow_hosts` refuses.
        proxy: The URL of an upstream proxy.
        proxy_resolves: Send that proxy names.

    Raises:
        MissingExtra: If it could not be loaded later.
        ValueError: If the upstream proxy's settings are not valid.
    """

    def __init__(
        self,
        network: Network,
        on_decision: OnDecision,
        on_failure: Callable[[str], object],
        *,
        report_only: bool,
        proxy: str | None,
        proxy_resolves: bool,
    ) -> None:
        self._network, self._on_decision, self._on_failure = network, on_decision, on_failure
        self._report_only, self._proxy, self._proxy_resolves = report_only, proxy, proxy_resolves
        self._egress: Egress | None = None
        self._loader: threading.Thread | None = None
        self._is_serving = False
        self._starting = threading.Lock()
        if importlib.util.find_spec("dns") is None:
            with needs_extra("sandbox"):
                importlib.import_module("dns")
        if proxy is not None or proxy_resolves:  # so that a mistake in them runs nothing
            self._egress = self._load()

    def start(self, sockets: Sockets) -> None:
        self._sockets = sockets
        with contextlib.suppress(ValueError):  # the command has started, and keeps its own limit
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._loader = threading.Thread(target=self._serve, name="safefetch-loader", daemon=True)
        self._loader.start()

    def cpu_seconds(self) -> float:
        return self._egress.cpu_seconds() if self._egress and self._is_serving else 0.0

    def close(self) -> None:
        """Deliver what the command sent before it ended. If it sent nothing, do not wait."""
        if self._loader is None:
            return
        with self._starting:
            if not (self._is_serving or self._has_traffic(0)):
                return
        self._loader.join()
        if self._egress is not None:
            self._egress.close(_DELIVERY_SECONDS)

    def _serve(self) -> None:
        self._has_traffic(_HEAD_START_MS)
        try:
            egress = self._egress = self._egress or self._load()
            with self._starting:
                egress.start(self._sockets)
                self._is_serving = True
        except Exception as error:
            self._on_failure(f"the proxy did not start, so nothing can be reached: {error}")
            self._sockets.close()

    def _load(self) -> Egress:
        from safefetch.proxy import Access, Limits
        from safefetch.sandbox.egress import Egress

        access = Access(
            self._network.policy,
            report_only=self._report_only,
            proxy=self._proxy,
            proxy_resolves=self._proxy_resolves,
        )
        limits = Limits(
            max_connections=_MAX_CONNECTIONS,
            idle_seconds=_FOREVER_SECONDS,
            half_closed_seconds=Limits.idle_seconds,
        )
        return Egress(
            self._network,
            access,
            limits,
            on_decision=self._on_decision,
            on_failure=self._on_failure,
        )

    def _has_traffic(self, wait_ms: int) -> bool:
        poller = select.poll()
        for each in self._sockets.all():
            if each.fileno() != -1:
                poller.register(each, select.POLLIN)
        return bool(poller.poll(wait_ms))
