"""The command that starts a sandbox: join the cgroup, stop being root, then bubblewrap."""

from __future__ import annotations

import marshal
import os
import random
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safefetch.sandbox import seccomp, view
from safefetch.sandbox.descriptors import Descriptors
from safefetch.sandbox.errors import SandboxUnavailable
from safefetch.sandbox.files import WORKING_DIRECTORY
from safefetch.sandbox.python_environment import PythonEnvironment
from safefetch.sandbox.view import Mount

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
INSTALL_BUBBLEWRAP = "install bubblewrap 0.8 or later (apt install bubblewrap, or with dnf)"
HOSTS = "127.0.0.1 localhost sandbox\n::1 localhost\n"

_UID_MAP = Path("/proc/self/uid_map")
# No account or container is given ids from these. A container maps only the second.
_UNUSED_IDS = (range(0x7000_0000, 0x7FFE_0000), range(65_520, 65_534))
_ISOLATE = (
    "--unshare-user --unshare-net --unshare-pid --unshare-ipc --unshare-uts --unshare-cgroup "
    "--disable-userns --cap-drop ALL --hostname sandbox --new-session --as-pid-1 --clearenv"
)
_KEEP_ONLY_SETUID = "--cap-drop ALL --cap-add CAP_SETUID --cap-add CAP_SETGID"
_MADE_UP_FILES = {
    "/etc/passwd": "root:x:0:0::/:/bin/sh\nsandbox:x:1000:1000::/tmp/sandbox.home:/bin/sh\n",
    "/etc/group": "root:x:0:\nsandbox:x:1000:\n",
    "/etc/hosts": HOSTS,
}
_LINKS = {
    "/dev/shm": "/tmp/sandbox.shm",  # one file system for everything writable, so one disk quota
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
}
_HOST_SECRETS = ("/proc/cmdline", "/proc/keys")
_MARSHAL_VERSION = 4  # which every Python 3 that may be inside can read
_LOADER = """\
import marshal
with open({}, 'rb') as file: code, arguments = marshal.loads(file.read())
exec(marshal.loads(code))
main(*arguments)"""


def find_program(name: str, fix: str, untrusted: Sequence[str] = ()) -> str:
    """A program that we run unconfined, so never one that PATH finds in an `untrusted` folder."""
    for folder in filter(os.path.isabs, os.get_exec_path()):
        if path := shutil.which(name, path=folder):
            steps = (os.path.realpath(step) for step in (Path(path), *Path(path).parents))
            if not (untrusted and any(view.is_within(step, untrusted) for step in steps)):
                return os.path.realpath(path)
    if path := shutil.which(name, path=SYSTEM_PATH):
        return os.path.realpath(path)
    raise SandboxUnavailable(f"{name} was not found: {fix}")


def unprivileged_id() -> int | None:
    """The host's user and group for a sandbox that root starts; None for any other caller.

    Each gets its own, since the kernel counts some resources, such as pipe buffers, by user.
    """
    if 0 not in os.getresuid():
        return None
    rows = [map(int, line.split()) for line in _UID_MAP.read_text().splitlines()]
    mapped = [range(first, first + count) for first, _, count in rows]
    for unused in _UNUSED_IDS:
        if any(unused[0] in ids and unused[-1] in ids for ids in mapped):
            return random.SystemRandom().choice(unused)
    raise SandboxUnavailable(
        "the caller is root in a user namespace that has no other user to switch to: "
        "map 65,536 ids into it, or run as an ordinary user"
    )


def isolation(uid: int = 1000, gid: int = 1000) -> list[str]:
    """The options for namespaces of its own, no capabilities and no terminal."""
    return [*_ISOLATE.split(), "--uid", str(uid), "--gid", str(gid)]


def running(
    lent: Descriptors, python: PythonEnvironment, module: str | Path, *arguments: object
) -> list[str]:
    """What follows an interpreter to make it call a file's `main(*arguments)`, ready compiled."""
    payload: Any = (python.compiled(module), arguments)
    return ["-c", _LOADER.format(lent.holding(marshal.dumps(payload, _MARSHAL_VERSION)))]


def bootstrap(lent: Descriptors, python: PythonEnvironment, *arguments: object) -> list[str]:
    """The command that runs `bootstrap.main(*arguments)`."""
    module = Path(__file__).with_name("bootstrap.py")
    return [python.executable, *running(lent, python, module, *arguments)]


def _environment(python: PythonEnvironment, chosen: Mapping[str, str]) -> dict[str, str]:
    return {
        "PATH": f"{os.path.dirname(python.executable)}:{SYSTEM_PATH}",
        "HOME": "/tmp/sandbox.home",
        "USER": "sandbox",
        "LANG": "C.UTF-8",
        **python.variables,
        **chosen,
    }


def _own_files(lent: Descriptors, files: Mapping[str, str]) -> list[Mount]:
    return [
        *(
            Mount("--file", str(lent.holding(os.fsencode(text))), path, text.startswith("#!"))
            for path, text in {**_MADE_UP_FILES, **files}.items()
        ),
        *(Mount("--symlink", target, path) for path, target in _LINKS.items()),
    ]


def own_proc(lent: Descriptors, files: Mapping[str, str]) -> list[str]:
    """The options for a /proc of its own, in which `files` are made up."""
    masks = [Mount("--dev-bind", "/dev/null", path) for path in _HOST_SECRETS if path not in files]
    masks += [
        Mount("--ro-bind-data", str(lent.holding(text.encode())), path)
        for path, text in files.items()
    ]
    return ["--proc", "/proc", *view.arguments(m for m in masks if os.path.exists(m.path))]


def packed(lent: Descriptors, options: list[str]) -> list[str]:
    """Options go through a descriptor, since anyone on the host can read a command line."""
    return ["--args", str(lent.holding(b"".join(os.fsencode(o) + b"\0" for o in options)))]


def switching_tools(untrusted: Sequence[str] = ()) -> list[str]:
    """The paths that a layout must hold for `switching_user`."""
    bwrap = find_program("bwrap", INSTALL_BUBBLEWRAP, untrusted)
    setpriv = find_program("setpriv", "install util-linux, or run as an ordinary user", untrusted)
    return [setpriv, bwrap, os.path.normpath(f"{bwrap}/../../lib")]


def switching_user(
    lent: Descriptors, layout: list[str], user: int, group: int, untrusted: Sequence[str] = ()
) -> list[str]:
    """What root puts before bubblewrap, to run it as another user among the files of `layout`.

    bubblewrap's --uid only relabels root, and a real user may not get past a private home to the
    interpreter. So root lays the files out, and the user is then isolated in them.
    """
    setpriv, bwrap, _ = switching_tools(untrusted)
    options = [*_KEEP_ONLY_SETUID.split(), *layout, "--bind", "/proc", "/proc", "--remount-ro", "/"]
    switch = [f"--reuid={user}", f"--regid={group}", "--clear-groups", "--inh-caps=-all"]
    return [bwrap, *packed(lent, options), setpriv, *switch]


def sandboxed(
    lent: Descriptors,
    *,
    user: int | None,
    python: PythonEnvironment,
    disk_bytes: int,
    files: Mapping[str, str],
    env: Mapping[str, str],
    read_only: Sequence[str],
) -> list[str]:
    """What goes before a command to isolate it. The descriptors that it names are in `lent`.

    `files` are made-up, read-only files by path. One that starts with "#!" can be run.
    """
    bwrap = find_program("bwrap", INSTALL_BUBBLEWRAP)
    tools = [] if user is None else switching_tools()
    in_proc = {path: text for path, text in files.items() if path.startswith("/proc/")}
    elsewhere = {path: text for path, text in files.items() if path not in in_proc}
    mounts = [*_own_files(lent, elsewhere), *view.mounts(python, [*read_only, *tools])]
    # Mounted before the rest, since the interpreter may be under /tmp.
    scratch = ["--perms", "1777", "--size", str(disk_bytes), "--tmpfs", "/tmp"]
    layout = [*scratch, *view.arguments(mounts)]

    stop_being_root = []
    if user is not None:
        stop_being_root = switching_user(lent, layout, user, user)
        layout = view.arguments(view.again(mounts))

    options = [*isolation(), "--seccomp", str(lent.holding(seccomp.program()))]
    options += [*layout, *own_proc(lent, in_proc), "--remount-ro", "/"]
    options += ["--dir", WORKING_DIRECTORY, "--chdir", WORKING_DIRECTORY]
    for name, value in _environment(python, env).items():
        options += ["--setenv", name, value]
    return [*stop_being_root, bwrap, *packed(lent, options)]
