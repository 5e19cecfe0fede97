"""Finds the files that a program needs in order to run, when it lives outside the system's."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator

# Never a whole prefix: it may be a project's own folder, or hold a token in pip.conf or etc/npmrc.
_PREFIX_ENTRIES = ("bin", "include", "lib", "lib64", "libexec", "pyvenv.cfg", "share", "ssl")
_VERSION_MANAGER_ENTRIES = (
    *("bin", "installs", "lib", "libexec", "plugins", "shims", "version", "versions"),
    *("nodenv.d", "pyenv.d", "rbenv.d"),
)
# What a toolchain needs besides, by a path that only its kind of prefix holds: Go, Java, rustup.
_TOOLCHAIN_ENTRIES = {
    "pkg/tool": ("go.env", "pkg", "src", "VERSION"),
    "lib/jvm.cfg": ("conf", "release"),
    "bin/rustup": ("../.rustup",),
}


def paths_for(programs: list[str], homes: set[str]) -> Iterator[str]:
    """The programs that these names or paths run, their interpreters, and the libraries of each.

    A program may come from a hostile checkout, so whatever it points at counts only if it is
    itself a program, and a link among the libraries is not followed.
    """
    waiting, seen = list(programs), set()
    while waiting:
        found = shutil.which(waiting.pop())
        if found is None or (path := os.path.abspath(found)) in seen:
            continue
        seen.add(path)
        yield path
        waiting += _interpreters(path)
        for folder in {os.path.realpath(os.path.dirname(step)) for step in _link_chain(path)}:
            yield from _libraries_beside(folder, homes)
            waiting += _base_interpreter(os.path.dirname(folder))


def _link_chain(path: str) -> Iterator[str]:
    yield path
    while os.path.islink(path):
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.readlink(path))
        yield path


def _libraries_beside(folder: str, homes: set[str]) -> Iterator[str]:
    prefix, name = os.path.split(folder)
    before, modules, _ = f"{folder}/".partition("/node_modules/")
    if modules:
        yield before + "/node_modules"
    elif prefix in homes or name not in ("bin", "sbin", "shims"):
        return
    elif name == "shims":  # pyenv, rbenv, asdf and mise keep their versions beside these
        yield from _plain_entries(prefix, _VERSION_MANAGER_ENTRIES)
    elif prefix in (f"{home}/.local" for home in homes):  # its share folder is the user's data
        yield from _plain_entries(prefix, ("lib",))
    else:
        yield from _plain_entries(prefix, _PREFIX_ENTRIES)
        for sign, entries in _TOOLCHAIN_ENTRIES.items():
            if os.path.exists(f"{prefix}/{sign}"):
                yield from _plain_entries(prefix, entries)


def _plain_entries(prefix: str, names: tuple[str, ...]) -> Iterator[str]:
    for name in names:
        path = os.path.join(prefix, name)
        if not os.path.islink(path) or os.readlink(path) == "lib":  # as lib64 often is
            yield path


def _base_interpreter(prefix: str) -> Iterator[str]:
    """The Python that a virtual environment was made from, which it may hold only a copy of."""
    for line in _start_of(f"{prefix}/pyvenv.cfg").splitlines():
        key, _, value = line.partition("=")
        if key.strip() == "home":
            yield f"{prefix}/bin/python"
            yield f"{value.strip()}/python3"


def _interpreters(script: str) -> list[str]:
    """The programs that a script's first line names: two, when the first is env."""
    line = _start_of(script).partition("\n")[0]
    words = line.removeprefix("#!").split() if line.startswith("#!") else []
    if words and os.path.basename(words[0]) == "env":
        return [word for word in words if not word.startswith("-") and "=" not in word][:2]
    return words[:1]


def _start_of(path: str) -> str:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return ""
    with open(path, "rb") as file:
        return os.fsdecode(file.read(4096).partition(b"\0")[0])
