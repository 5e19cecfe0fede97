"""Daemon threads for blocking calls. Unlike an executor's, they never delay exit."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

_IDLE_SECONDS = 5.0

Job = Callable[[], object]


class _Workers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        # The inboxes of idle threads. The latest is used first, so the surplus can expire.
        self._idle: list[SimpleQueue[Job]] = []

    def start(self, job: Job) -> None:
        """Run `job` at once on a thread. Callers bound how many they start."""
        with self._lock:
            inbox = self._idle.pop() if self._idle else None
        if inbox is None:
            inbox = SimpleQueue()
            threading.Thread(
                target=self._work, args=(inbox,), name="safefetch", daemon=True
            ).start()
        inbox.put(job)

    def _work(self, inbox: SimpleQueue[Job]) -> None:
        while True:
            try:
                inbox.get(timeout=_IDLE_SECONDS)()
            except Empty:
                with self._lock:
                    if inbox in self._idle:
                        self._idle.remove(inbox)
                        return
            else:
                with self._lock:
                    self._idle.append(inbox)


def after_fork(reset: Callable[[], object]) -> None:
    """Have a forked child call `reset`: it inherits locks and sockets, but no threads."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


_workers = _Workers()
after_fork(_workers.reset)
start_on_thread = _workers.start
