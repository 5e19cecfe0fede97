"""Runs one cell and holds it to the quotas, from outside the sandbox."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable, Sequence

from safefetch.sandbox import messages
from safefetch.sandbox.jail import Jail, read_ready
from safefetch.sandbox.quotas import QuotaName

_LONGEST_PAUSE = 0.02
_SHORTEST_PAUSE = 0.001
_CORES = os.cpu_count() or 1
_CHUNK = 1 << 16


class Cell:
    """After `run`, even one that raised, the sandbox is frozen and the attributes are final."""

    def __init__(self, jail: Jail, number: int, cpu_clocks: Sequence[Callable[[], float]]) -> None:
        self.stdout, self.stderr = bytearray(), bytearray()
        self.exceeded: QuotaName | None = None
        self.exit_code = -int(signal.SIGKILL)
        self.state_lost = False
        self.cpu_seconds = self.wall_seconds = 0.0

        self._jail, self._number = jail, number
        self._cgroup, self._quotas = jail.cgroup, jail.quotas
        self._streams = {jail.stdout: self.stdout, jail.stderr: self.stderr}
        self._room = self._quotas.output_bytes  # negative once more was written
        self._cpu_clocks = cpu_clocks
        self._cpu_before = sum(clock() for clock in cpu_clocks)
        self._kills_before = self._cgroup.memory_kills()
        self._refusals_before = self._cgroup.refused_forks()
        self._had_disk = self._has_disk()
        self._started = time.monotonic()

    def run(self, source: bytes, cancelled: Callable[[], bool]) -> None:
        reply = None
        try:
            self._jail.wake()
            reply = self._watch(
                memoryview(messages.encode_request(self._number, source)), cancelled
            )
        finally:
            try:
                self._finish(reply)
            except BaseException:
                self._jail.kill()  # it may be running, and nothing would be watching it
                raise

    def _watch(self, unsent: memoryview, cancelled: Callable[[], bool]) -> messages.Reply | None:
        """Give the interpreter's reply, or None if it has ended or must be ended."""
        jail, poller = self._jail, select.poll()
        for descriptor in (*self._streams, jail.exits, jail.replies):
            poller.register(descriptor, select.POLLIN)
        poller.register(jail.requests, select.POLLOUT)
        while not cancelled():
            self._measure()
            self.exceeded = self._spent_space() or self._spent_time()
            if self.exceeded:
                break
            ready = dict(poller.poll(self._pause() * 1000))
            if jail.exits in ready:
                break
            if jail.replies in ready and (data := read_ready(jail.replies, messages.READ_SIZE)):
                with contextlib.suppress(messages.BadMessage):
                    reply = messages.parse_reply(data, self._number)
                    # Left unsent, the rest of this cell would be read as part of the next.
                    return None if unsent else reply
                break
            if jail.requests in ready:
                with contextlib.suppress(BlockingIOError):
                    unsent = unsent[os.write(jail.requests, unsent) :]
                if not unsent:
                    poller.unregister(jail.requests)
            for stream in ready.keys() & self._streams:
                self._collect(stream)
        return None

    def _measure(self) -> None:
        self.cpu_seconds = sum(clock() for clock in self._cpu_clocks) - self._cpu_before
        self.wall_seconds = time.monotonic() - self._started

    def _pause(self) -> float:
        """No longer than the cell would need to use up a quota with every core."""
        cpu_left = (self._quotas.cpu_seconds - self.cpu_seconds) / _CORES
        wall_left = self._quotas.wall_seconds - self.wall_seconds
        return max(_SHORTEST_PAUSE, min(cpu_left, wall_left, _LONGEST_PAUSE))

    def _spent_time(self) -> QuotaName | None:
        if self.cpu_seconds > self._quotas.cpu_seconds:
            return "cpu_seconds"
        return "wall_seconds" if self.wall_seconds > self._quotas.wall_seconds else None

    def _spent_space(self) -> QuotaName | None:
        if self._cgroup.memory_kills() > self._kills_before:
            return "memory_bytes"
        return "output_bytes" if self._room < 0 else None

    def _collect(self, stream: int) -> bool:
        """Keep what fits of a stream's waiting output. False if there was none."""
        data = read_ready(stream, _CHUNK)
        self._streams[stream] += data[: max(self._room, 0)]
        self._room -= len(data)
        return bool(data)

    def _drain(self) -> None:
        for stream in self._streams:
            while self._collect(stream) and (self._room >= 0 or self.state_lost):
                pass

    def _finish(self, reply: messages.Reply | None) -> None:
        if reply is not None:
            self._cgroup.freeze()
            self._drain()
        if reply is None or self._spent_space():
            exit_code = self._jail.end_interpreter()
            self.state_lost = True
            if self._jail.alive:
                self._cgroup.freeze()
            self._drain()
            reply = messages.Reply(exit_code, messages.hint_in(self.stderr))
        self._measure()
        self.exit_code = reply.exit_code
        self.exceeded = self.exceeded or self._spent_space()
        if self.exit_code and not self.exceeded:
            self.exceeded = reply.hint or self._refused()

    def _refused(self) -> QuotaName | None:
        """The quota behind a failure, for those that make a call fail rather than kill."""
        if self._cgroup.refused_forks() > self._refusals_before:
            return "processes"
        filled = self._had_disk and not self._has_disk()
        return "disk_bytes" if filled or messages.blames_disk(self.stderr) else None

    def _has_disk(self) -> bool:
        return os.fstatvfs(self._jail.scratch).f_bavail > 0
