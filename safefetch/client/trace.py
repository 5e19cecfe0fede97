"""httpcore's `trace` extension: the same events, in the same order, with the same details."""

from __future__ import annotations

from collections.abc import Callable
from inspect import isawaitable
from typing import Any

from safefetch.rules.chain import Request


class Trace:
    """Tells a caller's function of each step of one request."""

    def __init__(self, callback: Callable[[str, dict[str, Any]], Any], request: Request) -> None:
        import httpcore

        self._callback = callback
        self._step: str | None = None
        self.request = httpcore.Request(request.method, request.url.href, headers=request.headers)

    async def start(self, step: str, **details: Any) -> None:
        """Begin a step, which completes the one before."""
        await self.complete()
        self._step = step
        await self._tell(f"{step}.started", details)

    async def complete(self, result: object = None) -> None:
        if step := self._step:
            self._step = None
            await self._tell(f"{step}.complete", {"return_value": result})

    async def fail(self, error: BaseException) -> None:
        if step := self._step:
            self._step = None
            await self._tell(f"{step}.failed", {"exception": error})

    async def _tell(self, event: str, details: dict[str, Any]) -> None:
        if isawaitable(result := self._callback(event, details)):
            await result
