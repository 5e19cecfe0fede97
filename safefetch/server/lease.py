"""One user's sandbox, driven from the event loop.

A `Sandbox` blocks, so its calls run on threads, which cannot be cancelled. A caller who leaves
therefore keeps the turn until the thread is done, and its cell is interrupted to make that soon.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

from safefetch.sandbox import Output, Quotas, Result, Sandbox, SandboxError
from safefetch.sandbox.remote_protocol import Code, Failure
from safefetch.server.log import say
from safefetch.server.metrics import Metrics

T = TypeVar("T")

# Each waiting call holds its cell's source in memory.
MAX_CALLS = 16
_INTERRUPT_RETRY_SECONDS = 0.005


class SandboxLease:
    """`run` and `call` may be used only inside `turn`."""

    def __init__(
        self,
        id: str,
        box: Sandbox,
        quotas: Quotas,
        threads: Executor,
        metrics: Metrics,
        end: Callable[[SandboxLease, str], object],
    ) -> None:
        self.id, self.box, self.quotas = id, box, quotas
        self.ended = False
        self.cells = 0
        self._threads, self._metrics, self._end = threads, metrics, end
        self._lock = asyncio.Lock()
        self._calls = 0
        self._last_used = time.monotonic()
        self._work: asyncio.Future[Any] | None = None
        self._cell: asyncio.Future[Result] | None = None
        self._kill = threading.Event()

    @property
    def idle_seconds(self) -> float:
        return 0 if self._calls else time.monotonic() - self._last_used

    def touch(self) -> None:
        self._last_used = time.monotonic()

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait for the calls that came earlier, and keep out those that come later."""
        if self._calls >= MAX_CALLS:
            raise Failure(Code.TOO_MANY_CALLS, f"{MAX_CALLS} calls already wait for this sandbox")
        self._calls += 1
        try:
            await self._lock.acquire()
        except BaseException:
            self._calls -= 1
            raise
        try:
            if self.ended:
                raise Failure.expired()
            yield
        finally:
            if self._work is None or self._work.done():
                self._end_turn()
            else:
                self._work.add_done_callback(lambda _: self._end_turn())

    async def call(self, function: Callable[[], T]) -> T:
        """Call one of the sandbox's blocking methods."""
        return await asyncio.shield(self._begin(function))

    def begin_cell(
        self, code: str, on_output: Callable[[Output], object] | None = None
    ) -> asyncio.Future[Result]:
        """Start cell number `cells + 1`. `on_output` is called on another thread."""
        if not self.box.alive:  # or a caller who waits for `SandboxExpired` would retry for ever
            self._end(self, "killed")
            raise Failure.expired()
        self.cells += 1
        kill = self._kill = threading.Event()
        self._cell = self._begin(lambda: self._run_blocking(code, on_output, kill))
        self._metrics.add("cells_running")
        self._cell.add_done_callback(self._count)
        return self._cell

    async def run(self, code: str) -> Result:
        """Run a cell to its end. Cancelling this interrupts the cell."""
        try:
            return await asyncio.shield(self.begin_cell(code))
        finally:
            self.interrupt()

    def interrupt(self) -> bool:
        """Interrupt the running cell, if there is one."""
        if self._cell is None or self._cell.done():
            return False
        self._interrupt_once_started(self._cell)
        return True

    def kill(self, cell: int) -> None:
        """Kill that cell, if it is the one that runs."""
        if cell == self.cells:
            self._kill.set()

    def _run_blocking(
        self, code: str, on_output: Callable[[Output], object] | None, kill: threading.Event
    ) -> Result:
        try:
            return self.box.run(code, on_output=on_output, cancel=kill)
        except SandboxError:
            raise
        except OSError as error:  # whose message describes this machine
            say(f"sandbox {self.box.id} failed: {error}")
            raise SandboxError("the sandbox failed: see the service's log") from None

    def _interrupt_once_started(self, cell: asyncio.Future[Result]) -> None:
        # The next cell begins only after this future is done, so a retry cannot hit that one.
        if not cell.done() and not self.box.interrupt():
            cell.get_loop().call_later(_INTERRUPT_RETRY_SECONDS, self._interrupt_once_started, cell)

    def _begin(self, function: Callable[[], T]) -> asyncio.Future[T]:
        work = self._work = asyncio.get_running_loop().run_in_executor(self._threads, function)
        work.add_done_callback(self._forget)
        return work

    def _forget(self, work: asyncio.Future[Any]) -> None:
        """An idle lease must not hold on to a result or a file."""
        work.exception()  # its caller may have left, and asyncio would log it as never seen
        if self._work is work:
            self._work = self._cell = None

    def _end_turn(self) -> None:
        self._calls -= 1
        self.touch()
        self._lock.release()

    def _count(self, cell: asyncio.Future[Result]) -> None:
        self._metrics.add("cells_running", -1)
        if cell.exception() is None:
            result = cell.result()
            ending = "interrupted" if result.interrupted else "ok" if result.ok else "error"
            self._metrics.add("cells_total", outcome=result.exceeded or ending)
            self._metrics.add("cell_cpu_seconds_total", result.cpu_seconds)
            self._metrics.add("cell_wall_seconds_total", result.wall_seconds)
