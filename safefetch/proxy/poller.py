"""Which sockets are ready, and the tasks that wait for them.

The event loop's own transports and tasks cost more to set up than all the rest of a tunnel. So
the proxy watches its sockets itself, and runs each connection's coroutine straight from their
events. Nothing here knows of HTTP or of the policy.
"""

from __future__ import annotations

import asyncio
import sys
import types
from collections.abc import Coroutine, Generator
from math import inf
from typing import Any, Protocol

READ, WRITE = 1, 4  # epoll's own values


class Watcher(Protocol):
    descriptor: int
    watching: int

    def on_ready(self, events: int) -> None:
        """Anything but plain `READ` or `WRITE`, such as an error, stands for both."""


class Poller:
    """Works on any loop that can watch a socket."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()

    def watch(self, watcher: Watcher, events: int) -> None:
        changed, watcher.watching = watcher.watching ^ events, events
        for event, add, remove in (
            (READ, self.loop.add_reader, self.loop.remove_reader),
            (WRITE, self.loop.add_writer, self.loop.remove_writer),
        ):
            if changed & events & event:
                add(watcher.descriptor, watcher.on_ready, event)
            elif changed & event:
                remove(watcher.descriptor)

    def close(self) -> None:
        """Called once nothing is watched."""


if sys.platform == "linux":
    from select import epoll

    class BestPoller(Poller):
        """The loop watches one epoll set, and a change to it is one system call.

        It also goes on reporting a socket that was reset with data unread; uvloop does not.
        """

        def __init__(self) -> None:
            super().__init__()
            self._epoll = epoll()
            self._watchers: dict[int, Watcher] = {}
            self.loop.add_reader(self._epoll.fileno(), self._dispatch)

        def watch(self, watcher: Watcher, events: int) -> None:
            before, descriptor = watcher.watching, watcher.descriptor
            if events == before:
                return
            if not before:
                self._epoll.register(descriptor, events)
                self._watchers[descriptor] = watcher
            elif events:
                self._epoll.modify(descriptor, events)
            else:
                self._epoll.unregister(descriptor)
                del self._watchers[descriptor]
            watcher.watching = events

        def close(self) -> None:
            if not self._epoll.closed:
                self.loop.remove_reader(self._epoll.fileno())
                self._epoll.close()

        def _dispatch(self) -> None:
            for descriptor, events in self._epoll.poll(0, 128):
                if watcher := self._watchers.get(descriptor):  # an earlier event may close it
                    watcher.on_ready(events)

else:
    BestPoller = Poller


class Stop(BaseException):
    """Ends what a task is doing, because of `error` or else at once and in silence.

    Like a cancellation it is no `Exception`, so that a lookup or a connect cannot swallow it.
    """

    def __init__(self, error: Exception | None = None) -> None:
        self.error = error


@types.coroutine
def next_event(until: float = inf) -> Generator[float, None, None]:
    """Wait until one of the task's sockets has news, or for the first tick after `until`."""
    yield until


class SocketTask:
    """Runs a coroutine that awaits `next_event` or asyncio's futures. The first `wake` starts it.

    The coroutine must catch everything that it raises, and every `Stop`.
    """

    __slots__ = ("_coroutine", "_future", "wake_at")

    def __init__(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self.wake_at = inf
        self._coroutine: Any = coroutine
        self._future: asyncio.Future[Any] | None = None

    def wake(self, stop: Stop | None = None) -> None:
        if self._future is not None or self.wake_at < 0.0:  # it waits for that, or it has ended
            return
        try:
            awaited = self._coroutine.send(None) if stop is None else self._coroutine.throw(stop)
        except StopIteration:
            self.wake_at = -inf
            return
        if type(awaited) is float:
            self.wake_at = awaited
        else:  # None is how asyncio.sleep(0) asks for a turn of the loop
            self._future = awaited or asyncio.ensure_future(asyncio.sleep(0))
            self._future.add_done_callback(self._on_future_done)

    def stop(self, error: Exception | None = None) -> None:
        """Raise `Stop` in the coroutine, wherever it is waiting."""
        if self._coroutine.cr_running:  # as when on_decision reloads the proxy
            asyncio.get_running_loop().call_soon(self.stop, error)
            return
        future, self._future = self._future, None
        if future is not None:
            future.cancel()
        self.wake(Stop(error))

    def _on_future_done(self, future: asyncio.Future[Any]) -> None:
        if future is self._future:
            self._future = None
            self.wake()
