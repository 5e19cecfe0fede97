"""Which of the host's files a sandbox sees, all read-only, as bubblewrap arguments."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from safefetch.sandbox.python_environment import PythonEnvironment

# Not the whole of /usr or of a prefix: applications live in /usr/src/app, a virtual environment
# may be the project's own folder, and its pip.conf may hold a token.
_SYSTEM_FOLDERS = ("bin", "sbin", "lib", "lib64", "libexec", "share")
_PREFIX_ENTRIES = ("bin", "lib", "lib64", "pyvenv.cfg")
_ENVIRONMENT_ENTRIES = ("share", "ssl")
_ETC_ENTRIES = (
    "alternatives",
    "ca-certificates/extracted",
    "crypto-policies",
    "fonts",
    "ld.so.cache",
    "mime.types",
    "os-release",
    "pki/ca-trust/extracted",
    "pki/tls/cert.pem",
    "pki/tls/certs",
    "protocols",
    "services",
    "ssl/cert.pem",
    "ssl/certs",
)
_DEVICES = ("null", "zero", "random", "urandom")


class Mount(NamedTuple):
    option: str
    source: str
    path: str
    is_program: bool = False


def system_paths() -> Iterator[str]:
    """The system's programs and libraries, and what they need of /etc."""
    for root in ("/usr", "/usr/local", ""):
        yield from (f"{root}/{name}" for name in _SYSTEM_FOLDERS)
    yield from (f"/etc/{name}" for name in _ETC_ENTRIES)


def _shared_paths(python: PythonEnvironment) -> Iterator[str]:
    yield from system_paths()
    prefixes = set(python.prefixes)
    for prefix in {spell(p) for p in prefixes for spell in (os.path.abspath, os.path.realpath)}:
        yield from (os.path.join(prefix, name) for name in _PREFIX_ENTRIES)
        # Any other prefix may be ~/.local, whose share folder holds the user's own data.
        if any(os.path.exists(f"{prefix}/{mark}") for mark in ("pyvenv.cfg", "conda-meta")):
            yield from (os.path.join(prefix, name) for name in _ENVIRONMENT_ENTRIES)
    yield from python.package_folders
    yield from _link_chain(python.executable)


def _link_chain(path: str) -> Iterator[str]:
    """A path, and each one that its links lead through."""
    yield path
    while os.path.islink(path) and os.path.exists(path):
        path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
        yield path


def is_within(path: str, folders: Iterable[str]) -> bool:
    """Whether `path` is one of `folders`, or lies beneath one."""
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)


def mounts(python: PythonEnvironment, extra: Iterable[str]) -> list[Mount]:
    """The system, the interpreter, its packages, a few devices and `extra`."""
    outermost: list[str] = []
    for path in sorted({*_shared_paths(python), *extra}):
        if not is_within(path, outermost) and os.path.exists(path):
            outermost.append(path)
    targets = {path: os.path.realpath(path) for path in outermost}
    real = [path for path, target in targets.items() if path == target]
    result = [Mount("--dev-bind", f"/dev/{name}", f"/dev/{name}") for name in _DEVICES]
    for path, target in targets.items():
        is_alias = path != target and is_within(target, real)
        result.append(Mount("--symlink" if is_alias else "--ro-bind", target, path))
    return result


def again(laid_out: Iterable[Mount]) -> list[Mount]:
    """The same view, made from inside it. What was read-only there cannot stop being so."""
    tops = {"/tmp": Mount("--bind", "/tmp", "/tmp")}
    for mount in laid_out:
        top = "/" + mount.path.split("/")[1]
        is_link = mount.option == "--symlink" and mount.path == top
        tops.setdefault(top, mount if is_link else Mount("--dev-bind", top, top))
    return list(tops.values())


def arguments(layout: Iterable[Mount]) -> list[str]:
    result = []
    for mount in layout:
        # A parent left for bubblewrap to make would be searchable by its owner alone.
        result += ["--dir", os.path.dirname(mount.path)]
        result += ["--perms", "0755"] if mount.is_program else []
        result += [mount.option, mount.source, mount.path]
    return result
