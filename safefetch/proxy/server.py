"""`Proxy`: the egress proxy inside an asyncio application."""

from __future__ import annotations

import asyncio
import json
import socket
from collections.abc import Callable
from contextlib import suppress

from safefetch.decisions import OnDecision
from safefetch.net.resolver import Resolver
from safefetch.proxy.access import Access
from safefetch.proxy.gate import Gates
from safefetch.proxy.hub import Hub
from safefetch.proxy.journal import Entry, Journal
from safefetch.proxy.limits import Limits
from safefetch.proxy.listener import Listener
from safefetch.rules.policy import Policy


class Proxy:
    """A forward proxy that enforces a `Policy`, or an `Access` with one for each client.

    It belongs to the event loop that starts it, and is not thread-safe.
    """

    def __init__(
        self,
        policy: Policy | Access | None = None,
        resolver: Resolver | None = None,
        on_decision: OnDecision | None = None,
        limits: Limits | None = None,
        *,
        log: Callable[[Entry], object] | None = None,
    ) -> None:
        self._access = _as_access(policy)
        self._resolver = resolver
        self._listeners: list[Listener] = []
        gates = Gates(self._access, resolver)
        self._hub = Hub(gates, limits or Limits(), Journal(on_decision, log))

    async def start(self, listener: socket.socket) -> None:
        """Accept on a bound socket, which the proxy now owns. It may be given several."""
        try:
            if self._hub.is_draining:
                raise RuntimeError("the proxy has been closed")
            self._access.check_listener(listener)
            self._listeners.append(Listener(listener, self._hub))
        except BaseException:
            listener.close()
            raise

    def reload(self, policy: Policy | Access, limits: Limits | None = None) -> None:
        """Apply a new policy at once. Open connections that it would refuse are closed."""
        access, hub = _as_access(policy), self._hub
        for listener in self._listeners:
            access.check_listener(listener.socket)
        hub.gates, self._access = Gates(access, self._resolver), access
        hub.limits = limits or hub.limits
        for connection in list(hub.connections):
            connection.review()

    async def aclose(self, grace_seconds: float = 0) -> None:
        """Stop accepting, let what is in progress finish for a time, and close the rest."""
        hub = self._hub
        hub.is_draining = True
        while self._listeners:
            self._listeners.pop().close()
        try:
            if grace_seconds > 0 and hub.connections:
                for connection in list(hub.connections):
                    connection.drain()
                with suppress(TimeoutError):
                    await asyncio.wait_for(hub.emptied.wait(), grace_seconds)
        finally:
            hub.close()
        if hub.tasks:
            await asyncio.wait(hub.tasks)

    @property
    def bytes_relayed(self) -> int:
        """What has been counted against `Limits.max_total_bytes`."""
        return self._hub.bytes_up + self._hub.bytes_down

    def metrics(self) -> dict[str, int]:
        """The current value of each Prometheus series."""
        hub = self._hub
        series = {
            "safefetch_proxy_connections": len(hub.connections),
            "safefetch_proxy_connections_total": hub.accepted,
            'safefetch_proxy_bytes_total{direction="up"}': hub.bytes_up,
            'safefetch_proxy_bytes_total{direction="down"}': hub.bytes_down,
        }
        for (decision, reason, client), count in hub.journal.counts.items():
            labels = f'client="{client or ""}",decision="{decision}",reason={json.dumps(reason)}'
            series[f"safefetch_proxy_decisions_total{{{labels}}}"] = count
        return series


def _as_access(policy: Policy | Access | None) -> Access:
    if isinstance(policy, Access):
        return policy
    return Access() if policy is None else Access(policy)
