"""A sandbox's own proxy and name server. They accept inside its network and connect from ours."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from safefetch.decisions import Decision, OnDecision, logger, report_refusal
from safefetch.errors import Blocked
from safefetch.proxy import Access, Limits, Proxy
from safefetch.proxy.decision_log import FIELDS, Entry
from safefetch.proxy.local import ProxyThread
from safefetch.rules.policy import Policy
from safefetch.sandbox.name_server import NameServer
from safefetch.sandbox.network import Network, Sockets
from safefetch.sandbox.traffic import Traffic
from safefetch.settings import Resolver

if TYPE_CHECKING:
    from safefetch.sandbox.settings import SandboxSettings

# The proxy's connections are the application's descriptors and memory, outside the cgroup.
DEFAULT_LIMITS = Limits(max_connections=128, max_total_bytes=1 << 30)


class Egress:
    """Serves one network from a thread of its own, whatever the application is doing.

    Args:
        network: The network, and through it what each placeholder stands for.
        access: Its policy, and the upstream proxy if there is one.
        limits: What it may cost the proxy.
        resolver: A function from a host name to its addresses, in place of the system's.
        on_decision: Called on that thread with each decision, a refused lookup included.
        on_failure: Called there with a message when an allowed host cannot be reached.
    """

    def __init__(
        self,
        network: Network,
        access: Access,
        limits: Limits,
        *,
        resolver: Resolver | None = None,
        on_decision: OnDecision | None = None,
        on_failure: Callable[[str], object] | None = None,
    ) -> None:
        self.network = network
        self._on_decision, self._on_failure = on_decision, on_failure
        log = None if on_failure is None else self._report_failure
        self._thread = ProxyThread(Proxy(access, resolver, self._record, limits, log=log))
        resolved = (
            replace(access.policy, allow_hosts=["*"]) if access.report_only else access.policy
        )
        self._name_server = NameServer(network, resolved, self._refuse_lookup)
        self._traffic = Traffic()
        self._traffic_lock = threading.Lock()

    def start(self, sockets: Sockets) -> None:
        """Serve these sockets, and close them in the end. `close` must follow, even on an error."""
        try:
            self._thread.start()
        except BaseException:
            sockets.close()
            raise
        self._thread.call(self._serve(sockets))

    def take_traffic(self) -> Traffic:
        """What was decided since the last call."""
        with self._traffic_lock:
            taken, self._traffic = self._traffic, Traffic()
        return taken

    def cpu_seconds(self) -> float:
        """What the thread has used, all of it on the sandbox's behalf."""
        return time.clock_gettime(self._clock)

    def is_calling(self) -> bool:
        """Whether this is the thread on which `on_decision` is called."""
        return self._thread is threading.current_thread()

    def close(self, grace_seconds: float = 0) -> None:
        """For `grace_seconds` at most, go on sending what the sandbox wrote before it ended."""
        self._thread.close(grace_seconds)

    async def _serve(self, sockets: Sockets) -> None:
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._lookups = asyncio.create_task(self._answer_lookups(sockets))
        proxy = self._thread.proxy
        await proxy.start(sockets.proxy)
        for listener in sockets.direct:
            await proxy.start(listener, destination=self._destination)

    async def _answer_lookups(self, sockets: Sockets) -> None:
        """Until the thread ends, which cancels it after the proxy has closed."""
        loop = asyncio.get_running_loop()
        sockets.dns.setblocking(False)
        try:
            loop.add_reader(sockets.dns, self._name_server.answer, sockets.dns)
            await loop.create_future()
        finally:
            loop.remove_reader(sockets.dns)
            sockets.close()

    def _destination(self, address: str, port: int) -> str | None:
        host = self.network.host_at(address, port)
        return f"[{host}]" if host and ":" in host else host

    def _refuse_lookup(self, refusal: Blocked) -> None:
        try:
            report_refusal(self._record, refusal)
        except Exception:
            logger.exception("on_decision failed")

    def _record(self, decision: Decision) -> None:
        with self._traffic_lock:
            self._traffic.add(decision)
        if self._on_decision is not None:
            self._on_decision(decision)

    def _report_failure(self, entry: Entry) -> None:
        fields = dict(zip(FIELDS, entry, strict=True))
        if fields["decision"] == "error" and self._on_failure is not None:
            self._on_failure(str(fields["message"]))


def egress_for(policy: Policy, settings: SandboxSettings) -> Egress:
    """The egress of a `Sandbox`."""
    return Egress(
        Network(policy),
        Access(policy, proxy=settings.proxy, proxy_resolves=settings.proxy_resolves),
        settings.proxy_limits or DEFAULT_LIMITS,
        resolver=settings.resolver,
        on_decision=settings.on_decision,
    )
