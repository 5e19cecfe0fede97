"""One JSON line for each decision. A thread writes them, so a stuck reader stalls no client."""

from __future__ import annotations

import asyncio
import json
import os
import select
import threading
import time
from contextlib import suppress
from functools import lru_cache
from queue import Full, Queue

from safefetch.proxy.journal import FIELDS, Entry

_FLUSH_SECONDS = 0.05
_MAX_BATCH_LINES = 500
_MAX_BATCHES = 200
_CLOSE_SECONDS = 2.0
# A pipe keeps a write of this size whole, so the lines of several workers never mix.
_ATOMIC_BYTES = getattr(select, "PIPE_BUF", 512)


class JsonLog:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._entries: list[tuple[int, Entry]] = []
        self._batches: Queue[list[bytes] | None] = Queue(_MAX_BATCHES)
        self._not_queued = self._not_written = 0  # one count for each thread
        self._writer = threading.Thread(target=self._write_batches, name="safefetch", daemon=True)
        self._writer.start()

    @property
    def dropped(self) -> int:
        return self._not_queued + self._not_written

    def add(self, entry: Entry) -> None:
        if not self._entries:
            asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self._flush)
        self._entries.append((time.time_ns() // 1_000_000, entry))
        if len(self._entries) >= _MAX_BATCH_LINES:
            self._flush()

    def close(self) -> None:
        self._flush()
        with suppress(Full):
            self._batches.put(None, timeout=_CLOSE_SECONDS)
            self._writer.join(_CLOSE_SECONDS)

    def _flush(self) -> None:
        lines = [
            b'{"time":"%b.%03dZ",%b' % (_to_the_second(when // 1000), when % 1000, _fields(entry))
            for when, entry in self._entries
        ]
        self._entries.clear()
        try:
            if lines:
                self._batches.put_nowait(lines)
        except Full:
            self._not_queued += len(lines)

    def _write_batches(self) -> None:
        while (lines := self._batches.get()) is not None:
            data, start = b"".join(lines), 0
            try:
                while start < len(data):
                    end = data.rfind(b"\n", start, start + _ATOMIC_BYTES) + 1
                    start += os.write(self._descriptor, data[start : end or len(data)])
            except OSError:
                self._not_written += data.count(b"\n", start)


@lru_cache(maxsize=1)
def _to_the_second(seconds: int) -> bytes:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)).encode()


@lru_cache(maxsize=4096)
def _fields(entry: Entry) -> bytes:
    named = dict(zip(FIELDS, entry, strict=True))
    return json.dumps(named, separators=(",", ":"), default=bytes.decode)[1:].encode() + b"\n"
