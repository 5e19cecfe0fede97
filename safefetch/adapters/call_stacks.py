"""Finds a client's redirect loop, the one place that knows a chain whatever stands beneath it."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator, Mapping
from types import AsyncGeneratorType, CoroutineType, FrameType
from typing import Any

Locals = Mapping[str, Any]


def callers_named(name: str, frame: FrameType | None = None) -> Iterator[Locals]:
    """The local variables of each function of this name on a call stack, innermost first."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == name:
            yield frame.f_locals
        frame = frame.f_back


def calls_anywhere(name: str, is_async: bool) -> Iterator[Locals]:
    """The same for every thread, and with `is_async` for every waiting task of this event loop."""
    for frame in sys._current_frames().values():
        yield from callers_named(name, frame)
    if not is_async:
        return
    import anyio

    for task in anyio.get_running_tasks():
        call: Any = task.coro
        while call is not None:
            if isinstance(call, CoroutineType):
                if call.cr_code.co_name == name and call.cr_frame is not None:
                    yield call.cr_frame.f_locals
                call = call.cr_await
            elif isinstance(call, AsyncGeneratorType):
                call = call.ag_await
            else:  # such as one step of `client.stream`, which has no attribute for its generator
                kinds = (CoroutineType, AsyncGeneratorType)
                call = next((it for it in gc.get_referents(call) if isinstance(it, kinds)), None)
