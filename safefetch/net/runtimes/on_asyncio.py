"""The runtime for asyncio and uvloop. It ties no socket to a loop between two waits."""

from __future__ import annotations

import asyncio
import select
import socket
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import Context
from math import inf
from time import monotonic
from typing import TypeVar

from safefetch.net.runtimes.base import Runtime, Signal, Task, TimeUp, is_ready, seconds_until
from safefetch.net.workers import NoThread, start_on_thread

T = TypeVar("T")

_SECONDS_BETWEEN_SCANS = 0.005
_MAX_WATCHING_THREADS = 128
_WATCH_SECONDS = 0.5  # how long a thread may outlast its wait
_POLL_SECONDS = 0.05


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


_watched: set[_Signal] = set()


async def _wait_on_thread(sockets: Sequence[socket.socket], writing: bool, until: float) -> None:
    """For Windows' default loop. Waits that find no thread to spare are polled.

    anyio shares one select() thread, which dies for good when a cancelled wait's socket closes.
    """
    ready = _Signal()

    def watch() -> None:
        with suppress(OSError, ValueError):  # the wait has ended, and its socket has closed
            while ready in _watched and not is_ready(sockets, writing, _WATCH_SECONDS):
                pass
        ready.set()

    try:
        while True:
            if len(_watched) < _MAX_WATCHING_THREADS:
                with suppress(NoThread):
                    _watched.add(ready)
                    start_on_thread(watch)
                    return await ready.wait(until)
            await asyncio.sleep(min(_POLL_SECONDS, seconds_until(until)))
            if is_ready(sockets, writing):
                return None
            if monotonic() >= until:
                raise TimeUp
    finally:
        _watched.discard(ready)


class _ReadWaits:
    """One loop's waits for input, on an epoll and a timer of our own that they all share.

    Adding and removing a reader and a timer for each wait is a quarter of a small fetch.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._epoll = select.epoll()
        self._waits: dict[int, tuple[asyncio.Future[None], float]] = {}
        self._timer: weakref.ref[asyncio.TimerHandle] | None = None  # it refers to the loop
        self._timer_at = inf
        # In an empty context, or the loop would keep the first caller's variables alive.
        Context().run(loop.add_reader, self._epoll.fileno(), self._wake_ready)

    def add(self, descriptor: int, future: asyncio.Future[None], until: float) -> None:
        once = select.EPOLLIN | select.EPOLLONESHOT
        try:
            self._epoll.modify(descriptor, once)
        except FileNotFoundError:  # the kernel forgets a socket when it closes
            self._epoll.register(descriptor, once)
        self._waits[descriptor] = future, until
        if until < self._timer_at:
            self._set_timer(until)

    def _wake_ready(self) -> None:
        for descriptor, _ in self._epoll.poll(0, 256):
            if (wait := self._waits.pop(descriptor, None)) and not wait[0].done():
                wait[0].set_result(None)

    def _set_timer(self, until: float) -> None:
        if self._timer and (timer := self._timer()):
            timer.cancel()
        loop, self._timer_at = asyncio.get_running_loop(), until
        timer = loop.call_later(seconds_until(until), self._wake_late, context=Context())
        self._timer = weakref.ref(timer)

    def _wake_late(self) -> None:
        self._wake_ready()  # on a loop that was held up, what has arrived is not late
        now, self._timer_at = monotonic(), inf
        for descriptor, (future, until) in list(self._waits.items()):
            if future.done() or until <= now:
                del self._waits[descriptor]
                if not future.done():
                    future.set_exception(TimeUp)
        if (earliest := min((until for _, until in self._waits.values()), default=inf)) < inf:
            self._set_timer(max(earliest, now + _SECONDS_BETWEEN_SCANS))


# By the loop's id. Only the loop keeps its entry alive, and lets go of it on closing.
_read_waits: weakref.WeakValueDictionary[int, _ReadWaits] = weakref.WeakValueDictionary()


class AsyncioRuntime:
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
            return await _wait_on_thread(sockets, writing, until)
        try:
            await _wait_for(ready, until)
        finally:
            for descriptor in descriptors:
                (loop.remove_writer if writing else loop.remove_reader)(descriptor)

    def wait_readable(self, sock: socket.socket, until: float) -> Awaitable[None]:
        loop = asyncio.get_running_loop()
        if (waits := _read_waits.get(id(loop))) is None:
            if not hasattr(select, "epoll"):
                return self.wait((sock,), False, until)
            try:
                waits = _read_waits[id(loop)] = _ReadWaits(loop)
            except (OSError, NotImplementedError):  # no descriptor to spare, or no add_reader
                return self.wait((sock,), False, until)
            weakref.finalize(loop, _read_waits.pop, id(loop), None)
        future = loop.create_future()
        waits.add(sock.fileno(), future, until)
        return future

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


RUNTIME: Runtime = AsyncioRuntime()
