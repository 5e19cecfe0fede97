"""Daemon threads for blocking calls. Unlike an executor's, they never delay exit.

gevent and eventlet may patch `threading` after this module is imported, so whatever a thread
waits on is made at the moment of waiting.
"""

from __future__ import annotations

import errno
import os
import signal
import threading
from collections.abc import Callable
from traceback import walk_tb

_IDLE_SECONDS = 5.0

Job = Callable[[], object]


class NoThread(OSError):
    """The process cannot start another thread."""


class _Workers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        # Each idle thread's inbox, under the lock that wakes it. The latest is used first, so
        # the surplus can expire.
        self._idle: dict[threading.Lock, list[Job]] = {}

    def start(self, job: Job) -> None:
        """Run `job` at once on a thread, or raise `NoThread`. Callers bound how many they start."""
        with self._lock:
            if self._idle and _threads_are_native():
                wake, inbox = self._idle.popitem()
                inbox.append(job)
                wake.release()
                return
        try:
            threading.Thread(
                target=self._work, args=([job],), name="safefetch", daemon=True
            ).start()
        except RuntimeError as error:
            if is_from_signal_handler(error):
                raise
            raise NoThread(errno.EAGAIN, "this process cannot start another thread") from error

    def _work(self, inbox: list[Job]) -> None:
        while inbox:
            inbox.pop()()
            if not _threads_are_native():
                return
            wake = threading.Lock()
            wake.acquire()
            with self._lock:
                self._idle[wake] = inbox
            if not wake.acquire(timeout=_IDLE_SECONDS):
                with self._lock:
                    self._idle.pop(wake, None)


def _threads_are_native() -> bool:
    """Green threads are cheap, and wake only within their own native thread: none is reused."""
    return threading.Lock.__module__ == "_thread"


def start_or_run(job: Job) -> None:
    """`start_on_thread`, but run `job` here if Python is exiting, when 3.12 starts no thread."""
    try:
        start_on_thread(job)
    except NoThread:
        if threading.main_thread().is_alive():
            raise
        job()


def is_from_signal_handler(error: BaseException) -> bool:
    """Whether an error, such as a task's time limit, only interrupted the code it came from."""
    numbers = signal.valid_signals()  # on Windows, `signal.Signals` holds console events too
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in numbers]
    return any(frame.f_code in handlers for frame, _ in walk_tb(error.__traceback__))


def after_fork(reset: Callable[[], object]) -> None:
    """Have a forked child call `reset`: it inherits locks and sockets, but no threads."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


_workers = _Workers()
after_fork(_workers.reset)
start_on_thread = _workers.start
