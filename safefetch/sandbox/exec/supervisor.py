"""Stands in for a confined command: its signals, its terminal, its network and its quotas."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from safefetch.sandbox.exec import init, streams, unanswered
from safefetch.sandbox.exec.confinement import Confinement
from safefetch.sandbox.exec.deferred_egress import DeferredEgress
from safefetch.sandbox.exec.job import Job
from safefetch.sandbox.exec.terminal import Terminal

# A terminal sends these to a whole job. The others are meant for one process.
_FOR_THE_GROUP = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT),
    *(signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH),
)
_FOR_THE_COMMAND = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGABRT)
_QUOTA_POLL_MS = 20
_TERMINAL_POLL_MS = 200  # nothing tells a running job that it has come to the foreground


class Outcome(NamedTuple):
    """How a command ended: as `subprocess` gives it, and the quota that it met, if any."""

    exit_code: int
    exceeded: str | None = None


class Supervisor:
    """Runs one job. It takes over this process's signals and standard streams for good.

    Args:
        job: What to run.
        egress: What serves its network.
        on_unanswered: Called with the host and port of a connection that had no listener.
    """

    def __init__(
        self, job: Job, egress: DeferredEgress, on_unanswered: Callable[[str, int], object]
    ) -> None:
        self._job, self._egress, self._on_unanswered = job, egress, on_unanswered
        self._confinement = Confinement(job)
        self._awaits_terminal = False  # the command is stopped until it can have it
        self._is_foreground = False  # on its own terminal
        self._was_told_to_stop = False
        streams.open_closed()
        at_terminal = [number for number in range(3) if os.isatty(number)]
        self.terminal = Terminal(at_terminal) if at_terminal else None

    def run(self) -> Outcome:
        """Returns once every process has ended, and what they sent has been delivered.

        Raises:
            SandboxUnavailable: If the command could not be confined, and so was not run.
        """
        with contextlib.ExitStack() as stack:
            signals = _catch_signals()
            stack.callback(self._egress.close)
            reporting = stack.enter_context(contextlib.ExitStack())
            stack.callback(_release_signals)  # so that the wait for delivery can be cut short
            if self.terminal is not None:
                stack.callback(self.terminal.give_back)
            stack.callback(self._confinement.close)
            self._confinement.start(self.terminal)
            self._is_foreground = self.terminal is not None and self.terminal.is_taken
            streams.release()
            self._egress.start(self._confinement.sockets)
            if self._confinement.watch is not None:
                reporting.enter_context(self._reporting_unanswered(self._confinement.watch))
            while (outcome := self._take_turn(signals)) is None:
                pass
            return outcome

    def _take_turn(self, signals: int) -> Outcome | None:
        confinement, terminal = self._confinement, self.terminal
        self._offer_terminal()
        events = dict.fromkeys((signals, confinement.control.fileno()), select.POLLIN)
        wait = _TERMINAL_POLL_MS if terminal is not None and not terminal.is_taken else None
        poller = select.poll()
        for descriptor, wanted in (events | (terminal.events() if terminal else {})).items():
            poller.register(descriptor, wanted)
        ready = dict(poller.poll(_QUOTA_POLL_MS if confinement.cgroup else wait))

        if terminal is not None:
            terminal.relay(ready)
        if signals in ready:
            for number in os.read(signals, 256):
                self._pass_on(number)
        if confinement.control.fileno() in ready:
            return self._on_status(confinement.read_status())
        exceeded = self._exceeded()
        return None if exceeded is None else Outcome(-signal.SIGKILL, exceeded)

    def _pass_on(self, number: int) -> None:
        if number == signal.SIGWINCH and self.terminal is not None:
            self.terminal.copy_size()
            if self._is_foreground:
                return
        self._was_told_to_stop |= number == signal.SIGTSTP
        target = init.TO_GROUP if number in _FOR_THE_GROUP else init.TO_COMMAND
        self._confinement.send_signal(target, number)
        if self._awaits_terminal:  # or it would never get the signal
            self._confinement.send_signal(init.TO_GROUP, signal.SIGCONT)

    def _offer_terminal(self) -> None:
        if self.terminal is not None and self.terminal.take() and not self._is_foreground:
            self._is_foreground, self._awaits_terminal = True, False
            self._confinement.send_signal(init.TO_FOREGROUND, signal.SIGCONT)

    def _on_status(self, status: int) -> Outcome | None:
        if status == init.TIME_IS_UP:
            return Outcome(-signal.SIGKILL, "wall_seconds")
        if os.WIFSTOPPED(status):
            self._on_stop(os.WSTOPSIG(status))
            return None
        code, cgroup = os.waitstatus_to_exitcode(status), self._confinement.cgroup
        if code and cgroup is not None and cgroup.refused_forks():
            return Outcome(code, self._exceeded() or "processes")
        return Outcome(code, self._exceeded())

    def _on_stop(self, number: int) -> None:
        """Stop as the command did, so that the caller's shell sees it, and then go on with it."""
        terminal, cgroup = self.terminal, self._confinement.cgroup
        if terminal is None and not self._was_told_to_stop:
            return  # no shell would start us again, and we must be there when its time is up
        self._was_told_to_stop = False
        if terminal is not None and number in (signal.SIGTTIN, signal.SIGTTOU):
            terminal.is_wanted = True
            self._is_foreground, self._awaits_terminal = False, True
            if terminal.take():
                return
        # Ctrl-Z on a raw terminal reached only the command, not the rest of the caller's job.
        whom = 0 if terminal is not None and terminal.is_taken else os.getpid()
        if terminal is not None:
            terminal.give_back()
        if cgroup is not None:  # nobody counts its CPU time meanwhile
            cgroup.freeze()
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.kill(whom, number if self._awaits_terminal else signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        if cgroup is not None:
            cgroup.thaw()
        self._offer_terminal()
        if not self._awaits_terminal:
            self._confinement.send_signal(init.TO_GROUP, signal.SIGCONT)

    def _exceeded(self) -> str | None:
        cgroup, quotas = self._confinement.cgroup, self._job.quotas
        if cgroup is None:
            return None
        if "memory_bytes" in quotas and cgroup.memory_kills():
            return "memory_bytes"
        used = cgroup.cpu_seconds() + self._egress.cpu_seconds()
        return "cpu_seconds" if used > quotas.get("cpu_seconds", used) else None

    @contextlib.contextmanager
    def _reporting_unanswered(self, watch: socket.socket) -> Iterator[None]:
        """On a thread, so that a full standard error holds up neither signals nor quotas."""

        def report() -> None:
            poller = select.poll()
            for each in (watch, ended):
                poller.register(each, select.POLLIN)
            while watch.fileno() in dict(poller.poll()):
                for host, port in unanswered.read_attempts(watch, self._job.network):
                    self._on_unanswered(host, port)

        thread = threading.Thread(target=report, name="safefetch-unanswered", daemon=True)
        ended = os.eventfd(0)
        thread.start()
        yield
        os.eventfd_write(ended, 1)
        thread.join()


def _catch_signals() -> int:
    """A descriptor from which the number of each signal that we get can be read."""
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    for number in (*_FOR_THE_GROUP, *_FOR_THE_COMMAND):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # left ignored, no child could be waited for
    return readable


def _release_signals() -> None:
    for number in (*_FOR_THE_GROUP, *_FOR_THE_COMMAND):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
