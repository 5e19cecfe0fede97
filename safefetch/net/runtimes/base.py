"""What a runtime must provide, and the one for blocking code."""

from __future__ import annotations

import select
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextvars import copy_context
from time import monotonic
from typing import Any, Protocol, TypeVar

from safefetch.net.workers import start_or_run

T = TypeVar("T")
Task = Callable[[], Coroutine[Any, Any, None]]

_LONGEST_WAIT = 2_000_000.0  # seconds; poll() takes milliseconds in a C int


class TimeUp(Exception):
    """A wait reached its `until`. Not the builtin TimeoutError, which the kernel raises too."""


class NeedsEventLoop(TypeError):
    """A blocking interface was given something to await."""


class Signal(Protocol):
    """A one-time event that any thread may set."""

    def set(self) -> None: ...

    async def wait(self, until: float) -> None: ...


class Runtime(Protocol):
    is_async: bool

    def signal(self) -> Signal: ...

    async def wait(self, sockets: Sequence[socket.socket], writing: bool, until: float) -> None:
        """Return when one of the sockets is ready."""

    def wait_readable(self, sock: socket.socket, until: float) -> Awaitable[None]:
        """The wait that every fetch makes. It may return early, so be ready to read nothing."""

    async def finish(self, awaitable: Awaitable[T], until: float) -> T:
        """Await the caller's own code, and cancel it at `until`."""

    async def checkpoint(self) -> None:
        """Let other tasks run, and let this one be cancelled."""

    def spawn(self, task: Task) -> Callable[[], object]:
        """Start a task that raises nothing, and return what cancels it."""


def seconds_until(until: float) -> float:
    return max(0.0, min(until - monotonic(), _LONGEST_WAIT))


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("a blocking call tried to wait on an event loop")


def is_ready(sockets: Sequence[socket.socket], writing: bool, seconds: float = 0) -> bool:
    if not hasattr(select, "poll"):  # Windows, where a failed connect is an "exception"
        readers, writers = ((), sockets) if writing else (sockets, ())
        return any(select.select(readers, writers, writers, seconds))
    poller = select.poll()
    for sock in sockets:
        poller.register(sock, select.POLLOUT if writing else select.POLLIN)
    return bool(poller.poll(seconds * 1000))


class _BlockingSignal:
    def __init__(self) -> None:
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        self._unset.release()

    async def wait(self, until: float) -> None:
        if not self._unset.acquire(timeout=seconds_until(until)):
            raise TimeUp


class _Blocking:
    is_async = False

    def signal(self) -> Signal:
        return _BlockingSignal()

    async def wait(self, sockets: Sequence[socket.socket], writing: bool, until: float) -> None:
        if not is_ready(sockets, writing, seconds_until(until)):
            raise TimeUp

    def wait_readable(self, sock: socket.socket, until: float) -> Awaitable[None]:
        return self.wait((sock,), False, until)

    async def finish(self, awaitable: Awaitable[T], until: float) -> T:
        if isinstance(awaitable, Coroutine):
            awaitable.close()
        raise NeedsEventLoop("an async resolver needs one of the async interfaces")

    async def checkpoint(self) -> None:
        pass

    def spawn(self, task: Task) -> Callable[[], object]:
        context = copy_context()
        start_or_run(lambda: context.run(run_blocking, task()))
        return lambda: None  # a thread cannot be cancelled; its deadline ends it


BLOCKING: Runtime = _Blocking()
