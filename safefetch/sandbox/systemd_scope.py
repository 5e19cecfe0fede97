"""Asks systemd for a delegated cgroup, where the application was not started in one.

The application itself stays where it is: moved out of its login session, it would be stopped at
logout. A small shell holds the new scope open instead, and ends it when the application ends.
"""

from __future__ import annotations

import itertools
import os
import shlex
import subprocess
import weakref
from pathlib import Path

from safefetch.rules.text import printable
from safefetch.sandbox.descriptors import Descriptors, pipe

_RUNNING_MARK = Path("/run/systemd/system")
_PATH = "/usr/bin:/bin:/run/current-system/sw/bin"
# Only root may move a process between a login session and the user's own cgroups, so systemd is
# asked to. The shell waits for that, and then becomes the command.
_ATTACH = """\
XDG_RUNTIME_DIR=$1 busctl --user call org.freedesktop.systemd1 /org/freedesktop/systemd1 \\
org.freedesktop.systemd1.Manager AttachProcessesToUnit ssau "$2" "$3" 1 $$ >&2 || exit
shift 3; exec "$@"
"""


class ScopeRefused(OSError):
    """systemd gave no scope."""


class Scope:
    """A delegated scope that lasts as long as this process.

    Attributes:
        name: The unit's name, which is also its cgroup's.
        membership: The holder's /proc/self/cgroup.
    """

    def __init__(self, own_cgroup: Path) -> None:
        self.name = f"safefetch-{os.getpid()}-{os.urandom(4).hex()}.scope"
        options = [
            "--scope",
            "--quiet",
            "--collect",
            "--no-ask-password",
            "--property=Delegate=yes",
        ]
        options += [f"--unit={self.name}", "--description=safefetch sandboxes"]
        options += _slice_option(own_cgroup) if os.geteuid() == 0 else ["--user"]
        lifeline = Descriptors()
        with Descriptors() as lent:
            commands, self._commands = pipe(lent, lifeline)
            try:
                self._holder = subprocess.Popen(
                    ["systemd-run", *options, "/bin/sh"],
                    stdin=commands,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    cwd="/",
                    env=_environment(),
                    start_new_session=True,
                )
            except BaseException:
                lifeline.close()
                raise
            self.close = weakref.finalize(self, _end, os.getpid(), lifeline, self._holder)
            os.write(self._commands, b"cat /proc/self/cgroup; exec >/dev/null 2>&1\n")
        assert self._holder.stdout is not None
        with self._holder.stdout as output:  # systemd-run gives up by itself after 25 seconds
            self.membership = os.fsdecode(output.read())
        if not self.membership.rstrip().endswith(f"/{self.name}"):
            self.close()
            raise ScopeRefused(f"systemd gave no scope ({printable(self.membership.strip(), 300)})")

    def is_open(self) -> bool:
        return self._holder.poll() is None

    def kill_at_the_end(self, directory: Path) -> None:
        """Have the holder end all that is in the scope, even if a watchdog was killed."""
        kill = f"echo 1 >{shlex.quote(str(directory / 'cgroup.kill'))}"
        os.write(self._commands, os.fsencode(f"trap {shlex.quote(kill)} EXIT\n"))

    def attaching_command(self, child: str) -> list[str]:
        """What goes before a command so that systemd moves it into the scope's cgroup `child`."""
        arguments = [_runtime_directory(), self.name, f"/{child}"]
        return ["/bin/sh", "-c", _ATTACH, "safefetch-sandbox", *arguments]


def is_available() -> bool:
    return _RUNNING_MARK.is_dir()


def is_delegated(cgroup: Path) -> bool:
    """Whether its unit has Delegate=yes. Older managers, and users' own, leave no mark of that."""
    if not os.access(cgroup, os.W_OK) or cgroup.suffix not in (".service", ".scope"):
        return False
    manager = "--user" if any(part.startswith("user@") for part in cgroup.parts) else "--system"
    question = ["systemctl", manager, "show", "--value", "--property=Delegate", "--", cgroup.name]
    return subprocess.run(question, capture_output=True, env=_environment()).stdout == b"yes\n"


def _environment() -> dict[str, str]:
    return {"PATH": _PATH, "XDG_RUNTIME_DIR": _runtime_directory()}


def _runtime_directory() -> str:
    return f"/run/user/{os.geteuid()}"  # the variable may be unset, or another user's after `su`


def _slice_option(own_cgroup: Path) -> list[str]:
    """Root's scope goes in the slice that the application is in, and so within its limits."""
    parts = itertools.dropwhile(lambda part: not part.endswith(".slice"), own_cgroup.parts)
    slices = list(itertools.takewhile(lambda part: part.endswith(".slice"), parts))
    return [f"--slice={slices[-1]}"] if slices else []


def _end(owner: int, lifeline: Descriptors, holder: subprocess.Popen[bytes]) -> None:
    if owner == os.getpid():
        lifeline.close()
        holder.wait()
