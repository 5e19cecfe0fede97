"""The runtime for trio."""

from __future__ import annotations

import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import TypeVar

import trio

from safefetch.net.runtimes.base import Runtime, Signal, Task, TimeUp, seconds_until

T = TypeVar("T")


class _Signal:
    def __init__(self) -> None:
        self._event = trio.Event()
        self._token = trio.lowlevel.current_trio_token()

    def set(self) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._event.set)

    async def wait(self, until: float) -> None:
        await RUNTIME.finish(self._event.wait(), until)


class _Trio:
    is_async = True

    def signal(self) -> Signal:
        return _Signal()

    async def wait(self, sockets: Sequence[socket.socket], writing: bool, until: float) -> None:
        wait = trio.lowlevel.wait_writable if writing else trio.lowlevel.wait_readable
        with trio.move_on_after(seconds_until(until)):
            if len(sockets) == 1:
                return await wait(sockets[0])
            async with trio.open_nursery() as nursery:

                async def watch(sock: socket.socket) -> None:
                    await wait(sock)
                    nursery.cancel_scope.cancel()

                for sock in sockets:
                    nursery.start_soon(watch, sock)
            return None
        raise TimeUp

    def wait_readable(self, sock: socket.socket, until: float) -> Awaitable[None]:
        return self.wait((sock,), False, until)

    async def finish(self, awaitable: Awaitable[T], until: float) -> T:
        with trio.move_on_after(seconds_until(until)):
            return await awaitable
        raise TimeUp

    async def checkpoint(self) -> None:
        await trio.lowlevel.checkpoint()

    def spawn(self, task: Task) -> Callable[[], object]:
        scope = trio.CancelScope()

        async def cancellable() -> None:
            with scope:
                await task()

        # Not in a nursery, which an async generator may not hold open across a yield.
        trio.lowlevel.spawn_system_task(cancellable, context=copy_context())
        return scope.cancel


RUNTIME: Runtime = _Trio()
