"""The sandboxes of a service: a few kept started, and the rest each lent to one user.

A sandbox is never given out twice. Whatever ends a lease (its user, idleness or the service
stopping) destroys its sandbox, and only then is its place free.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
from collections import deque
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from safefetch import Policy
from safefetch.sandbox import Quotas, Sandbox
from safefetch.sandbox.remote_protocol import Code, Failure
from safefetch.server.ids import Ids
from safefetch.server.lease import SandboxLease
from safefetch.server.log import say
from safefetch.server.metrics import Metrics

T = TypeVar("T")

_SWEEP_SECONDS = 0.25
_RETRY_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class PoolSettings:
    """What every sandbox gets, and how many there are. `options` are those of `Sandbox`."""

    policy: Policy | None = None
    quotas: Quotas = field(default_factory=Quotas)
    options: Mapping[str, Any] = field(default_factory=dict)
    preload: Sequence[str] = ()
    max_sandboxes: int = 1
    warm: int = 1
    idle_seconds: float = math.inf

    def new_sandbox(self, quotas: Quotas | None = None, preload: Sequence[str] = ()) -> Sandbox:
        return Sandbox(self.policy, quotas or self.quotas, preload=preload, **self.options)


class SandboxPool:
    """Use it on one asyncio loop, inside `running`."""

    def __init__(self, settings: PoolSettings, ids: Ids) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.draining = False
        self.in_use = 0  # the leases, and the sandboxes being started or destroyed for users
        self._ids = ids
        self._idle_seconds = settings.idle_seconds
        self._leases: dict[str, SandboxLease] = {}
        self._warm: deque[Sandbox] = deque()
        self._room_changed = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()
        # A call and a close for each sandbox, and the refill, so that none waits for a thread.
        self._threads = ThreadPoolExecutor(2 * settings.max_sandboxes + 2, "safefetch-sandbox")

    @property
    def warm(self) -> int:
        return len(self._warm)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """Raises what starting the first sandbox does. Leaves no sandbox behind."""
        chores: list[asyncio.Task[None]] = []
        try:
            if self.settings.warm:
                await self._in_background(self._add_warm())
            chores += map(asyncio.create_task, (self._keep_warm(), self._end_idle_leases()))
            yield self
        finally:
            for chore in chores:
                chore.cancel()
            await self.end_all()
            self._threads.shutdown()

    async def open(self, lower: Mapping[str, Any] | None = None) -> SandboxLease:
        """A sandbox that nobody has used, with the service's quotas or with `lower` ones."""
        quotas = _lowered(self.settings.quotas, lower or {})
        if self.draining:
            raise Failure(Code.DRAINING, "the service is stopping: try again later")
        if self.in_use >= (most := self.settings.max_sandboxes):
            raise Failure(Code.FULL, f"all {most} sandboxes are in use: try again later")
        self.in_use += 1
        opening = self._spawn(self._open(quotas))
        try:
            return await asyncio.shield(opening)
        except asyncio.CancelledError:
            opening.add_done_callback(self._end_unclaimed)
            raise

    def find(self, id: str) -> SandboxLease:
        """The lease with this id, which now counts as used."""
        # Through `parse`, so that the time taken says nothing about the ids that exist.
        if self._ids.parse(id) is None or (lease := self._leases.get(id)) is None:
            raise Failure.expired()
        lease.touch()
        return lease

    def holds(self, id: str) -> bool:
        return id in self._leases

    def end(self, lease: SandboxLease, cause: str) -> asyncio.Future[None]:
        """Destroy its sandbox, killing a running cell. Nobody need wait for that."""
        is_first, lease.ended = not lease.ended, True
        self._leases.pop(lease.id, None)
        return asyncio.shield(self._spawn(self._destroy(lease, cause, is_first)))

    def drain(self, idle_seconds: float) -> None:
        """Open no more sandboxes, and end each open one once it has been idle for this long."""
        self.draining = True
        self._idle_seconds = min(self._idle_seconds, idle_seconds)

    async def end_all(self) -> None:
        self.draining = True
        while self._leases or self._warm or self._tasks:  # a task may yet add a sandbox
            for lease in list(self._leases.values()):
                self.end(lease, "shutdown")
            while self._warm:
                self._spawn(self._close(self._warm.pop()))
            await asyncio.wait(self._tasks)

    async def _open(self, quotas: Quotas) -> SandboxLease:
        try:
            box = self._take_warm() if quotas == self.settings.quotas else None
            start = "warm" if box else "cold"
            # Preloading would only make this user wait for imports that it may not need.
            box = box or await self._start(self.settings.new_sandbox(quotas))
        except OSError as error:
            self.in_use -= 1
            self._report_failed_start(error)
            # Not the error's own message, which describes this machine.
            raise Failure(Code.START_FAILED, "no sandbox could be started: see the log") from None
        except BaseException:
            self.in_use -= 1
            raise
        lease = SandboxLease(self._ids.new(), box, quotas, self._threads, self.metrics, self.end)
        self._leases[lease.id] = lease
        self.metrics.add("sandboxes_opened_total", start=start)
        return lease

    def _end_unclaimed(self, opening: asyncio.Task[SandboxLease]) -> None:
        if not opening.cancelled() and opening.exception() is None:
            self.end(opening.result(), "abandoned")

    async def _destroy(self, lease: SandboxLease, cause: str, is_first: bool) -> None:
        await self._close(lease.box)
        if is_first:
            self.in_use -= 1
            self._room_changed.set()
            self.metrics.add("sandboxes_closed_total", cause=cause)

    def _take_warm(self) -> Sandbox | None:
        self._room_changed.set()
        while self._warm:
            if (box := self._warm.popleft()).alive:
                return box
            self._spawn(self._close(box))
        return None

    async def _keep_warm(self) -> None:
        """One at a time, to leave the other cores to the users."""
        while not self.draining:
            room = self.settings.max_sandboxes - self.in_use
            if len(self._warm) >= min(self.settings.warm, room):
                self._room_changed.clear()
                await self._room_changed.wait()
                continue
            try:
                await self._in_background(self._add_warm())
            except OSError as error:
                self._report_failed_start(error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _add_warm(self) -> None:
        box = self.settings.new_sandbox(preload=self.settings.preload)
        self._warm.append(await self._start(box))

    async def _end_idle_leases(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for lease in list(self._leases.values()):
                if lease.idle_seconds > self._idle_seconds:
                    self.end(lease, "shutdown" if self.draining else "idle")

    async def _start(self, box: Sandbox) -> Sandbox:
        try:
            await asyncio.get_running_loop().run_in_executor(self._threads, box.start)
        except BaseException:
            await self._close(box)
            raise
        return box

    async def _close(self, box: Sandbox) -> None:
        try:
            await asyncio.get_running_loop().run_in_executor(self._threads, box.close)
        except OSError as error:
            say(f"sandbox {box.id} did not close cleanly: {error}")

    def _report_failed_start(self, error: OSError) -> None:
        self.metrics.add("start_failures_total")
        say(f"a sandbox could not be started: {error}")

    async def _in_background(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.shield(self._spawn(work))

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that is never cancelled, since it holds a sandbox. `end_all` waits for it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _lowered(highest: Quotas, asked: Mapping[str, Any]) -> Quotas:
    names = [field.name for field in dataclasses.fields(Quotas)]
    if asked.keys() - names:
        raise ValueError(f"quotas has an unknown field; the fields are {', '.join(names)}")
    quotas = dataclasses.replace(highest, **asked)
    for name in asked:
        if getattr(quotas, name) > (most := getattr(highest, name)):
            raise Failure(Code.QUOTA_TOO_HIGH, f"{name} may be at most {most:,} on this service")
    return quotas
