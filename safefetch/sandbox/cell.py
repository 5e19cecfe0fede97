"""Runs one cell and holds it to the quotas, from outside the sandbox.

A cell ends in one of two ways. Either its interpreter reports that it has finished, perhaps after
being interrupted, and the sandbox is frozen with its state. Or the interpreter and all that it
started are killed, and only the files stay.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable, Sequence
from math import inf

from safefetch.sandbox import messages
from safefetch.sandbox.inside import replies
from safefetch.sandbox.jail import Jail, read_ready
from safefetch.sandbox.output import BoundedText, Images, LiveOutput, OnOutput, Stream, fair_shares
from safefetch.sandbox.quotas import QuotaName, Quotas
from safefetch.sandbox.result import Result
from safefetch.sandbox.traffic import Traffic
from safefetch.sandbox.uninterrupted import uninterrupted

GRACE_SECONDS = 1  # from an interrupt to the kill

_LONGEST_PAUSE = 0.02
_SHORTEST_PAUSE = 0.001
_CORES = os.cpu_count() or 1
_PIPE_BYTES = 16 * os.sysconf("SC_PAGE_SIZE")  # what a pipe holds, unless a cell enlarges it
_LARGEST_PIPE_BYTES = 1 << 20
_MAX_ERROR_BYTES = 4200
_REST_PER_WORK = 10


class Cell:
    """After `run`, even one that raised, the sandbox is frozen and `result` is final."""

    def __init__(
        self,
        jail: Jail,
        number: int,
        quotas: Quotas,
        cpu_clocks: Sequence[Callable[[], float]],
        on_output: OnOutput | None = None,
    ) -> None:
        self._jail, self._cgroup, self._number, self._quotas = jail, jail.cgroup, number, quotas

        self._stdout, self._stderr, self._value = (BoundedText(quotas.output_bytes) for _ in "123")
        self._error = BoundedText(_MAX_ERROR_BYTES)
        self._images = Images(quotas.image_bytes)
        self._live = LiveOutput(on_output, quotas.output_bytes) if on_output else None
        self._streams: dict[int, tuple[Stream, BoundedText]] = {
            jail.stdout: ("stdout", self._stdout),
            jail.stderr: ("stderr", self._stderr),
        }
        self._has_value = False

        self._exceeded: QuotaName | None = None
        self._exit_code = -int(signal.SIGKILL)
        self._interrupted = self._state_lost = self._has_ended = False
        self._kill_at = inf  # in wall seconds; finite once the cell is to stop
        self._group_to_signal: int | None = None  # known once it has started; None again once sent

        self._cpu_seconds = self._wall_seconds = 0.0
        self._cpu_clocks = cpu_clocks
        self._cpu_before = sum(clock() for clock in cpu_clocks)
        self._kills_before = self._cgroup.memory_kills()
        self._refusals_before = self._cgroup.refused_forks()
        self._had_disk = self._has_disk()
        self._started = time.monotonic()

    @property
    def bytes_written(self) -> int:
        return self._stdout.written + self._stderr.written

    def run(
        self, source: bytes, cancelled: Callable[[], bool], interrupted: Callable[[], bool]
    ) -> None:
        """The two functions are asked at least every 20 ms whether to kill or interrupt it."""
        request = memoryview(messages.encode_request(self._number, source))
        try:
            self._jail.wake()
            with contextlib.suppress(messages.BadReply):
                if outcome := self._watch(request, cancelled, interrupted):
                    self._freeze_and_settle(outcome)
                    self._has_ended = not self._is_out_of_memory()
            self._kill_unless_ended()
        except BaseException:  # also a KeyboardInterrupt that came just before that call
            self._kill_unless_ended()
            raise
        if self._live:
            self._live.finish()

    def result(self, traffic: Traffic) -> Result:
        texts = (self._stdout, self._stderr, self._value)
        sizes = [text.written for text in texts]
        shares = fair_shares(sizes, self._quotas.output_bytes)
        stdout, stderr, value = map(BoundedText.within, texts, shares)
        return Result(
            stdout=stdout.decode(errors="replace"),
            stderr=stderr.decode(errors="replace"),
            value=value.decode(errors="replace") if self._has_value else None,
            images=tuple(self._images.kept),
            error=self._error.within(_MAX_ERROR_BYTES).decode(errors="replace") or None,
            truncated=shares != sizes or self._images.any_dropped,
            ok=self._exit_code == 0 and self._exceeded is None,
            exceeded=self._exceeded,
            interrupted=self._interrupted,
            exit_code=self._exit_code,
            state_lost=self._state_lost,
            cpu_seconds=self._cpu_seconds,
            wall_seconds=self._wall_seconds,
            allowed=tuple(traffic.allowed.decisions),
            refused=tuple(traffic.refused.decisions),
            stdout_bytes=stdout,
        )

    def _watch(
        self, unsent: memoryview, cancelled: Callable[[], bool], interrupted: Callable[[], bool]
    ) -> messages.Outcome | None:
        """Give the interpreter's report, or None if it has ended or must be ended."""
        jail, poller = self._jail, select.poll()
        for descriptor in (*self._streams, jail.exits, jail.replies):
            poller.register(descriptor, select.POLLIN)
        poller.register(jail.requests, select.POLLOUT)
        while not cancelled() and self._may_go_on(interrupted()):
            ready = dict(poller.poll(self._pause() * 1000))
            if jail.replies in ready and (outcome := self._read_replies_and_rest()):
                # Left unsent, the rest of this cell would be read as part of the next.
                return None if unsent else outcome
            if jail.exits in ready:
                break
            if jail.requests in ready:
                with contextlib.suppress(BlockingIOError):
                    unsent = unsent[os.write(jail.requests, unsent) :]
                if not unsent:
                    poller.unregister(jail.requests)
            for stream in ready.keys() & self._streams:
                self._collect(stream, _PIPE_BYTES)
            if self._live and self._live.waiting and self._kill_at == inf:
                self._cgroup.freeze()  # nothing checks the quotas for as long as `on_output` takes
                self._live.deliver()
                self._cgroup.thaw()
        return None

    def _may_go_on(self, interrupted: bool) -> bool:
        """Check the quotas, and interrupt the cell if that is due. False if it must be killed."""
        self._measure()
        if self._is_out_of_memory():
            self._exceeded = "memory_bytes"
            return False
        if self._cpu_seconds > self._quotas.cpu_seconds:
            self._exceeded = self._exceeded or "cpu_seconds"
            return False
        if self._kill_at == inf:
            self._interrupted = interrupted
            if self._wall_seconds > self._quotas.wall_seconds:
                self._exceeded = "wall_seconds"
            if self._interrupted or self._exceeded:
                self._kill_at = self._wall_seconds + GRACE_SECONDS
        if self._kill_at < inf and self._group_to_signal is not None:
            # To its children too, as Ctrl-C does: `os.system` ignores the signal while it waits.
            self._cgroup.signal_group(self._group_to_signal, signal.SIGINT)
            self._group_to_signal = None
        return self._wall_seconds < self._kill_at

    def _measure(self) -> None:
        self._cpu_seconds = sum(clock() for clock in self._cpu_clocks) - self._cpu_before
        self._wall_seconds = time.monotonic() - self._started

    def _pause(self) -> float:
        """No longer than the cell would need to use up a quota with every core."""
        cpu_left = (self._quotas.cpu_seconds - self._cpu_seconds) / _CORES
        deadline = self._quotas.wall_seconds if self._kill_at == inf else self._kill_at
        return max(_SHORTEST_PAUSE, min(cpu_left, deadline - self._wall_seconds, _LONGEST_PAUSE))

    def _is_out_of_memory(self) -> bool:
        return self._cgroup.memory_kills() > self._kills_before

    def _read_replies_and_rest(self) -> messages.Outcome | None:
        """Tiny messages cost a cell far less to write than us to read, and we hold the GIL.

        So a flood of them is slowed, or it would hold up the application and its other sandboxes.
        """
        before = time.thread_time()
        outcome = self._read_replies()
        if outcome is None and (work := time.thread_time() - before) > _SHORTEST_PAUSE:
            time.sleep(min(work * _REST_PER_WORK, self._pause()))
        return outcome

    def _read_replies(self) -> messages.Outcome | None:
        waiting = read_ready(self._jail.replies, _PIPE_BYTES)
        for kind, data in messages.parse_replies(waiting, self._number):
            match kind:
                case replies.STARTED:
                    (self._group_to_signal,) = replies.PROCESS_ID.unpack(data)
                case replies.VALUE:
                    self._has_value = True
                    self._value.add(data)
                case replies.ERROR:
                    self._error.add(data)
                case replies.IMAGE_START:
                    self._images.start()
                case replies.IMAGE_PART:
                    self._images.add(data)
                case replies.IMAGE_END:
                    self._images.end()
                case replies.FINISHED:
                    return messages.parse_outcome(data)
        return None

    def _collect(self, descriptor: int, size: int) -> int:
        name, text = self._streams[descriptor]
        if data := read_ready(descriptor, size):
            text.add(data)
            if self._live:
                self._live.add(name, data)
        return len(data)

    def _freeze_and_settle(self, outcome: messages.Outcome) -> None:
        self._cgroup.freeze()
        self._drain()
        self._settle(outcome)

    def _drain(self) -> None:
        for descriptor in self._streams:
            # A freeze takes a moment, so a background writer may not have stopped yet.
            for _ in range(_LARGEST_PIPE_BYTES // _PIPE_BYTES + 1):
                if self._collect(descriptor, _PIPE_BYTES) < _PIPE_BYTES:
                    break

    def _kill_unless_ended(self) -> None:
        if not self._has_ended:
            uninterrupted(self._kill)

    def _kill(self) -> None:
        self._has_ended = self._state_lost = True
        try:
            with contextlib.suppress(messages.BadReply):
                self._read_replies()  # an image that it showed just before
            exit_code = self._jail.end_interpreter()
            if self._jail.alive:
                self._cgroup.freeze()
        except BaseException:
            self._jail.kill()  # it may be running, and nothing would be watching it
            raise
        self._drain()
        self._settle(messages.Outcome(exit_code, messages.hint_in(self._stderr.ending())))

    def _settle(self, outcome: messages.Outcome) -> None:
        self._measure()
        self._exit_code = outcome.exit_code
        if self._is_out_of_memory():
            self._exceeded = "memory_bytes"
        if self._exit_code and not self._exceeded and not self._interrupted:
            self._exceeded = outcome.hint or self._refused()

    def _refused(self) -> QuotaName | None:
        """The quota behind a failure, for those that make a call fail rather than kill."""
        if self._cgroup.refused_forks() > self._refusals_before:
            return "processes"
        filled = self._had_disk and not self._has_disk()
        return "disk_bytes" if filled or messages.blames_disk(self._stderr.ending()) else None

    def _has_disk(self) -> bool:
        return os.fstatvfs(self._jail.scratch).f_bavail > 0
