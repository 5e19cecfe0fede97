"""The service's log: JSON lines on standard output, and remarks on standard error."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import queue
import sys
import threading
from collections.abc import Mapping
from datetime import UTC, datetime

from safefetch import Decision
from safefetch.rules.text import printable
from safefetch.sandbox import AuditRecord

_MAX_WAITING_LINES = 10_000
_CLOSE_SECONDS = 2.0


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"safefetch: {printable(message)}", file=sys.stderr, flush=True)


class AuditLog:
    """Any thread may add to it. One of its own writes, so that a stuck reader stalls no cell."""

    def __init__(self, descriptor: int) -> None:
        self.dropped = 0
        self._descriptor = descriptor
        self._lines: queue.Queue[bytes | None] = queue.Queue(_MAX_WAITING_LINES)
        self._writer = threading.Thread(target=self._write, name="safefetch-log", daemon=True)
        self._writer.start()

    def add_cell(self, record: AuditRecord) -> None:
        self._add("cell", dataclasses.asdict(record))

    def add_fetch(self, decision: Decision) -> None:
        self._add("fetch", decision._asdict())

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put(None, timeout=_CLOSE_SECONDS)
            self._writer.join(_CLOSE_SECONDS)

    def _add(self, event: str, fields: Mapping[str, object]) -> None:
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = json.dumps({"time": time, "event": event, **fields}, separators=(",", ":"))
        try:
            self._lines.put_nowait(f"{line}\n".encode())
        except queue.Full:
            self.dropped += 1

    def _write(self) -> None:
        while line := self._lines.get():
            try:
                while line:
                    line = line[os.write(self._descriptor, line) :]
            except OSError:
                self.dropped += 1
