"""Finds out what this machine can enforce by trying each part, then each quota."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from safefetch import Policy
from safefetch.sandbox.errors import SandboxError
from safefetch.sandbox.python_environment import own_environment
from safefetch.sandbox.quotas import QuotaName, Quotas
from safefetch.sandbox.sandbox import Sandbox

if sys.platform == "linux":
    from safefetch.sandbox import command, remedies, seccomp
    from safefetch.sandbox.cgroup import Cgroup
    from safefetch.sandbox.descriptors import Descriptors

# Each program ends by itself, having used little, if its quota turns out not to hold.
_TRIALS: dict[QuotaName, tuple[float, str]] = {
    "cpu_seconds": (0.05, "import time\nwhile time.process_time() < 1: pass"),
    "memory_bytes": (32 << 20, "data = b'x' * (96 << 20)"),
    "processes": (2, "import subprocess\nfor _ in range(4): subprocess.Popen(['sleep', '5'])"),
    "open_files": (16, "files = [open('/dev/null') for _ in range(32)]"),
    "disk_bytes": (1 << 20, "open('file', 'wb').write(bytes(2 << 20))"),
    "wall_seconds": (0.05, "import time\ntime.sleep(2)"),
    "output_bytes": (100, "print('x' * 1000)"),
}
_UNLISTED_REQUEST = "import urllib.request\nurllib.request.urlopen('http://unlisted.invalid/')"


class Finding(NamedTuple):
    subject: str
    ok: bool
    detail: str  # what was found, or what is wrong and how to fix it


def diagnose(cgroup: str | None = None) -> Iterator[Finding]:
    """Report every part that is missing, not only the first."""
    if sys.platform != "linux":
        yield Finding("system", False, "the sandbox needs Linux: use a Linux virtual machine")
        return
    yield Finding("system", True, f"Linux {os.uname().release}")
    tools = [_try("bubblewrap", _bubblewrap), _try("seccomp", _seccomp)]
    parts = [*tools, _try("cgroup", lambda: _cgroup(cgroup))]
    if all(tool.ok for tool in tools):
        parts.append(_try("namespaces", _namespaces))
    yield from parts
    if all(part.ok for part in parts):
        for name in _TRIALS:
            yield _try(name, functools.partial(_quota, name, cgroup))
        yield _try("egress", lambda: _egress(cgroup))


def _try(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, True, check())
    except (OSError, ImportError, subprocess.SubprocessError) as error:
        return Finding(subject, False, str(error))


def _bubblewrap() -> str:
    path = command.find_program("bwrap", command.INSTALL_BUBBLEWRAP)
    version = subprocess.check_output([path, "--version"], text=True, timeout=30).strip()
    return f"{version} at {path}"


def _seccomp() -> str:
    seccomp.program()
    return "the allowlist of system calls was built"


def _cgroup(configured: str | None) -> str:
    cgroup = Cgroup()
    try:
        cgroup.create(configured, Quotas().memory_bytes, Quotas().processes)
        parents = ", ".join(map(os.path.dirname, cgroup.directories))
    finally:
        cgroup.remove()
    return f"version {cgroup.version}, beneath {parents}"


def _namespaces() -> str:
    user, python = command.unprivileged_id(), own_environment()
    with Descriptors() as lent:
        isolate = command.sandboxed(
            lent, user=user, python=python, disk_bytes=1 << 20, files={}, env={}, read_only=()
        )
        arguments = [*isolate, python.executable, "-c", ""]
        done = subprocess.run(
            arguments, pass_fds=lent.numbers, env={}, capture_output=True, timeout=60
        )
    if done.returncode:
        raise remedies.failed_start(done.stderr.decode(errors="replace"))
    return "code runs as " + ("this user" if user is None else "an unused user, not as root")


def _quota(name: QuotaName, cgroup: str | None) -> str:
    limit, program = _TRIALS[name]
    limits: dict[str, Any] = {name: limit}
    with Sandbox(quotas=Quotas(**limits), cgroup=cgroup) as box:
        result = box.run(program)
    if not (result.truncated if name == "output_bytes" else result.exceeded == name):
        raise SandboxError(f"a program over this quota was not stopped by it: {result}")
    return "enforced"


def _egress(cgroup: str | None) -> str:
    with Sandbox(Policy(allow_hosts=[]), cgroup=cgroup) as box:
        result = box.run(_UNLISTED_REQUEST)
    if not result.refused:
        raise SandboxError(f"a request did not reach the proxy: {result.stderr[-200:]}")
    return "the proxy refused an unlisted host"
