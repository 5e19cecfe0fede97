"""What a command must be kept from when it runs with root's user id, though with no capability."""

from __future__ import annotations

import os
import stat

from safefetch.sandbox.errors import SandboxUnavailable
from safefetch.sandbox.exec import init

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")  # what bubblewrap's --dev shares
_CLONE_NEWNS = 0x2_0000
_MS_REMOUNT, _MS_BIND, _MS_RECURSIVE_SLAVE = 0x20, 0x1000, 0x8_4000


def private_in_proc() -> list[str]:
    """The kernel's files that only root may read."""
    with os.scandir("/proc") as entries:
        files = [entry for entry in entries if not entry.name.isdigit() and entry.is_file()]
    return [entry.path for entry in files if not entry.stat().st_mode & stat.S_IROTH]


def protect_devices() -> None:
    """Make the shared devices read-only mounts, for this process and those that it starts.

    Root owns the host's /dev/null, and could change its mode with no capability at all.
    """
    try:
        init.call("unshare", _CLONE_NEWNS)
    except PermissionError:
        raise SandboxUnavailable(
            "root needs CAP_SYS_ADMIN to confine a command: run it as an ordinary user"
        ) from None
    init.call("mount", None, b"/", None, _MS_RECURSIVE_SLAVE, None)
    for path in (f"/dev/{name}".encode() for name in _DEVICES):
        kept = os.statvfs(path).f_flag & (os.ST_NOSUID | os.ST_NOEXEC)
        init.call("mount", path, path, None, _MS_BIND, None)
        init.call("mount", None, path, None, _MS_BIND | _MS_REMOUNT | os.ST_RDONLY | kept, None)
