"""The command's two outputs. Threads write them, so a stuck reader stalls no client or signal."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import select
import threading
import time
from functools import lru_cache
from queue import SimpleQueue
from stat import S_ISREG

from safefetch.proxy.decision_log import FIELDS, Entry

_FLUSH_SECONDS = 0.05
_MAX_BATCH_LINES = 500
_MAX_BATCHES = 200
_CLOSE_SECONDS = 2.0
# A pipe keeps a write of this size whole, so the lines of several workers never mix.
_ATOMIC_BYTES = getattr(select, "PIPE_BUF", 512)


class LineWriter:
    """Writes batches of whole lines to a descriptor, and drops those that it has no room for."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._batches: SimpleQueue[bytes | None] = SimpleQueue()
        self._not_queued = self._not_written = 0  # one count for each thread
        self._thread = threading.Thread(target=self._write_batches, name="safefetch", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._not_queued + self._not_written

    def put(self, lines: bytes) -> None:
        if self._batches.qsize() < _MAX_BATCHES:
            self._batches.put(lines)
        else:
            self._not_queued += lines.count(b"\n")

    def write(self, text: str) -> None:
        """With this, it serves as the stream of a `logging.StreamHandler`."""
        self.put(text.encode(errors="backslashreplace"))

    def close(self) -> None:
        self._batches.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _write_batches(self) -> None:
        while (data := self._batches.get()) is not None:
            start = 0
            try:
                most = len(data) if S_ISREG(os.fstat(self._descriptor).st_mode) else _ATOMIC_BYTES
                while start < len(data):
                    end = data.rfind(b"\n", start, start + most) + 1
                    start += os.write(self._descriptor, data[start : end or len(data)])
            except OSError:
                self._not_written += data.count(b"\n", start)


def log_to_stderr() -> LineWriter:
    """Send every logger and warning through a writer, which the caller must close."""
    stderr = LineWriter(2)
    logging.basicConfig(stream=stderr, format="safefetch proxy: %(message)s")
    logging.captureWarnings(True)
    logging.getLogger("safefetch").setLevel(logging.ERROR)  # decisions are in the JSON log
    logging.getLogger("safefetch.proxy").setLevel(logging.INFO)
    return stderr


class JsonLog(LineWriter):
    """One JSON line for each decision."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._entries: list[tuple[int, Entry]] = []

    def add(self, entry: Entry) -> None:
        if not self._entries:
            asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self.flush)
        self._entries.append((time.time_ns() // 1_000_000, entry))
        if len(self._entries) >= _MAX_BATCH_LINES:
            self.flush()

    def flush(self) -> None:
        lines = [
            b'{"time":"%b.%03dZ",%b' % (_to_the_second(when // 1000), when % 1000, _fields(entry))
            for when, entry in self._entries
        ]
        self._entries.clear()
        self.put(b"".join(lines))


@lru_cache(maxsize=1)
def _to_the_second(seconds: int) -> bytes:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)).encode()


@lru_cache(maxsize=4096)
def _fields(entry: Entry) -> bytes:
    named = dict(zip(FIELDS, entry, strict=True))
    return json.dumps(named, separators=(",", ":"), default=bytes.decode)[1:].encode() + b"\n"
