"""Looking at a sandbox from the host, and running programs as an ordinary user."""

import contextlib
import os
import sys
import textwrap
import time
from pathlib import Path

import safefetch
from safefetch.sandbox import cgroup, hierarchy

ORDINARY_USER = 65_519


def output(box, code):
    result = box.run(textwrap.dedent(code))
    assert result.ok, result
    return result.stdout.strip()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def is_running(pid):
    try:
        return status(pid)["State"][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def children(parent):
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if status(pid)["PPid"] == [str(parent)]:
                found.add(int(pid))
    return found


def footprint(box):
    """The host's ids for a sandbox's processes, and its cgroup directories."""
    group = box._jail.cgroup
    return sorted(group.processes()), list(group.directories)


@contextlib.contextmanager
def ordinary_user(*, delegated=True, needs=()):
    """What goes before a command to run it without root, in a cgroup made beneath ours."""
    if os.geteuid() != 0:
        yield []
        return
    own = hierarchy.own_cgroups(
        *(Path("/proc/self", n).read_text() for n in ("mountinfo", "cgroup"))
    )
    parents = {*hierarchy.find(None).parents.values(), own.get("freezer")} - {None}
    made = [Path(parent, f"ordinary-{os.getpid()}") for parent in parents]
    try:
        for directory in made:
            directory.mkdir()
            for name in ("", "cgroup.procs", "cgroup.subtree_control", "cgroup.threads", "tasks"):
                if delegated and (directory / name).exists():
                    os.chown(directory / name, ORDINARY_USER, ORDINARY_USER)
        yield [
            *cgroup.joining([str(directory / "cgroup.procs") for directory in made]),
            *("bwrap", "--dev-bind", "/", "/", "--cap-add", "ALL", *_past_private_folders(needs)),
            *("setpriv", f"--reuid={ORDINARY_USER}", f"--regid={ORDINARY_USER}"),
            *("--clear-groups", "--inh-caps=-all", "env", "HOME=/nonexistent"),
            f"{hierarchy.CGROUP_VARIABLE}={hierarchy.OWN}",
        ]
    finally:
        eventually(lambda: all(map(_removed, made)))


def _removed(directory):
    with contextlib.suppress(OSError):  # busy until its last process has gone
        for folder, _, _ in os.walk(directory, topdown=False):
            os.rmdir(folder)
    return not directory.exists()


def _past_private_folders(needs):
    """Mounts that let any user reach an interpreter or a checkout under root's home."""
    covers, binds = {}, []
    for path in (sys.base_prefix, sys.prefix, Path(safefetch.__file__).parent, *needs):
        path = Path(path).resolve()
        if private := [parent for parent in path.parents if not parent.stat().st_mode & 1]:
            covers[private[-1]] = ["--perms", "0755", "--tmpfs", str(private[-1])]
            binds += ["--dir", str(path.parent), "--ro-bind", str(path), str(path)]
    return [argument for cover in covers.values() for argument in cover] + binds
