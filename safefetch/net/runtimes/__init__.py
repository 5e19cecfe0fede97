"""The few ways of waiting that differ between blocking code, asyncio and trio.

Everything above this is written once, as coroutines. Under the blocking runtime they never
suspend, so `run_blocking` runs them to their end in the calling thread, with no event loop.
A time called `until` is on the `time.monotonic` clock and may be infinite.
"""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module
from typing import Any

from safefetch.errors import naming_descriptor_shortage
from safefetch.net.runtimes.base import (
    BLOCKING,
    NeedsEventLoop,
    Runtime,
    Signal,
    TimeUp,
    is_ready,
    run_blocking,
    seconds_until,
)

__all__ = [
    "BLOCKING", "NeedsEventLoop", "Runtime", "Signal", "TimeUp", "current_async_runtime",
    "is_ready", "run_blocking", "seconds_until",
]  # fmt: skip


def current_async_runtime() -> Runtime:
    """trio's inside a trio task, and otherwise asyncio's."""
    # Asked first, since httpcore imports trio wherever it is installed, and trio is slow to say no.
    if "asyncio" in sys.modules and _in_task(sys.modules["asyncio"]):
        return _load("asyncio")
    is_trio = _in_task(getattr(sys.modules.get("trio"), "lowlevel", None))
    return _load("trio" if is_trio else "asyncio")


def _in_task(library: Any) -> bool:
    try:
        return library.current_task() is not None
    except (RuntimeError, AttributeError):  # the latter while another thread is importing it
        return False


@cache
def _load(name: str) -> Runtime:
    with naming_descriptor_shortage():
        runtime: Runtime = import_module(f"{__name__}.on_{name}").RUNTIME
    return runtime
