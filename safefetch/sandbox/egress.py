"""A sandbox's own proxy. It accepts inside the sandbox's network and connects from ours."""

from __future__ import annotations

import asyncio
import inspect
import socket
import threading
import time
from concurrent.futures import Future
from math import inf

from safefetch import Decision, Policy
from safefetch.net.resolver import Resolver, resolve, system_resolver
from safefetch.net.runtimes import current_async_runtime
from safefetch.proxy import Access, Limits, Proxy
from safefetch.sandbox.settings import Settings
from safefetch.sandbox.traffic import Traffic

PORT = 3128
ENVIRONMENT = dict.fromkeys(
    ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{PORT}"
)
# The proxy's connections are the application's descriptors and memory, outside the cgroup.
DEFAULT_LIMITS = Limits(max_connections=128, max_total_bytes=1 << 30)
MAX_LOOKUPS = 16
_STOP_SECONDS = 10


def _rationed(resolver: Resolver) -> Resolver:
    """Keep a sandbox from filling the lookup threads, which the whole application shares."""
    if inspect.iscoroutinefunction(resolver) or not callable(resolver):
        return resolver  # the first takes no thread, and the proxy names the fault of the second
    slots = asyncio.Semaphore(MAX_LOOKUPS)

    async def look_up(host: str) -> list[str]:
        await slots.acquire()
        # The slot is held for as long as the thread is, even once the client has hung up.
        lookup = asyncio.create_task(resolve(resolver, host, current_async_runtime(), inf))
        lookup.add_done_callback(lambda _: slots.release())
        return await asyncio.shield(lookup)

    return look_up


class Egress:
    """It has a thread of its own, so that it serves whatever the application is doing."""

    def __init__(self, policy: Policy, settings: Settings) -> None:
        access = Access(policy, proxy=settings.proxy, proxy_resolves=settings.proxy_resolves)
        limits = settings.proxy_limits or DEFAULT_LIMITS
        resolver = _rationed(settings.resolver or system_resolver)
        self._proxy = Proxy(access, resolver, self._record, limits)
        self._on_decision = settings.on_decision
        self._traffic = Traffic()
        self._traffic_lock = threading.Lock()
        self._started: Future[None] = Future()
        self._stop: Future[None] = Future()
        self._thread: threading.Thread | None = None

    def start(self, listener: socket.socket) -> None:
        thread = threading.Thread(
            target=self._run, args=[listener], name="safefetch-egress", daemon=True
        )
        thread.start()
        self._thread = thread
        self._started.result()

    def take_traffic(self) -> Traffic:
        """What was decided since the last call."""
        with self._traffic_lock:
            taken, self._traffic = self._traffic, Traffic()
        return taken

    def cpu_seconds(self) -> float:
        """What the proxy's thread has used, all of it on the sandbox's behalf."""
        return time.clock_gettime(self._clock)

    def is_calling(self) -> bool:
        """Whether this is the proxy's thread, on which `on_decision` is called."""
        return self._thread is threading.current_thread()

    def close(self) -> None:
        self._stop.set_result(None)
        if self._thread is not None and not self.is_calling():
            self._thread.join(_STOP_SECONDS)

    def _run(self, listener: socket.socket) -> None:
        try:
            asyncio.run(self._serve(listener))
        except BaseException as error:
            if self._started.done():
                raise
            self._started.set_exception(error)

    async def _serve(self, listener: socket.socket) -> None:
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        await self._proxy.start(listener)
        self._started.set_result(None)
        await asyncio.wrap_future(self._stop)
        await self._proxy.aclose()

    def _record(self, decision: Decision) -> None:
        with self._traffic_lock:
            self._traffic.add(decision)
        if self._on_decision is not None:
            self._on_decision(decision)
