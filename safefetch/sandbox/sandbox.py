"""`Sandbox`: an interpreter for code that you do not trust."""

from __future__ import annotations

import codecs
import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self, Unpack

from safefetch import Policy
from safefetch.sandbox import messages
from safefetch.sandbox.errors import SandboxError, SandboxUnavailable
from safefetch.sandbox.files import Name, Workspace
from safefetch.sandbox.quotas import Quotas
from safefetch.sandbox.result import AuditRecord, Result
from safefetch.sandbox.settings import Options, Settings
from safefetch.sandbox.traffic import Traffic

if TYPE_CHECKING:
    from safefetch.sandbox.egress import Egress
if sys.platform == "linux":
    from safefetch.sandbox.cell import Cell
    from safefetch.sandbox.jail import Jail

logger = logging.getLogger("safefetch.sandbox")


class Sandbox:
    """Runs cells of Python whose state lasts until the sandbox is closed.

    Without a `policy` the code has no network. With one, it reaches what the policy allows
    through a proxy, and nothing else. Calls from several threads take turns.
    """

    def __init__(
        self, policy: Policy | None = None, quotas: Quotas | None = None, **options: Unpack[Options]
    ) -> None:
        self.id = os.urandom(8).hex()
        self._settings = Settings(policy=policy, quotas=quotas or Quotas(), **options)
        self._jail: Jail | None = None
        self._release: weakref.finalize[..., Sandbox]
        self._egress: Egress | None = None
        self._cells = self._open_turns = 0
        self._closed = False
        self._lock = threading.RLock()  # a callback or a signal handler may use the sandbox
        self._owner = os.getpid()

    def __enter__(self) -> Self:
        with self._turn():
            return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, code: str, *, cancel: threading.Event | None = None) -> Result:
        """Run one cell. Whatever the code does, it gives a `Result` rather than raising.

        Setting `cancel` from another thread kills the cell.
        """
        source = messages.encode_source(code)
        with self._turn() as jail:
            if not jail.alive:
                raise SandboxError("this sandbox was killed: start a new one")
            if cancel is not None and cancel.is_set():
                raise SandboxError("the cell was cancelled before it started")
            self._cells += 1
            spenders = (jail.cgroup, self._egress)
            cell = Cell(jail, self._cells, [each.cpu_seconds for each in spenders if each])
            try:
                cell.run(source, lambda: self._closed or (cancel is not None and cancel.is_set()))
            finally:
                traffic = self._egress.take_traffic() if self._egress else Traffic()
                result = _result(cell, traffic)
                self._audit(source, cell, result, traffic)
            return result

    def write_file(self, name: Name, data: bytes | str) -> None:
        """Put a file in the working directory, making its folders. Text is saved as UTF-8."""
        with self._turn() as jail:
            Workspace(jail.scratch).write(name, data.encode() if isinstance(data, str) else data)

    def read_file(self, name: Name, *, max_bytes: int | None = None) -> bytes:
        """A regular file of the working directory, of at most `max_bytes` or `disk_bytes`."""
        with self._turn() as jail:
            limit = jail.quotas.disk_bytes if max_bytes is None else max_bytes
            return Workspace(jail.scratch).read(name, limit)

    def list_files(self) -> list[str]:
        """The regular files under the working directory. The names are untrusted."""
        with self._turn() as jail:
            return Workspace(jail.scratch).names()

    def close(self) -> None:
        """End every process and discard every file. A cell that is running is killed."""
        self._closed = True
        # From `on_decision`, waiting for the cell could be waiting for the proxy.
        if self._owner == os.getpid() and not (self._egress and self._egress.is_calling()):
            with self._lock:
                self._release_if_closed()

    def _release_if_closed(self) -> None:
        if self._closed and self._jail is not None and not self._open_turns:
            self._release()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Jail]:
        if self._owner != os.getpid():
            raise SandboxError("a sandbox belongs to the process that made it, not to a fork")
        with self._lock:
            if self._closed or (self._jail is not None and not self._release.alive):
                raise SandboxError("the sandbox is closed")
            self._open_turns += 1
            try:
                yield self._jail or self._start()
            finally:
                self._open_turns -= 1
                self._release_if_closed()

    def _start(self) -> Jail:
        if sys.platform != "linux":
            raise SandboxUnavailable("the sandbox needs Linux: run it in a Linux virtual machine")
        settings = self._settings
        with contextlib.ExitStack() as stack:
            jail = Jail(settings.quotas)
            stack.callback(jail.close)
            if settings.policy is None:
                jail.start(settings.cgroup, settings.env, settings.shared_paths, proxy_port=0)
            else:
                from safefetch.sandbox import egress

                self._egress = egress.Egress(settings.policy, settings)
                env = {**egress.ENVIRONMENT, **settings.env}
                jail.start(settings.cgroup, env, settings.shared_paths, egress.PORT)
                stack.callback(self._egress.close)
                self._egress.start(jail.listener.dup())
            # Also when the sandbox is dropped, or the application exits, without a close.
            self._release = weakref.finalize(self, _close_in, self._owner, stack.pop_all())
        self._jail = jail
        return jail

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
            output_bytes=len(cell.stdout) + len(cell.stderr),
            allowed=traffic.allowed.counts,
            refused=traffic.refused.counts,
        )
        logger.info("%s", json.dumps(dataclasses.asdict(record)), extra={"audit": record})
        if on_audit is not None:
            on_audit(record)


def _close_in(owner: int, stack: contextlib.ExitStack) -> None:
    if owner == os.getpid():
        stack.close()


def _result(cell: Cell, traffic: Traffic) -> Result:
    # A character that the output quota cut in two is left out rather than shown as damaged.
    whole = cell.exceeded != "output_bytes"
    decoder = codecs.getincrementaldecoder("utf-8")
    return Result(
        stdout=decoder("replace").decode(cell.stdout, whole),
        stderr=decoder("replace").decode(cell.stderr, whole),
        ok=cell.exit_code == 0 and cell.exceeded is None,
        exceeded=cell.exceeded,
        exit_code=cell.exit_code,
        state_lost=cell.state_lost,
        cpu_seconds=cell.cpu_seconds,
        wall_seconds=cell.wall_seconds,
        allowed=tuple(traffic.allowed.decisions),
        refused=tuple(traffic.refused.decisions),
        stdout_bytes=bytes(cell.stdout),
    )
