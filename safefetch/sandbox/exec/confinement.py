"""One confined command, seen from outside: starting it, signalling it and ending it."""

from __future__ import annotations

import contextlib
import marshal
import os
import resource
import signal
import socket
import subprocess
import sys
from typing import Any

from safefetch.rules.text import printable
from safefetch.sandbox import command, remedies
from safefetch.sandbox.cgroup import Cgroup
from safefetch.sandbox.descriptors import Descriptors, pipe
from safefetch.sandbox.exec import init, namespaces, own_code, restrictions, root, streams
from safefetch.sandbox.exec.job import Job
from safefetch.sandbox.exec.terminal import Terminal
from safefetch.sandbox.python_environment import own_environment

CGROUP_QUOTAS = ("cpu_seconds", "memory_bytes", "processes")

_START_SECONDS = 60


class Confinement:
    """Once `start` has been called, `close` must be, whether or not it succeeded.

    Attributes:
        control: Where init's reports arrive.
        sockets: What `Egress` is to serve.
        watch: The socket of `unanswered`, if it could be made.
        cgroup: The command's, if it has a quota that needs one.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._cleanup = contextlib.ExitStack()
        self._descriptors = self._cleanup.enter_context(Descriptors())
        self.cgroup: Cgroup | None = None

    def start(self, terminal: Terminal | None) -> None:
        """Raises `SandboxUnavailable`, with the command not run, if any part cannot be set up."""
        job, network = self._job, self._job.network
        own_code.stop_importing_from(job.layout.written, job.layout.protected)
        input_file = streams.input_file(job)
        if job.user == 0:
            root.protect_devices()
        with Descriptors() as lent:
            self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            inner = None if terminal is None else streams.lend(lent, terminal.inner)
            standard = [
                streams.for_command(lent, job, number, inner, is_mounted=bool(input_file))
                for number in range(3)
            ]
            arguments = self._command_line(lent, lent.keep(theirs.detach()), terminal, input_file)
            self._spawn([*self._join_cgroup(), *arguments], lent)
            # Worked out while bubblewrap starts.
            shared = [stream for stream in standard if stream is not None]
            orders = restrictions.for_init(self._job.layout.writable, shared)
        orders |= {"streams": standard, "terminal": inner, **self._orders_for_the_command()}
        orders["input_file"] = input_file and streams.INPUT_FILE
        mounts, *unbound = self._receive(1 + len(network.socket_kinds))
        try:  # not in `Descriptors`, which a forked helper loses
            self.sockets = network.bind(unbound)
            self.watch = namespaces.finish(self.sockets.dns, mounts)
        finally:
            os.close(mounts)
        if self.cgroup is not None:
            self.cgroup.gather(self._process.pid)
        orders["is_foreground"] = terminal is not None and terminal.take()
        with Descriptors() as sent:
            payload: Any = orders
            socket.send_fds(self.control, [b"\0"], [sent.holding(marshal.dumps(payload))])
        self._receive(0)

    def send_signal(self, target: int, number: int) -> None:
        """`target` is one of init's `TO_COMMAND`, `TO_GROUP` and `TO_FOREGROUND`."""
        with contextlib.suppress(OSError):
            self.control.send(bytes([target, number]))

    def read_status(self) -> int:
        """A wait status of the command, or `init.TIME_IS_UP`."""
        try:
            report = self.control.recv(init.STATUS.size)
        except ConnectionResetError:  # init left a signal unread; its report comes behind this
            report = self.control.recv(init.STATUS.size)
        return int(init.STATUS.unpack(report)[0]) if report else signal.SIGKILL

    def close(self) -> None:
        """End every process inside, and wait until they have gone."""
        self._cleanup.close()

    def _command_line(
        self, lent: Descriptors, control: int, terminal: Terminal | None, input_file: str | None
    ) -> list[str]:
        layout, network = self._job.layout, self._job.network
        files = ["--dev", "/dev", *layout.arguments(self._job.quotas.get("disk_bytes"))]
        if terminal is not None:  # so that it has a name, and the command can open it by that
            files += ["--dev-bind", os.ttyname(terminal.inner), "/dev/console"]
            os.fchown(terminal.inner, self._job.user, -1)
        if input_file is not None:
            files += ["--ro-bind", input_file, streams.INPUT_FILE]
        for path, text in self._job.made_up_files().items():
            files += ["--file", str(lent.holding(os.fsencode(text))), path]
        stop_being_root = []
        if layout.owner is not None:
            stop_being_root = command.switching_user(lent, files, *layout.owner, layout.untrusted)
            files = ["--dev-bind", "/", "/"]
        options = [*command.isolation(*self._job.ids), *files, "--chdir", layout.directory]
        hidden = root.private_in_proc() if self._job.user == 0 else []
        options += command.own_proc(lent, dict.fromkeys(hidden, ""))
        # Root owns /proc/sys, and needs no capability to write there.
        for path in ("/", "/dev", *(["/proc"] if self._job.user == 0 else [])):
            options += ["--remount-ro", path]
        python = own_environment()
        program = command.running(lent, python, init.__file__, control, network.socket_kinds)
        bwrap = command.find_program("bwrap", command.INSTALL_BUBBLEWRAP, layout.untrusted)
        # Isolated, since the current directory may hold modules of the command's.
        interpreter = [sys.executable, "-I", "-S"]
        return [*stop_being_root, bwrap, *command.packed(lent, options), *interpreter, *program]

    def _join_cgroup(self) -> list[str]:
        quotas = self._job.quotas
        if not any(name in quotas for name in CGROUP_QUOTAS):
            return []
        self.cgroup = Cgroup()
        self._cleanup.callback(self.cgroup.remove)
        ours = 2 if self._job.layout.owner is None else 3  # init, and bubblewrap once or twice
        processes = quotas.get("processes", 4_000_000) + ours
        self.cgroup.create(self._job.cgroup, quotas.get("memory_bytes", 1 << 60), processes)
        return self.cgroup.joining_command()

    def _spawn(self, arguments: list[str], lent: Descriptors) -> None:
        self._errors, errors = pipe(self._descriptors, lent)
        self._process = subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            pass_fds=lent.numbers,
            cwd="/",
            env={"PATH": command.SYSTEM_PATH},
            start_new_session=True,
        )
        self._cleanup.callback(self._process.wait)
        self._cleanup.callback(self.control.close)  # at which init exits

    def _receive(self, descriptors: int) -> list[int]:
        """Init's next word that all is well, with the descriptors that come with it."""
        self.control.settimeout(_START_SECONDS)
        with contextlib.suppress(TimeoutError, ConnectionError):
            word, received, _, _ = socket.recv_fds(self.control, 1, descriptors)
            if word and len(received) == descriptors:
                self.control.settimeout(None)
                return received
        self._process.kill()
        self._process.wait()
        os.set_blocking(self._errors, False)
        said = b""
        with contextlib.suppress(BlockingIOError):
            said = os.read(self._errors, 65_536)
        raise remedies.failed_start(said.decode(errors="replace"))

    def _orders_for_the_command(self) -> dict[str, object]:
        job = self._job
        # A core limit of 1, unlike 0, also keeps a crash away from the host's crash reporter.
        limits = {resource.RLIMIT_CORE: 1}
        if "open_files" in job.quotas:
            limits[resource.RLIMIT_NOFILE] = job.quotas["open_files"]
        # As under nohup. Python ignores the other two for itself.
        ignored = {n for n in range(1, 32) if signal.getsignal(n) == signal.SIG_IGN}
        return {
            "arguments": [*map(os.fsencode, job.arguments)],
            "shown": printable(job.arguments[0]).encode(),
            "environment": {os.fsencode(k): os.fsencode(v) for k, v in job.environment().items()},
            "ignored": ignored - {signal.SIGPIPE, signal.SIGXFSZ},
            "limits": limits,
            "wall_seconds": job.quotas.get("wall_seconds"),
        }
