"""Runs work that must not be cut short by `KeyboardInterrupt`.

Python runs signal handlers between any two steps of the main thread, such as after `os.pipe`
returns and before its result is stored. No `try` closes every such gap. Other threads run no
handlers, so whatever opens or closes descriptors and processes is done on one.
"""

from __future__ import annotations

import _thread
import contextlib
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def uninterrupted(work: Callable[[], T]) -> T:
    """Call `work`. An interrupt meanwhile is raised once it is done; a second one does not wait."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    results: list[T] = []
    errors: list[BaseException] = []
    unclaimed, running = threading.Lock(), threading.Lock()
    running.acquire()

    def run_once() -> None:
        if unclaimed.acquire(blocking=False):
            try:
                results.append(work())
            except BaseException as error:
                errors.append(error)
            running.release()

    def run_in_thread() -> None:
        sys.settrace(threading.gettrace())  # for debuggers and coverage, as a Thread would
        run_once()

    try:
        with contextlib.suppress(RuntimeError):  # at exit, or out of threads
            # Not Thread.start, which an interrupt can leave holding a lock.
            _thread.start_new_thread(run_in_thread, ())
            running.acquire()
    finally:
        run_once()
        if not results and not errors:
            running.acquire()
    if errors:
        raise errors.pop()
    return results.pop()
