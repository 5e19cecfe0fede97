"""Finds the directories beneath which this process may make cgroups."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import re
import threading
from pathlib import Path, PurePosixPath

from safefetch.sandbox import systemd_scope
from safefetch.sandbox.errors import SandboxUnavailable

CGROUP_VARIABLE = "SAFEFETCH_CGROUP"
OWN = "self"

_PROC = Path("/proc/self")
_UNIFIED = ""  # how /proc/self/cgroup names the controllers of version 2
_V1_NEEDED = ("freezer", "memory", "pids", "cpuacct")
_V2_NEEDED = ("memory", "pids")
_APPLICATION_LEAF = "application.safefetch"

FIX = (
    "In a systemd service, set Delegate=yes. In a shell, log in as this user rather than with su, "
    "on a machine that has the dbus-user-session and libpam-systemd packages or their like. "
    f"Elsewhere, set {CGROUP_VARIABLE}={OWN} if the cgroup that the program runs in is its own "
    "to manage. Docker mounts cgroups read-only unless the container is --privileged. "
    "With cgroup v1, start the program in freezer, memory, pids and cpuacct cgroups that its "
    "user owns"
)


@dataclasses.dataclass(frozen=True)
class Hierarchy:
    version: int
    freezer_version: int
    parents: dict[str, str]  # by controller, the freezer first
    attaching_scope: systemd_scope.Scope | None = None  # if only systemd can move a process there


class _OwnScope:
    """The one scope that all of this process's sandboxes go in."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._found: tuple[systemd_scope.Scope, Path] | None = None

    def find(self, own: Path, mountinfo: str) -> Hierarchy:
        with self._lock:
            if self._found is None or not self._found[0].is_open():
                if systemd_scope.is_delegated(own):
                    return _unified(own, may_move=True)
                scope = systemd_scope.Scope(own)
                directory = Path(own_cgroups(mountinfo, scope.membership)[_UNIFIED])
                scope.kill_at_the_end(directory)
                self._found = scope, directory
            scope, directory = self._found
            shared = Path(os.path.commonpath([own, directory]))
            _check_no_limit_between(own, shared)
            found = _unified(directory, may_move=True)
        may_join = os.access(shared / "cgroup.procs", os.W_OK)
        return found if may_join else dataclasses.replace(found, attaching_scope=scope)


_own_scope = _OwnScope()


def unavailable(problem: object) -> SandboxUnavailable:
    return SandboxUnavailable(f"no cgroup to enforce the quotas: {problem}. {FIX}")


def own_cgroups(mountinfo: str, membership: str) -> dict[str, str]:
    """The directory of this process's cgroup for each mounted controller."""
    paths = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    directories = {}
    for line in mountinfo.splitlines():
        mount, _, filesystem = line.partition(" - ")
        if not filesystem.startswith(("cgroup ", "cgroup2 ")):
            continue
        root, mount_point = map(_unescape, mount.split(" ")[3:5])
        kind, _, options = filesystem.split(" ")
        for controller in [_UNIFIED] if kind == "cgroup2" else options.split(","):
            own = paths.get(controller)
            if own and own.is_relative_to(root) and ".." not in own.relative_to(root).parts:
                directories[controller] = str(mount_point / own.relative_to(root))
    return directories


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def find(configured: str | os.PathLike[str] | None) -> Hierarchy:
    """Stay within the caller's own limits, unless told otherwise."""
    choice = os.fspath(configured or os.environ.get(CGROUP_VARIABLE, "")).strip()
    if choice and choice.lower() != OWN:
        return _unified(Path(choice).absolute(), may_move=True)
    mountinfo, membership = (os.fsdecode((_PROC / n).read_bytes()) for n in ("mountinfo", "cgroup"))
    own = own_cgroups(mountinfo, membership)
    if "memory" in own:
        return _legacy(own)
    if _UNIFIED not in own:
        raise unavailable("no cgroup file system is mounted")
    parent = Path(own[_UNIFIED])
    if parent.name == _APPLICATION_LEAF:
        return _unified(parent.parent, may_move=True)
    may_move = bool(choice) or _is_delegated(parent)
    if not may_move and systemd_scope.is_available():
        return _own_scope.find(parent, mountinfo)
    return _unified(parent, may_move=may_move)


def _check_no_limit_between(own: Path, shared: Path) -> None:
    """A scope beside the application's cgroup must not be a way round limits set on that."""
    for directory in (own, *own.parents):
        if directory == shared:
            return
        for limit in (directory / name for name in ("memory.max", "memory.high", "cpu.max")):
            if limit.exists() and not limit.read_text().startswith("max"):
                raise unavailable(f"sandboxes would escape the limit in {limit}")


def _legacy(own: dict[str, str]) -> Hierarchy:
    def is_ours(controller: str) -> bool:
        return controller in own and os.access(own[controller], os.W_OK)

    # What version 1 has frozen survives SIGKILL, and would hang a container that is stopped.
    # Most such machines also mount version 2, with no controllers but with its freezer.
    freezer_version = 2 if is_ours(_UNIFIED) else 1
    if freezer_version == 2:
        own = {**own, "freezer": own[_UNIFIED]}
    if missing := [name for name in _V1_NEEDED if name not in own]:
        raise unavailable(f"the {missing[0]} controller is not mounted")
    fair = ["cpu"] if is_ours("cpu") else []  # no quota needs it, but it shares the cores out
    return Hierarchy(1, freezer_version, {name: own[name] for name in (*_V1_NEEDED, *fair)})


def _is_delegated(directory: Path) -> bool:
    """Whether systemd (251 or later) marked it as handed over with Delegate=yes."""
    try:
        return os.getxattr(directory, "user.delegate") == b"1"
    except OSError:
        return False


def _unified(parent: Path, *, may_move: bool) -> Hierarchy:
    if not (parent / "cgroup.controllers").exists():
        raise unavailable(f"{parent} is not a cgroup v2 directory")
    offered = (parent / "cgroup.controllers").read_text().split()
    if missing := [name for name in _V2_NEEDED if name not in offered]:
        raise unavailable(f"{parent} has no {missing[0]} controller")
    enabled = (parent / "cgroup.subtree_control").read_text().split()
    wanted = [name for name in (*_V2_NEEDED, "cpu") if name in offered and name not in enabled]
    if wanted:
        _enable(parent, wanted, may_move=may_move)
    return Hierarchy(2, 2, dict.fromkeys(_V1_NEEDED, str(parent)))


def _enable(parent: Path, controllers: list[str], *, may_move: bool) -> None:
    """A cgroup can give controllers to its children only once it holds no process itself."""
    for _ in range(10):  # a process may fork while its neighbours are being moved
        try:
            (parent / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in controllers))
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        else:
            return
        if not may_move:
            raise unavailable(f"{parent} holds processes and is not marked as delegated")
        leaf = parent / _APPLICATION_LEAF
        leaf.mkdir(exist_ok=True)
        for pid in (parent / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                (leaf / "cgroup.procs").write_text(pid)
    raise unavailable(f"{parent} holds processes that could not be moved")
