"""The processes of one sandbox, seen from outside: starting them, and making sure they end.

    application ─┬─ watchdog (a shell, outside the cgroup)
                 └─ bubblewrap (two, under root) ── process 1 ── interpreter ── what cells start

Only pipes lead inside once a cell has run. A socket could carry descriptors back to us.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Mapping, Sequence

from safefetch.sandbox import command, hierarchy, remedies
from safefetch.sandbox.cgroup import Cgroup
from safefetch.sandbox.descriptors import Descriptors, pipe
from safefetch.sandbox.network import Network, Sockets
from safefetch.sandbox.python_environment import PythonEnvironment
from safefetch.sandbox.quotas import Quotas

_START_SECONDS = 60
_STOP_SECONDS = 10
_EXIT_CODE = struct.Struct("!h")
_CREDENTIALS = struct.Struct("iII")

# A frozen sandbox cannot notice that the application has died, and bubblewrap's own
# --die-with-parent follows a thread and is lost on a change of user. Standard input ends when
# the application does, however it does.
_WATCHDOG = """
trap '' HUP INT TERM
read -r _
freezer=$1 frozen=$2 thawed=$3; shift 3
echo "$frozen" >"$1/$freezer"
while read -r pid; do [ "$pid" -gt 0 ] && kill -KILL "$pid"; done <"$1/cgroup.procs"
echo "$thawed" >"$1/$freezer"
for pause in 0.01 0.1 1 5; do sleep "$pause"; rmdir "$@"; [ -d "$1" ] || break; done
"""


class Jail:
    """Once `start` has been called, `close` must be, whether or not it succeeded."""

    def __init__(self, quotas: Quotas) -> None:
        self.quotas = quotas
        self.cgroup = Cgroup()
        self.alive = False
        self._has_interpreter = False
        self._descriptors, self._lifeline = Descriptors(), Descriptors()
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._cleanup = contextlib.ExitStack()
        self._monitors: set[int] = set()
        self._sockets: Sockets | None = None

    def start(
        self,
        cgroup: str | os.PathLike[str] | None,
        *,
        python: PythonEnvironment,
        program: tuple[bytes, tuple[object, ...]],
        files: Mapping[str, str],
        env: Mapping[str, str],
        read_only: Sequence[str],
        network: Network | None,
    ) -> None:
        """Start process 1. `program` is the code of each interpreter, and its arguments."""
        user = command.unprivileged_id()
        self._cleanup.enter_context(self._descriptors)
        with Descriptors() as lent, Descriptors() as streams:
            isolate = command.sandboxed(
                lent,
                user=user,
                python=python,
                disk_bytes=self.quotas.disk_bytes,
                files={**files, **(network.files if network else {})},
                env=env,
                read_only=read_only,
            )
            own_processes = 2 if user is None else 3
            self._cleanup.callback(self.cgroup.remove)
            self.cgroup.create(
                cgroup, self.quotas.memory_bytes, self.quotas.processes + own_processes
            )
            handover, inner_ends = self._make_channels(lent)
            self.stdout, stdout = pipe(self._descriptors, streams)
            self.stderr, stderr = pipe(self._descriptors, streams)
            for ours in (self.stdout, self.stderr):
                os.set_blocking(ours, False)
                if user is not None:
                    os.fchown(ours, user, user)  # or /dev/stdout could not be opened
            socket_kinds = network.socket_kinds if network else []
            bootstrap = command.bootstrap(
                lent, python, inner_ends, self.quotas.open_files, socket_kinds, program
            )
            self._process = _spawn(
                [*self.cgroup.joining_command(), *isolate, *bootstrap],
                stdout=stdout,
                stderr=stderr,
                lent=lent.numbers,
            )
        try:
            self._start_watchdog()
        finally:
            self._cleanup.callback(self._end_processes)  # added last, so that it runs first
        self.cgroup.gather(self._process.pid)
        self._take_over(handover, network)
        self.alive = True

    def _make_channels(self, lent: Descriptors) -> tuple[int, list[int]]:
        own = self._descriptors
        outer, inner = socket.socketpair()
        outer.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        inner.setblocking(True)
        handover, inner_handover = own.keep(outer.detach()), lent.keep(inner.detach())
        revive, self._revive = pipe(lent, own)
        self.exits, exits = pipe(own, lent)
        requests, self.requests = pipe(lent, own)
        self.replies, replies = pipe(own, lent)
        for ours in (self.exits, self.requests, self.replies):
            os.set_blocking(ours, False)
        # Read ends of our own take back what a dead interpreter left unread, and rule out SIGPIPE.
        self._unread = [
            own.keep(os.open(f"/proc/self/fd/{end}", os.O_RDONLY | os.O_NONBLOCK))
            for end in (requests, revive)
        ]
        return handover, [inner_handover, revive, exits, requests, replies]

    def _start_watchdog(self) -> None:
        arguments = ["safefetch-watchdog", *self.cgroup.freezer, *self.cgroup.directories]
        with Descriptors() as lent:
            lifeline, _ = pipe(lent, self._cleanup.enter_context(self._lifeline))
            self._watchdog = _spawn(["/bin/sh", "-c", _WATCHDOG, *arguments], stdin=lifeline)
        self._cleanup.callback(self._watchdog.wait)
        self._cleanup.callback(self._lifeline.close)  # ends it too, if the kill is interrupted
        self._cleanup.callback(self._watchdog.kill)

    def _take_over(self, handover: int, network: Network | None) -> None:
        """Receive the scratch file system and the sockets, before any untrusted code has run."""
        ancillary: list[tuple[int, int, bytes]] = []
        if _is_readable(handover, _START_SECONDS):
            with socket.socket(fileno=os.dup(handover)) as channel:
                _, ancillary, _, _ = channel.recvmsg(1, 2048, socket.MSG_CMSG_CLOEXEC)
        received = {kind: data for _, kind, data in ancillary}
        if socket.SCM_RIGHTS not in received:
            raise remedies.failed_start(read_ready(self.stderr, 65536).decode(errors="replace"))
        directory, *sockets = memoryview(received[socket.SCM_RIGHTS]).cast("i")
        self.scratch = self._descriptors.keep(directory)
        if network is not None:
            self._sockets = network.bind(sockets)
        first_pid, _, _ = _CREDENTIALS.unpack(received[socket.SCM_CREDENTIALS])
        self.cgroup.gather(first_pid)
        self._permanent = self.cgroup.processes()
        if first_pid not in self._permanent:
            raise hierarchy.unavailable("the sandbox was moved out of its cgroup")
        self._monitors = self._permanent - {first_pid}
        for stream in (self.stdout, self.stderr):
            read_ready(stream, 65536)  # a warning from the interpreter's start is no cell's output

    def take_sockets(self) -> Sockets:
        """The listeners of the sandbox's network, which are from now on the caller's to close."""
        sockets, self._sockets = self._sockets, None
        assert sockets is not None
        return sockets

    def wake(self) -> None:
        """Let the sandbox run, with a new interpreter if it has none."""
        self.cgroup.thaw()
        if not self._has_interpreter:
            self._has_interpreter = True  # first, since an interrupt lands after a system call
            os.write(self._revive, b"\0")

    def end_interpreter(self) -> int:
        """Kill all that cells have started, and give the interpreter's exit code.

        The files stay. If process 1 does not confirm it, the whole sandbox ends instead.
        """
        if not self._has_interpreter:  # an interrupt came before one was asked for
            return -signal.SIGKILL
        self._has_interpreter = False
        deadline = time.monotonic() + _STOP_SECONDS
        while time.monotonic() < deadline:  # again, in case the interpreter was not yet forked
            self.cgroup.kill(spare=self._permanent)
            if _is_readable(self.exits, 0.02):
                break
        report = read_ready(self.exits, _EXIT_CODE.size + 1)
        if len(report) == _EXIT_CODE.size and self.cgroup.processes() == self._permanent:
            for leftovers in (self.replies, *self._unread):
                read_ready(leftovers, 1 << 24)
            return int(_EXIT_CODE.unpack(report)[0])
        self.kill()
        return -signal.SIGKILL

    def kill(self) -> None:
        self.alive = False
        try:
            # bubblewrap's monitors are spared, so that each reaps its child and none is orphaned.
            self.cgroup.kill(spare=self._monitors)
        except OSError:  # the application has no descriptor to spare; the watchdog has its own
            self._lifeline.close()
            if self._watchdog is not None:
                self._watchdog.wait()

    def _end_processes(self) -> None:
        self.kill()
        if not self._monitors:
            self._process.kill()  # it did not start, and may not have joined the cgroup
        self._process.wait()

    def close(self) -> None:
        if self._sockets is not None:
            self.take_sockets().close()
        self._cleanup.close()


def _spawn(
    arguments: list[str],
    *,
    stdin: int = subprocess.DEVNULL,
    stdout: int = subprocess.DEVNULL,
    stderr: int = subprocess.DEVNULL,
    lent: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        arguments,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        pass_fds=lent,
        cwd="/",
        env={"PATH": command.SYSTEM_PATH},
        start_new_session=True,
    )


def _is_readable(descriptor: int, seconds: float) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


def read_ready(descriptor: int, size: int) -> bytes:
    """What a non-blocking pipe holds now, up to `size` bytes."""
    try:
        return os.read(descriptor, size)
    except BlockingIOError:
        return b""
