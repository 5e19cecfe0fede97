"""`AsyncSandbox`: a `Sandbox` driven from worker threads, under asyncio or trio.

The quotas are watched by the thread, so they hold however busy the event loop is.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Self, TypeVar, Unpack

import anyio.to_thread

from safefetch import Policy
from safefetch.sandbox.files import Name
from safefetch.sandbox.quotas import Quotas
from safefetch.sandbox.result import Result
from safefetch.sandbox.sandbox import Sandbox
from safefetch.sandbox.settings import Options

T = TypeVar("T")


class AsyncSandbox:
    """`Sandbox` with `await`. Cancelling `run` kills the cell and leaves the sandbox usable."""

    def __init__(
        self, policy: Policy | None = None, quotas: Quotas | None = None, **options: Unpack[Options]
    ) -> None:
        self._sandbox = Sandbox(policy, quotas, **options)
        self.id = self._sandbox.id
        # Its own, so that calls keep their order and long cells do not use up the shared threads.
        self._turns = anyio.CapacityLimiter(1)

    async def __aenter__(self) -> Self:
        try:
            await self._call(self._sandbox.__enter__)
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def run(self, code: str) -> Result:
        cancel = threading.Event()
        try:
            return await self._call(lambda: self._sandbox.run(code, cancel=cancel))
        finally:
            cancel.set()

    async def write_file(self, name: Name, data: bytes | str) -> None:
        await self._call(lambda: self._sandbox.write_file(name, data))

    async def read_file(self, name: Name, *, max_bytes: int | None = None) -> bytes:
        return await self._call(lambda: self._sandbox.read_file(name, max_bytes=max_bytes))

    async def list_files(self) -> list[str]:
        return await self._call(self._sandbox.list_files)

    async def aclose(self) -> None:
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
