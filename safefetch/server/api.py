"""The JSON API under /v1/sandboxes. docs/service-api.md describes each request."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import re
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from safefetch.sandbox import Output, messages
from safefetch.sandbox.remote_protocol import CELL_HEADER, EVENT_LINES, SANDBOXES, Code, Failure
from safefetch.server.call import HEARTBEAT_SECONDS, Call, json_line
from safefetch.server.lease import SandboxLease
from safefetch.server.pool import SandboxPool


class Api:
    """Each method answers one request. What it raises, `app` turns into an error answer."""

    def __init__(self, pool: SandboxPool) -> None:
        self._pool = pool

    async def open(self, call: Call) -> None:
        lower = _field(await call.fields(["quotas"]), "quotas", dict, "an object", {})
        lease = await self._pool.open(lower)
        await call.answer_json(self._description(lease), 201, location=f"{SANDBOXES}/{lease.id}")

    async def about_sandbox(self, call: Call, id: str, path: str) -> None:
        """Answer a request for `path` beneath a sandbox of this replica."""
        lease, method = self._pool.find(id), call.request.method
        if method == "DELETE" and (cell := re.fullmatch("cells/([0-9]{1,18})", path)):
            lease.kill(int(cell[1]))
            return await call.answer_json({})
        handlers: dict[tuple[str, str], Callable[[Call, SandboxLease], Awaitable[None]]] = {
            ("GET", ""): self._describe,
            ("DELETE", ""): self._close,
            ("POST", "cells"): _run,
            ("POST", "interrupt"): _interrupt,
            ("GET", "files"): _list_files,
            ("GET", "file"): _read_file,
            ("PUT", "file"): _write_file,
        }
        if (handler := handlers.get((method, path))) is None:
            raise no_such_request()
        return await handler(call, lease)

    async def _describe(self, call: Call, lease: SandboxLease) -> None:
        await call.answer_json(self._description(lease))

    async def _close(self, call: Call, lease: SandboxLease) -> None:
        await self._pool.end(lease, "closed")
        await call.answer_json({})

    def _description(self, lease: SandboxLease) -> dict[str, Any]:
        return {
            "id": lease.id,
            "audit_id": lease.box.id,
            "quotas": dataclasses.asdict(lease.quotas),
            "idle_seconds": self._pool.settings.idle_seconds,
        }


def no_such_request() -> Failure:
    return Failure(Code.NOT_FOUND, f"no such method and path: begin with POST {SANDBOXES}")


async def _run(call: Call, lease: SandboxLease) -> None:
    fields = await call.fields(["code", "stream_output"])
    code = _field(fields, "code", str, "a string")
    stream_output = _field(fields, "stream_output", bool, "true or false", False)
    try:
        messages.encode_source(code)
    except ValueError as error:
        raise Failure(Code.TOO_LARGE, str(error)) from None
    async with lease.turn():
        if stream_output or EVENT_LINES in call.request.headers.get("accept", "").lower():
            await _run_with_events(call, lease, code, stream_output)
        else:
            await call.answer_json((await lease.run(code)).to_dict())


async def _run_with_events(call: Call, lease: SandboxLease, code: str, stream_output: bool) -> None:
    """The cell never waits for the client: what it may print is bounded, so it is kept."""
    events = _Events()
    cell = lease.begin_cell(code, events.add_output if stream_output else None)
    cell.add_done_callback(lambda _: events.ready.set())
    try:
        headers = {"content-type": EVENT_LINES, CELL_HEADER: str(lease.cells)}
        await call.begin(200, headers | {"x-accel-buffering": "no"})
        while not cell.done():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await events.ready.wait()
            if not cell.done():
                await call.write(events.take() or b"\n")
    finally:
        lease.interrupt()  # if it still runs, its client has left
    try:
        last = {"result": cell.result().to_dict()}
    except (OSError, ValueError) as error:
        last = Failure.of(error).to_dict()
    await call.write(events.take() + json_line(last), last=True)


class _Events:
    """Lines that a cell's thread has made and the loop has not yet sent."""

    def __init__(self) -> None:
        self.ready = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._lines = bytearray()
        self._lock = threading.Lock()

    def add_output(self, piece: Output) -> None:
        line = json_line({"output": {"stream": piece.stream, "text": piece}})
        with self._lock:
            if not self._lines:
                self._loop.call_soon_threadsafe(self.ready.set)
            self._lines += line

    def take(self) -> bytes:
        self.ready.clear()
        with self._lock:
            lines, self._lines = self._lines, bytearray()
        return bytes(lines)


async def _interrupt(call: Call, lease: SandboxLease) -> None:
    await call.answer_json({"interrupted": lease.interrupt()})


async def _list_files(call: Call, lease: SandboxLease) -> None:
    await call.fields()
    async with lease.turn():
        await call.answer_json({"files": await lease.call(lease.box.list_files)})


async def _read_file(call: Call, lease: SandboxLease) -> None:
    await call.fields()
    name, limit = _file_name(call), lease.quotas.disk_bytes
    if (asked := call.query.get("max_bytes")) is not None:
        if not re.fullmatch("[0-9]{1,30}", asked):
            raise ValueError("max_bytes must be a whole number, 0 or more")
        limit = min(limit, int(asked))  # a sparse file can be far larger than the disk
    async with lease.turn():
        data = await lease.call(lambda: lease.box.read_file(name, max_bytes=limit))
        await call.answer(data, "application/octet-stream")


async def _write_file(call: Call, lease: SandboxLease) -> None:
    name = _file_name(call)
    async with lease.turn():  # first, so that each sandbox has one file in memory at a time
        data = await call.body(lease.quotas.disk_bytes, "disk_bytes")
        await lease.call(lambda: lease.box.write_file(name, data))
    await call.answer_json({})


def _file_name(call: Call) -> str:
    if (name := call.query.get("name")) is None:
        raise ValueError("name the file in the query, as in ?name=sales.csv")
    return name


def _field(fields: dict[str, Any], name: str, kind: type, wording: str, default: Any = None) -> Any:
    value = default if fields.get(name) is None else fields[name]
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be {wording}")
    return value
