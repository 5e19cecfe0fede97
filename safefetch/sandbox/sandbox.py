"""`Sandbox`: an interpreter for code that you do not trust."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import inspect
import json
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Self, TypeVar, Unpack

from safefetch import Policy
from safefetch.rules.text import printable
from safefetch.sandbox import messages
from safefetch.sandbox.errors import SandboxError, SandboxUnavailable
from safefetch.sandbox.files import Name, Workspace
from safefetch.sandbox.output import OnOutput
from safefetch.sandbox.python_environment import find_environment
from safefetch.sandbox.quotas import Quotas
from safefetch.sandbox.result import AuditRecord, Result
from safefetch.sandbox.settings import SandboxOptions, SandboxSettings
from safefetch.sandbox.traffic import Traffic
from safefetch.sandbox.uninterrupted import uninterrupted

if TYPE_CHECKING:
    from safefetch.sandbox.egress import Egress
if sys.platform == "linux":
    from safefetch.sandbox.cell import Cell
    from safefetch.sandbox.cell_setup import cell_setup, preload_source
    from safefetch.sandbox.jail import Jail

T = TypeVar("T")
logger = logging.getLogger("safefetch.sandbox")

_PRELOAD_QUOTAS = Quotas(cpu_seconds=300, wall_seconds=300)


class Sandbox:
    """Runs cells of Python, as a notebook does. Their state lasts until the sandbox is closed.

    It starts on `start`, on entering a `with` block or at its first use. Calls from several
    threads take turns.

    Args:
        policy: What the code may reach, through a proxy. It must have `allow_hosts`. Without a
            policy the code has no network.
        quotas: What the code may use.

    Raises:
        PolicyError: The policy has no `allow_hosts`.
        TypeError: An option is unknown or of the wrong type.
        ValueError: An option has a value that cannot work.

    Attributes:
        id: A random name, which its audit records carry.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        quotas: Quotas | None = None,
        **options: Unpack[SandboxOptions],
    ) -> None:
        self.id = os.urandom(8).hex()
        self._settings = SandboxSettings(policy=policy, quotas=quotas or Quotas(), **options)
        self._jail: Jail | None = None
        self._release: weakref.finalize[..., Sandbox]
        self._egress: Egress | None = None
        self._cells = 0
        self._interrupts: list[bool] | None = None  # a list while a cell runs
        self._closed = self._in_use = False
        self._lock = threading.RLock()  # a callback or a signal handler may use the sandbox
        self._owner = os.getpid()

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            if self._jail is not None:  # an interrupt came, and nothing will call `__exit__`
                self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        """Whether it has started, and has been neither closed nor found to be killed."""
        return not self._closed and self._jail is not None and self._jail.alive

    def start(self) -> Self:
        """Start now and import the `preload` modules, so that the first cell need not wait.

        Returns:
            The sandbox itself.

        Raises:
            SandboxUnavailable: This machine cannot enforce the sandbox. The message has the fix.
            SandboxError: The sandbox is closed, or a `preload` module could not be imported.
        """
        self._in_turn(self._started)
        return self

    def run(
        self, code: str, *, on_output: OnOutput | None = None, cancel: threading.Event | None = None
    ) -> Result:
        """Run one cell.

        Args:
            code: Python, of at most 10 MB. It may use `await`, `!command` and `%pip`.
            on_output: Called on this thread with each piece of output as it comes, up to
                `output_bytes`. The cell is paused meanwhile. If it raises, the cell is killed.
            cancel: An event that kills the cell when another thread sets it.

        Returns:
            What the cell did. Whatever that is, it gives a `Result` rather than an error.

        Raises:
            SandboxUnavailable: This machine cannot enforce the sandbox.
            SandboxError: The sandbox is closed or was killed, or `cancel` was already set.
            ValueError: The code is too long.
        """
        source = messages.encode_source(code)
        if inspect.iscoroutinefunction(on_output):
            raise TypeError("on_output must be a plain function, or use AsyncSandbox")

        def run_alone() -> Result:
            if self._interrupts is not None:
                raise SandboxError("a cell is running, and its callback cannot run another")
            try:
                interrupts = self._interrupts = []
                return self._run(source, on_output, cancel, lambda: bool(interrupts))
            finally:
                self._interrupts = None

        return self._in_turn(run_alone)

    def interrupt(self) -> bool:
        """Raise `KeyboardInterrupt` in the running cell, which keeps its variables.

        A cell that has not stopped a second later is killed. This can be called from any thread,
        and does not wait: the call of `run` returns the result.

        Returns:
            Whether a cell was running. If none was, nothing happens.
        """
        if (interrupts := self._interrupts) is not None:
            interrupts.append(True)
        return interrupts is not None

    def write_file(self, name: Name, data: bytes | str) -> None:
        """Put a file in the working directory, making its folders. Text is saved as UTF-8.

        Raises:
            SandboxError: The file does not fit in `disk_bytes`, or its path leads through a link.
            ValueError: The name leads outside the working directory.
        """
        content = data.encode() if isinstance(data, str) else data
        self._with_files(lambda files: files.write(name, content))

    def read_file(self, name: Name, *, max_bytes: int | None = None) -> bytes:
        """A regular file of the working directory, of at most `max_bytes` or `disk_bytes`.

        Raises:
            FileNotFoundError: There is no such file.
            SandboxError: It is too large, is not a regular file, or is reached through a link.
            ValueError: The name leads outside the working directory.
        """
        limit = self._settings.quotas.disk_bytes if max_bytes is None else max_bytes
        return self._with_files(lambda files: files.read(name, limit))

    def list_files(self) -> list[str]:
        """The regular files under the working directory. The names are untrusted.

        Raises:
            SandboxError: There are over 10,000 entries, or they are nested too deeply.
        """
        return self._with_files(Workspace.names)

    def close(self) -> None:
        """End every process and discard every file. A cell that is running is killed."""
        self._closed = True
        # From `on_decision`, waiting for the cell could be waiting for the proxy.
        if self._owner == os.getpid() and not (self._egress and self._egress.is_calling()):
            with self._lock:
                self._release_if_closed()

    def _release_if_closed(self) -> None:
        if self._closed and self._jail is not None and not self._in_use and self._release.alive:
            uninterrupted(self._release)

    def _in_turn(self, work: Callable[[], T]) -> T:
        """Not a context manager, which an interrupt can leave entered and never exit."""
        if self._owner != os.getpid():
            raise SandboxError("a sandbox belongs to the process that made it, not to a fork")
        with self._lock:
            if self._closed or (self._jail is not None and not self._release.alive):
                raise SandboxError("the sandbox is closed")
            was_in_use = self._in_use
            try:
                self._in_use = True
                return work()
            finally:
                self._in_use = was_in_use
                self._release_if_closed()

    def _with_files(self, work: Callable[[Workspace], T]) -> T:
        def in_workspace() -> T:
            workspace = Workspace(self._started().scratch)
            return uninterrupted(lambda: work(workspace))

        return self._in_turn(in_workspace)

    def _started(self) -> Jail:
        if self._jail is not None:
            return self._jail
        jail = uninterrupted(self._start)
        if self._settings.preload:
            self._preload(jail)
        return jail

    def _start(self) -> Jail:
        if sys.platform != "linux":
            raise SandboxUnavailable("the sandbox needs Linux: run it in a Linux virtual machine")
        settings = self._settings
        python = find_environment(settings.python)
        with contextlib.ExitStack() as stack:
            jail = Jail(settings.quotas)
            stack.callback(jail.close)
            env, network = settings.env, None
            if settings.policy is not None:
                from safefetch.sandbox.egress import egress_for

                self._egress = egress_for(settings.policy, settings)
                network = self._egress.network
                env = {**network.variables, **env}
            setup = cell_setup(python, settings.quotas, env)
            jail.start(
                settings.cgroup,
                python=python,
                program=setup.program,
                files=setup.files,
                env=setup.env,
                read_only=settings.shared_paths,
                network=network,
            )
            if self._egress is not None:
                stack.callback(self._egress.close)
                jail.wake()  # the interpreter starts while the proxy does
                self._egress.start(jail.take_sockets())
            # Also when the sandbox is dropped, or the application exits, without a close.
            self._release = weakref.finalize(self, _close_in, self._owner, stack.pop_all())
        self._jail = jail
        return jail

    def _preload(self, jail: Jail) -> None:
        cell = Cell(jail, 0, _PRELOAD_QUOTAS, [jail.cgroup.cpu_seconds])
        cell.run(preload_source(self._settings.preload), lambda: self._closed, lambda: False)
        result = cell.result(self._take_traffic())
        if not result.ok:
            self._closed = True
            reason = result.exceeded or result.error or f"exit code {result.exit_code}"
            raise SandboxError(f"preload failed in the sandbox: {printable(reason)}")

    def _run(
        self,
        source: bytes,
        on_output: OnOutput | None,
        cancel: threading.Event | None,
        interrupted: Callable[[], bool],
    ) -> Result:
        jail = self._started()
        if not jail.alive:
            raise SandboxError("this sandbox was killed: start a new one")
        if cancel is not None and cancel.is_set():
            raise SandboxError("the cell was cancelled before it started")

        def cancelled() -> bool:
            return self._closed or (cancel is not None and cancel.is_set())

        self._cells += 1
        clocks = [each.cpu_seconds for each in (jail.cgroup, self._egress) if each]
        cell = Cell(jail, self._cells, self._settings.quotas, clocks, on_output)
        try:
            cell.run(source, cancelled, interrupted)
        finally:
            traffic = self._take_traffic()
            result = cell.result(traffic)
            self._audit(source, cell, result, traffic)
        return result

    def _take_traffic(self) -> Traffic:
        return self._egress.take_traffic() if self._egress else Traffic()

    def _audit(self, source: bytes, cell: Cell, result: Result, traffic: Traffic) -> None:
        on_audit = self._settings.on_audit
        if on_audit is None and not logger.isEnabledFor(logging.INFO):
            return
        record = AuditRecord(
            sandbox=self.id,
            cell=self._cells,
            code_sha256=hashlib.sha256(source).hexdigest(),
            ok=result.ok,
            exceeded=result.exceeded,
            exit_code=result.exit_code,
            state_lost=result.state_lost,
            cpu_seconds=round(result.cpu_seconds, 6),
            wall_seconds=round(result.wall_seconds, 6),
            output_bytes=cell.bytes_written,
            allowed=traffic.allowed.counts,
            refused=traffic.refused.counts,
        )
        logger.info("%s", json.dumps(dataclasses.asdict(record)), extra={"audit": record})
        if on_audit is not None:
            self._interrupts = None  # the cell is over, so the callback may run another
            on_audit(record)


def _close_in(owner: int, stack: contextlib.ExitStack) -> None:
    if owner == os.getpid():
        uninterrupted(stack.close)
