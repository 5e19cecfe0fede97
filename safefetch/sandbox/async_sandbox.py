"""`AsyncSandbox`: a `Sandbox` driven from worker threads, under asyncio or trio.

The quotas are watched by the thread, so they hold however busy the event loop is.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from typing import Self, TypeVar, Unpack

import anyio.from_thread
import anyio.to_thread

from safefetch import Policy
from safefetch.sandbox.files import Name
from safefetch.sandbox.output import OnOutput, Output
from safefetch.sandbox.quotas import Quotas
from safefetch.sandbox.result import Result
from safefetch.sandbox.sandbox import Sandbox
from safefetch.sandbox.settings import SandboxOptions

T = TypeVar("T")


class AsyncSandbox:
    """`Sandbox` with `await`. It takes the same arguments, and raises the same errors.

    Cancelling `run` kills the cell and leaves the sandbox usable.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        quotas: Quotas | None = None,
        **options: Unpack[SandboxOptions],
    ) -> None:
        self._sandbox = Sandbox(policy, quotas, **options)
        self.id = self._sandbox.id
        # Its own, so that calls keep their order and long cells do not use up the shared threads.
        self._turns = anyio.CapacityLimiter(1)

    async def __aenter__(self) -> Self:
        try:
            return await self.start()
        except BaseException:
            await self.aclose()
            raise

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @property
    def alive(self) -> bool:
        """As `Sandbox.alive`."""
        return self._sandbox.alive

    async def start(self) -> Self:
        """As `Sandbox.start`."""
        await self._call(self._sandbox.start)
        return self

    async def run(self, code: str, *, on_output: OnOutput | None = None) -> Result:
        """As `Sandbox.run`. `on_output` is called on the event loop, and may be async."""
        cancel = threading.Event()
        delivery = anyio.CancelScope()

        async def deliver(piece: Output) -> None:
            nonlocal delivery
            with anyio.CancelScope() as delivery:
                if on_output and not cancel.is_set() and inspect.isawaitable(r := on_output(piece)):
                    await r

        def from_thread(piece: Output) -> None:
            if not cancel.is_set():
                anyio.from_thread.run(deliver, piece)

        relay = from_thread if on_output else None
        try:
            return await self._call(lambda: self._sandbox.run(code, on_output=relay, cancel=cancel))
        finally:
            cancel.set()
            delivery.cancel()  # or a callback that waits would keep the thread from the kill

    async def interrupt(self) -> bool:
        """As `Sandbox.interrupt`."""
        return self._sandbox.interrupt()

    async def write_file(self, name: Name, data: bytes | str) -> None:
        """As `Sandbox.write_file`."""
        await self._call(lambda: self._sandbox.write_file(name, data))

    async def read_file(self, name: Name, *, max_bytes: int | None = None) -> bytes:
        """As `Sandbox.read_file`."""
        return await self._call(lambda: self._sandbox.read_file(name, max_bytes=max_bytes))

    async def list_files(self) -> list[str]:
        """As `Sandbox.list_files`."""
        return await self._call(self._sandbox.list_files)

    async def aclose(self) -> None:
        """As `Sandbox.close`. It finishes even if the task is cancelled."""
        close = self._sandbox.close
        try:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(close, limiter=anyio.CapacityLimiter(1))
        except BaseException:
            # asyncio's own cancellation passes the shield, perhaps before the thread has begun.
            threading.Thread(target=close, name="safefetch-close").start()
            raise

    async def _call(self, function: Callable[[], T]) -> T:
        return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=self._turns)
