"""One sandbox's cgroup, in version 1 or 2: its limits, its counters, its freezer and its end."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import signal
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from safefetch.sandbox import hierarchy
from safefetch.sandbox.descriptors import Descriptors
from safefetch.sandbox.errors import SandboxUnavailable

PREFIX = "safefetch-"
_NAME = re.compile(PREFIX + "[0-9a-f]{16}")  # exact, so that safefetch-proxy.service is never swept
_JOIN = 'while [ "$1" != -- ]; do echo 0 >"$1" || exit; shift; done; shift; exec "$@"'
_REMOVAL_SECONDS = 10
_SWEEP_SECONDS = 1

_ours: set[str] = set()  # spares the sweep from trying the locks that this process holds
os.register_at_fork(after_in_child=_ours.clear)


class Freezer(NamedTuple):
    file: str
    frozen: str
    thawed: str


_FREEZERS = {1: Freezer("freezer.state", "FROZEN", "THAWED"), 2: Freezer("cgroup.freeze", "1", "0")}


class Cgroup:
    """Each directory is locked while its owner lives, which is how a stale one is told apart."""

    def __init__(self) -> None:
        self.directories: list[str] = []  # the freezer's first
        self._descriptors = Descriptors()

    def create(
        self, beneath: str | os.PathLike[str] | None, memory_bytes: int, processes: int
    ) -> None:
        """`remove` must follow, even if this raises."""
        try:
            self._make_directories(hierarchy.find(beneath))
            self._configure(memory_bytes, processes)
        except OSError as error:
            if isinstance(error, SandboxUnavailable) or error.errno == errno.EMFILE:
                raise
            raise hierarchy.unavailable(error) from error

    def _make_directories(self, found: hierarchy.Hierarchy) -> None:
        self.version = found.version
        self._attaching_scope = found.attaching_scope
        self.freezer = _FREEZERS[found.freezer_version]
        self._is_hybrid = found.freezer_version != found.version
        for parent in dict.fromkeys(found.parents.values()):
            _sweep(parent, self.freezer)
            self.directories.append(self._make_locked(parent))
        made = dict(zip(dict.fromkeys(found.parents.values()), self.directories, strict=True))
        self._paths = {controller: made[parent] for controller, parent in found.parents.items()}

    def _configure(self, memory_bytes: int, processes: int) -> None:
        _write(self._paths["pids"], "pids.max", processes)
        self._limit_memory(self._paths["memory"], memory_bytes)

        v1 = self.version == 1
        self._freezer = self._open("freezer", self.freezer.file, os.O_WRONLY)
        self._cpu = self._open("cpuacct", "cpuacct.usage" if v1 else "cpu.stat")
        self._memory = self._open("memory", "memory.oom_control" if v1 else "memory.events")
        self._pids = self._open("pids", "pids.events")

    def _make_locked(self, parent: str) -> str:
        while True:  # another process's sweep can take a directory before it is locked
            path = os.path.join(parent, PREFIX + os.urandom(8).hex())
            os.mkdir(path, 0o700)
            with contextlib.suppress(FileNotFoundError):
                fcntl.flock(self._descriptors.keep(os.open(path, os.O_RDONLY)), fcntl.LOCK_EX)
                os.stat(path)
                _ours.add(path)
                return path

    def _limit_memory(self, path: str, limit: int) -> None:
        if self.version == 2:
            _write(path, "memory.max", limit)
            if os.path.exists(f"{path}/memory.swap.max"):
                _write(path, "memory.swap.max", 0)
            elif _has_swap():
                raise SandboxUnavailable("swap would get round the quota: boot with swapaccount=1")
            return
        _write(path, "memory.limit_in_bytes", limit)
        _write(path, "memory.oom_control", 0)  # kill rather than stall, whatever the parent does
        _write(path, "memory.swappiness", 0)
        # Version 1 counts socket buffers apart from all other memory.
        optional = {"memsw": limit, "kmem.tcp": limit // 4}
        for counter, share in optional.items():
            with contextlib.suppress(FileNotFoundError):
                _write(path, f"memory.{counter}.limit_in_bytes", share)

    def _open(self, controller: str, name: str, flags: int = os.O_RDONLY) -> int:
        return self._descriptors.keep(os.open(f"{self._paths[controller]}/{name}", flags))

    def joining_command(self) -> list[str]:
        """What goes before a command so that it is in the cgroup from its first instruction."""
        # Joining as a thread takes no system-wide lock, which can cost 20 ms.
        name = "tasks" if self.version == 1 else "cgroup.procs"
        joined = self.directories[1:] if self._is_hybrid else self.directories
        command = joining([f"{path}/{name}" for path in joined])
        if self._attaching_scope is None:
            return command
        return [*self._attaching_scope.attaching_command(os.path.basename(joined[0])), *command]

    def gather(self, pid: int) -> None:
        """Bring `pid` and all that have joined under the freezer, where it is a hierarchy apart.

        Done from outside, so that the wait for that lock overlaps the sandbox's start.
        """
        outside = {pid} if self._is_hybrid else set()
        while outside:
            for each in outside - self.processes():
                with contextlib.suppress(ProcessLookupError):
                    _write(self.directories[0], "cgroup.procs", each)
            outside = _processes(self._paths["pids"]) - self.processes()

    def cpu_seconds(self) -> float:
        if self.version == 1:
            return int(os.pread(self._cpu, 64, 0)) / 1e9
        return _counter(self._cpu, b"usage_usec") / 1e6

    def memory_kills(self) -> int:
        return _counter(self._memory, b"oom_kill")

    def refused_forks(self) -> int:
        return _counter(self._pids, b"max")

    def processes(self) -> set[int]:
        return _processes(self.directories[0])

    def freeze(self) -> None:
        os.pwrite(self._freezer, self.freezer.frozen.encode(), 0)

    def thaw(self) -> None:
        os.pwrite(self._freezer, self.freezer.thawed.encode(), 0)

    def kill(self, spare: Collection[int] = ()) -> None:
        """Kill every process but `spare`, and leave the cgroup thawed."""
        _kill(self.directories[0], self.freezer, spare)

    def signal_group(self, group: int, number: int) -> None:
        """Signal the process group that has the id `group` as the sandbox sees it."""
        self.freeze()  # so that a listed id still means the same process
        try:
            for pid in self.processes():
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    status = Path(f"/proc/{pid}/status").read_bytes()
                    ids = status.partition(b"\nNSpgid:")[2].partition(b"\n")[0].split()
                    if len(ids) > 1 and int(ids[-1]) == group:
                        os.kill(pid, number)
        finally:
            self.thaw()

    def remove(self) -> None:
        deadline = time.monotonic() + _REMOVAL_SECONDS
        with self._descriptors:
            for path in self.directories:
                _ours.discard(path)
                _remove(path, self.freezer, deadline)


def joining(membership_files: list[str]) -> list[str]:
    """A shell that joins cgroups by writing 0 to each file, then becomes the command after it."""
    return ["/bin/sh", "-c", _JOIN, "safefetch-sandbox", *membership_files, "--"]


def _has_swap() -> bool:
    swaps = Path("/proc/swaps")
    return swaps.exists() and len(swaps.read_bytes().splitlines()) > 1


def _write(directory: str, name: str, value: object) -> None:
    with open(os.open(f"{directory}/{name}", os.O_WRONLY), "wb", buffering=0) as file:
        file.write(str(value).encode())


def _counter(descriptor: int, name: bytes) -> int:
    words = os.pread(descriptor, 4096, 0).split()
    return int(words[words.index(name) + 1])


def _processes(directory: str) -> set[int]:
    # A process in another pid namespace is listed as 0, which to kill() means our own group.
    return set(map(int, Path(directory, "cgroup.procs").read_bytes().split())) - {0}


def _kill(directory: str, freezer: Freezer, spare: Collection[int] = ()) -> None:
    # Frozen processes cannot exit, so a listed id still means the same process when it is killed.
    # Under version 1 they die only once thawed, and only one directory has a freezer.
    with contextlib.suppress(FileNotFoundError):
        _write(directory, freezer.file, freezer.frozen)
    try:
        for pid in _processes(directory).difference(spare):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    finally:
        with contextlib.suppress(FileNotFoundError):
            _write(directory, freezer.file, freezer.thawed)


def _remove(directory: str, freezer: Freezer, deadline: float) -> None:
    """Empty and remove a directory. One that is still busy at the deadline is swept later."""
    with contextlib.suppress(OSError):
        while True:
            try:
                return os.rmdir(directory)
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
            _kill(directory, freezer)
            if time.monotonic() > deadline:
                return None
            time.sleep(0.002)


def _sweep(parent: str, freezer: Freezer) -> None:
    """Remove what applications that have died left beneath `parent`."""
    deadline = time.monotonic() + _SWEEP_SECONDS
    for name in os.listdir(parent):
        if _NAME.fullmatch(name) and (path := os.path.join(parent, name)) not in _ours:
            with contextlib.suppress(OSError), Descriptors() as held:
                fcntl.flock(held.keep(os.open(path, os.O_RDONLY)), fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(path, freezer, deadline)
