"""The runtime for asyncio and uvloop. It keeps nothing on a loop between two waits."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from math import inf
from typing import TypeVar

from safefetch.net.runtime import Runtime, Signal, Task, TimeUp, seconds_until

T = TypeVar("T")


def _settle(future: asyncio.Future[bool], in_time: bool) -> None:
    if not future.done():
        future.set_result(in_time)


async def _wait_for(future: asyncio.Future[bool], until: float) -> None:
    timer = None
    if until != inf:
        timer = future.get_loop().call_later(seconds_until(until), _settle, future, False)
    try:
        if not await future:
            raise TimeUp
    finally:
        if timer is not None:
            timer.cancel()


class _Signal:
    def __init__(self) -> None:
        self._future: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

    def set(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._future.get_loop().call_soon_threadsafe(_settle, self._future, True)

    async def wait(self, until: float) -> None:
        await _wait_for(self._future, until)


class _Asyncio:
    is_async = True

    def signal(self) -> Signal:
        return _Signal()

    async def wait(self, sockets: Sequence[socket.socket], writing: bool, until: float) -> None:
        loop = asyncio.get_running_loop()
        ready: asyncio.Future[bool] = loop.create_future()
        descriptors = [sock.fileno() for sock in sockets]
        try:
            for descriptor in descriptors:
                (loop.add_writer if writing else loop.add_reader)(descriptor, _settle, ready, True)
        except NotImplementedError:  # Windows' default loop cannot watch a socket
            from safefetch.net.on_anyio import wait_for_sockets

            return await wait_for_sockets(sockets, writing, until)
        try:
            await _wait_for(ready, until)
        finally:
            for descriptor in descriptors:
                (loop.remove_writer if writing else loop.remove_reader)(descriptor)

    async def finish(self, awaitable: Awaitable[T], until: float) -> T:
        try:
            async with asyncio.timeout(seconds_until(until)) as timeout:
                return await awaitable
        except TimeoutError:
            if timeout.expired():
                raise TimeUp from None
            raise

    async def checkpoint(self) -> None:
        await asyncio.sleep(0)

    def spawn(self, task: Task) -> Callable[[], object]:
        return asyncio.get_running_loop().create_task(task()).cancel


RUNTIME: Runtime = _Asyncio()
