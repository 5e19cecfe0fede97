"""Which sockets are ready, as told by the event loop.

The loop's transports cost more to set up than the rest of a tunnel, so the proxy reads and
writes its sockets itself.
"""

from __future__ import annotations

import asyncio
import sys
from typing import Protocol

READ, WRITE = 1, 4  # epoll's own values


class Watcher(Protocol):
    descriptor: int
    watching: int

    def on_readable(self) -> None: ...

    def on_writable(self) -> None: ...

    def on_fault(self, error: Exception) -> None:
        """One of the other two raised."""


class Poller:
    """On any loop that can watch a socket."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()

    def watch(self, watcher: Watcher, events: int) -> None:
        changed, watcher.watching = watcher.watching ^ events, events
        for event, add, remove in (
            (READ, self.loop.add_reader, self.loop.remove_reader),
            (WRITE, self.loop.add_writer, self.loop.remove_writer),
        ):
            if changed & events & event:
                add(watcher.descriptor, notify, watcher, event)
            elif changed & event:
                remove(watcher.descriptor)

    def close(self) -> None:
        """Called once nothing is watched."""


def notify(watcher: Watcher, event: int) -> None:
    try:
        (watcher.on_readable if event == READ else watcher.on_writable)()
    except Exception as error:
        watcher.on_fault(error)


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
            watchers = self._watchers
            for descriptor, events in self._epoll.poll(0, 128):
                # An earlier event may have closed it. An error or a hang-up counts as both.
                if (watcher := watchers.get(descriptor)) is not None:
                    try:
                        if events != READ and watcher.watching & WRITE:
                            watcher.on_writable()
                        if events != WRITE and watcher.watching & READ:
                            watcher.on_readable()
                    except Exception as error:
                        watcher.on_fault(error)

else:
    BestPoller = Poller
