"""`Proxy`: the egress proxy inside an asyncio application, and the sockets that it accepts on."""

from __future__ import annotations

import asyncio
import errno
import json
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any

from safefetch.decisions import OnDecision, logger
from safefetch.errors import PolicyError
from safefetch.proxy.access import Access, is_on_loopback
from safefetch.proxy.channel import reset_on_close
from safefetch.proxy.checks import Authenticator
from safefetch.proxy.connection import ProxyConnection, ProxyState
from safefetch.proxy.decision_log import DecisionLog, Entry
from safefetch.proxy.limits import Limits
from safefetch.proxy.poller import READ, BestPoller, Poller
from safefetch.rules.policy import Policy
from safefetch.settings import Resolver

Destination = Callable[[str, int], str | None]

BACKLOG = 4096
_ACCEPTS_PER_TURN = 16  # the rest wait, so that other workers get their share
_REST_SECONDS = 0.2
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Proxy:
    """A forward proxy that enforces a `Policy`, or an `Access` with one for each client.

    It belongs to the event loop that starts it, and is not thread-safe. `local_proxy` runs one
    on a thread of its own.

    Args:
        policy: Where requests may go. The default is any public host.
        resolver: A function from a host name to its addresses, in place of the system's.
        on_decision: Called on the loop with each `Decision`. If it raises, the request fails.
        limits: What clients may cost the proxy.
        log: Called with the values of each line of the decision log.

    Raises:
        TypeError: If `policy` is neither a `Policy` nor an `Access`.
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
        policy = Access() if policy is None else policy
        self._resolver, self._token = resolver, object()
        self._shared = ProxyState(DecisionLog(on_decision, log))
        self._configure(
            policy if isinstance(policy, Access) else Access(policy), limits or Limits()
        )
        self._listeners: list[_Listener] = []
        self._poller: Poller | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._accepted = 0

    async def start(self, listener: socket.socket, destination: Destination | None = None) -> None:
        """Accept on a bound socket, which the proxy now owns. It may be given several.

        Args:
            listener: The socket.
            destination: For callers that know nothing of a proxy. It is given the local address
                and port of each connection, and returns the host that they stand for, or None to
                reset it. The connection is then checked as a tunnel to that host and port.

        Raises:
            PolicyError: If the socket would make the proxy an open relay by accident.
            RuntimeError: If the proxy is closed, or the loop cannot watch sockets.
        """
        try:
            if self._shared.is_draining:
                raise RuntimeError("the proxy has been closed")
            if destination is None:
                self._access.check_listener(listener)
            self._poller = self._poller or BestPoller()
            self._listeners.append(_Listener(listener, destination, self._poller, self._accept))
        except BaseException as error:
            listener.close()
            if isinstance(error, NotImplementedError):
                raise RuntimeError(
                    "this event loop, like Windows' default one, cannot watch sockets: run the "
                    "proxy on an asyncio.SelectorEventLoop, or use local_proxy()"
                ) from None
            raise

    def reload(self, policy: Policy | Access, limits: Limits | None = None) -> None:
        """Apply a new policy at once. Open connections that it would refuse are closed.

        A proxy that has demanded credentials goes on demanding them, even with no client left.

        Args:
            policy: A `Policy` replaces the policy, and keeps the upstream proxy. An `Access`
                replaces every setting.
            limits: New limits, if they are to change.

        Raises:
            PolicyError: If a `Policy` is given to a proxy with named clients, or an `Access` leaves
                the upstream proxy out. Nothing has then changed.
        """
        old: Access = self._access
        if not isinstance(policy, Access):
            if old.needs_credentials:
                raise PolicyError("each named client has its own policy, so reload with an Access")
            policy = replace(old, policy=policy, report_only=False)
        access = policy.replacing(old)
        for listener in self._listeners:
            if listener.destination is None:
                access.check_listener(listener.socket)
        self._configure(access, limits or self._shared.limits)
        for connection in list(self._shared.slots.clients):
            connection.review()

    async def aclose(self, grace_seconds: float = 0, *, clients_have_gone: bool = False) -> None:
        """Stop accepting, let what is in progress finish for a time, and close the rest.

        Args:
            grace_seconds: The longest that open connections may go on.
            clients_have_gone: Send on what clients wrote before they closed, but await no reply.
        """
        shared, deadline = self._shared, monotonic() + grace_seconds
        connections, shared.is_draining = shared.slots.clients, True
        try:
            while self._listeners:
                self._listeners.pop().close(serves_backlog=grace_seconds > 0)
            while connections and (left := deadline - monotonic()) > 0:
                for connection in list(connections):
                    connection.drain(clients_have_gone)
                await asyncio.sleep(min(left, 0.002 + len(connections) / 10_000))
        finally:
            for connection in list(connections):
                connection.abort()
            for resource in (shared.splicer, self._poller):
                if resource is not None:
                    resource.close()
            if self._timer is not None:
                self._timer.cancel()
        await asyncio.sleep(0)  # async resolvers learn that they were cancelled

    @property
    def bytes_relayed(self) -> int:
        """What has been counted against `Limits.max_total_bytes`."""
        return self._shared.bytes_up + self._shared.bytes_down

    def metrics(self) -> dict[str, int]:
        """The current value of each Prometheus series."""
        shared = self._shared
        series = {
            "safefetch_proxy_connections": len(shared.slots.clients),
            "safefetch_proxy_connections_total": self._accepted,
            'safefetch_proxy_bytes_total{direction="up"}': shared.bytes_up,
            'safefetch_proxy_bytes_total{direction="down"}': shared.bytes_down,
        }
        for (decision, reason, client), count in shared.log.counts.items():
            labels = f'client="{client or ""}",decision="{decision}",reason={json.dumps(reason)}'
            series[f"safefetch_proxy_decisions_total{{{labels}}}"] = count
        return series

    def _configure(self, access: Access, limits: Limits) -> None:
        authenticator = Authenticator(access, self._resolver, self._token)
        self._shared.configure(authenticator, limits, access.is_shared)
        self._access = access

    def _accept(self, sock: socket.socket, peer: str, first: bytes) -> None:
        assert self._poller is not None
        self._accepted += 1
        # Its request has often arrived already, and then it is never taken for silent.
        ProxyConnection(sock, peer, self._shared, self._poller, first).client.on_ready(READ)
        if self._timer is None:
            self._timer = self._poller.loop.call_later(self._shared.limits.tick_seconds, self._tick)

    def _tick(self) -> None:
        connections, now = list(self._shared.slots.clients), monotonic()
        loop, seconds = asyncio.get_running_loop(), self._shared.limits.tick_seconds
        self._timer = loop.call_later(seconds, self._tick) if connections else None
        for connection in connections:
            connection.check_time(now)


class _Listener:
    def __init__(
        self,
        sock: socket.socket,
        destination: Destination | None,
        poller: Poller,
        accept: Callable[[socket.socket, str, bytes], None],
    ) -> None:
        self.socket, self.destination = sock, destination
        self._poller, self._accept = poller, accept
        self.descriptor, self.watching = sock.fileno(), 0
        self._family = sock.family
        self._is_tcp = sock.family in (socket.AF_INET, socket.AF_INET6)
        self._resting: asyncio.TimerHandle | None = None
        sock.setblocking(False)
        if self._is_tcp:  # accepted sockets inherit it
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if sys.platform == "linux" and is_on_loopback(sock):
                # Nothing congests there, and BBR's pacing timers would cost more than the copying.
                with suppress(OSError):
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        sock.listen(BACKLOG)
        poller.watch(self, READ)

    def on_ready(self, events: int, most: int = _ACCEPTS_PER_TURN) -> None:
        try:
            for _ in range(most):
                self._accept_one()
        except (BlockingIOError, ConnectionError):
            pass
        except Exception as error:
            if getattr(error, "errno", None) not in _OUT_OF_RESOURCES:
                logger.error("The proxy failed to accept a connection", exc_info=error)
            # Rest, since the socket stays readable. Clients wait in its backlog meanwhile.
            poller = self._poller
            poller.watch(self, 0)
            self._resting = poller.loop.call_later(_REST_SECONDS, poller.watch, self, READ)

    def close(self, serves_backlog: bool) -> None:
        if serves_backlog and self.watching:
            self.on_ready(READ, BACKLOG)
        if self._resting is not None:
            self._resting.cancel()
        self._poller.watch(self, 0)
        self.socket.close()

    def _accept_one(self) -> None:
        # accept() wraps the socket in a Python class, which takes a twentieth of a whole tunnel.
        descriptor, peer = self.socket._accept()  # type: ignore[attr-defined]
        sock: Any = socket.SocketType(self._family, socket.SOCK_STREAM, 0, descriptor)
        sock.setblocking(False)
        first = b""
        if self.destination is not None:
            address, port = sock.getsockname()[:2]
            if (host := self.destination(address, port)) is None:
                reset_on_close(sock)
                sock.close()
                return
            first = f"CONNECT {host}:{port} HTTP/1.1\r\n\r\n".encode()
        self._accept(sock, peer[0] if self._is_tcp else "local", first)
