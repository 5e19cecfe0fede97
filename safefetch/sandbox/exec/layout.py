"""The files that a confined command sees, each at the path it has outside."""

from __future__ import annotations

import contextlib
import glob
import os
import pwd
import sys
from collections.abc import Iterable, Iterator, Sequence

from safefetch.sandbox import command, view
from safefetch.sandbox.exec import installation, own_code

READ, WRITE, EMPTY = "--ro-bind", "--bind", "--tmpfs"

# What compilers, Java, OpenSSL and ssh need beyond `view.system_paths`. Not the whole of /etc,
# where tokens are kept too.
_MORE_OF_THE_SYSTEM = """
    /usr/include /usr/local/include /lib32 /usr/lib32 /sys/devices/system/cpu /etc/localtime
    /etc/java* /etc/pki/java /etc/pki/tls/openssl.cnf /etc/ssl/openssl.cnf /etc/ssh/ssh_known_hosts
"""
_SCRATCH = ("/tmp", "/var/tmp", "/dev/shm")
_SPARE_HOME = "/sandbox.home"


class Layout:
    """The system, the program's installation, the current directory, and the paths given.

    Attributes:
        mounts: `READ`, `WRITE` or `EMPTY` for each real path, parents first.
        links: The links that lead to those paths, with their targets.
        home: The command's home directory, which is empty unless it was shared.
        directory: The current directory.
        owner: The user and group that root is to run it as, or None for the caller's own.
        hides_directory: Whether that is empty too, since it would have shown too much.
        written: The real paths of `write`.
        untrusted: Those and the current directory. The command may have chosen what is in them.
        protected: safefetch's own code and the policy file, which no `write` path opens.

    Raises:
        OSError: If a path to share cannot be examined.
        ValueError: If it does not exist, or cannot be shared safely.
    """

    def __init__(
        self, program: str, read: Sequence[str], write: Sequence[str], policy_file: str | None
    ) -> None:
        self.directory = os.getcwd()
        self.links: dict[str, str] = {}
        # The later of two entries for one path stands.
        shared = {self._share(path): READ for path in read}
        shared |= {self._share(path): WRITE for path in write}
        self.written = [path for path, kind in shared.items() if kind == WRITE]
        self.owner = _other_owner(write[0] if write else self.directory)
        homes = _homes(self.owner)
        self.home = self._follow(homes[0]) if homes else _SPARE_HOME
        real_homes = {*map(os.path.realpath, homes)}
        hidden = [home for home in {self.home, *real_homes} if not _holder(home, shared)]
        is_too_wide = self.directory in real_homes or _is_reserved(self.directory)
        self.hides_directory = is_too_wide and not _holder(self.directory, shared)
        self.untrusted = [*self.written, *([] if is_too_wide else [self.directory])]
        self._refuse_untrusted_links([*read, *write])
        self.protected = self._protect(shared, policy_file) if write else []

        installed = installation.paths_for([sys.executable, program], real_homes)
        tools = command.switching_tools(self.untrusted) if self.owner else []
        needed = [*_system_paths(), *installed, *tools]
        wanted = {*map(self._follow, filter(os.path.exists, needed))}
        mounts = {**dict.fromkeys([*filter(os.path.isdir, _SCRATCH), *hidden], EMPTY), **shared}
        if not (self.hides_directory or _holder(self.directory, shared)):
            mounts[self.directory] = READ
        for path in sorted(wanted):
            if mounts.get(_holder(path, mounts) or "", EMPTY) == EMPTY:
                mounts[path] = READ
        self.mounts = dict(
            sorted({**dict.fromkeys(_movable_parents(mounts), WRITE), **mounts}.items())
        )

    @property
    def writable(self) -> list[str]:
        return [path for path, kind in self.mounts.items() if kind != READ]

    @property
    def kept_read_only(self) -> list[str]:
        """The `protected` paths that a `write` path would have opened."""
        mounted = self.mounts.keys() & self.protected
        return sorted(path for path in mounted if _holder(path, self.written))

    @property
    def temporary_directory(self) -> str:
        """/tmp, unless that is the current directory and so read-only."""
        return "/var/tmp" if self.mounts["/tmp"] == READ else "/tmp"

    def arguments(self, disk_bytes: int | None) -> list[str]:
        """The options that make bubblewrap lay this out."""
        size = ["--size", str(disk_bytes)] if disk_bytes else []
        options = []
        for path, kind in self.mounts.items():
            options += ["--dir", os.path.dirname(path)]  # or it would be for its owner alone
            options += (
                ["--perms", "1777", *size, kind, path] if kind == EMPTY else [kind, path, path]
            )
        for path, target in self.links.items():
            if self.mounts.get(_holder(path, self.mounts) or "", EMPTY) == EMPTY:
                options += ["--dir", os.path.dirname(path), "--symlink", target, path]
        return [*options, "--dir", self.directory]

    def _share(self, given: str) -> str:
        try:
            os.stat(os.path.expanduser(given))
        except FileNotFoundError:
            raise ValueError(f"{given!r} cannot be shared, since it does not exist") from None
        if _is_reserved(real := self._follow(self._absolute(given))):
            raise ValueError(
                f"{given} cannot be shared, since the command has its own: name what it needs there"
            )
        return real

    def _absolute(self, given: str) -> str:
        return os.path.join(self.directory, os.path.expanduser(given))

    def _follow(self, path: str) -> str:
        return _resolve(path, self.links)

    def _refuse_untrusted_links(self, paths: Iterable[str]) -> None:
        """A checkout or an earlier run could turn `--write dist` into a link to the home folder."""
        for given in paths:
            links: dict[str, str] = {}
            real = _resolve(self._absolute(given), links)
            if link := next((each for each in links if _holder(each, self.untrusted)), None):
                raise ValueError(
                    f"{given} leads to {real} through the link {link}, which a checkout or a "
                    "command could have planted: if you mean that path, name it instead"
                )

    def _protect(self, shared: dict[str, str], policy_file: str | None) -> list[str]:
        """Make read-only in `shared` what decides how commands are confined. Gives its paths."""
        protected = [*own_code.paths(self.written)]
        if policy_file is not None and os.path.isfile(policy_file):
            self._refuse_untrusted_links([policy_file])
            protected.append(os.path.realpath(policy_file))
        for path in self.written:
            if holder := _holder(path, protected):
                raise ValueError(
                    f"{path} cannot be written, since safefetch itself reads from {holder}: "
                    "keep safefetch and its policy apart from what the command changes"
                )
        for path in sorted(protected):
            if shared.get(_holder(path, shared) or "") == WRITE:
                shared[path] = READ
        return protected


def _resolve(path: str, links: dict[str, str]) -> str:
    """The real path of something that exists. The links on the way to it are added to `links`."""
    real = "/"
    for part in path.split("/"):
        step = os.path.normpath(os.path.join(real, part))
        if os.path.islink(step):
            target = links[step] = os.readlink(step)
            step = _resolve(os.path.join(real, target), links)
        real = step
    return real


def _movable_parents(mounts: dict[str, str]) -> Iterator[str]:
    """The writable folders above each read-only path.

    Renaming one would let the command put its own copy at that path. A mount cannot be renamed.
    """
    for path, kind in mounts.items():
        parent = os.path.dirname(path)
        while kind == READ and parent != "/":
            if mounts.get(_holder(parent, mounts) or "") == WRITE:
                yield parent
            parent = os.path.dirname(parent)


def _system_paths() -> Iterator[str]:
    yield from view.system_paths()
    for pattern in _MORE_OF_THE_SYSTEM.split():
        yield from glob.glob(pattern)


def _other_owner(path: str) -> tuple[int, int] | None:
    """Root with no capabilities could not work in another user's folder, as under sudo."""
    status = os.stat(os.path.expanduser(path))
    return (status.st_uid, status.st_gid) if os.geteuid() == 0 and status.st_uid else None


def _homes(owner: tuple[int, int] | None) -> list[str]:
    """The home directories to hide. A service's may be / or a system folder, which are not."""
    homes = [os.environ.get("HOME", "")]
    for user in (os.getuid(), *(owner or ())[:1]):
        with contextlib.suppress(KeyError):
            homes.append(pwd.getpwuid(user).pw_dir)
    return [
        home
        for home in homes
        if os.path.isabs(home)
        and os.path.isdir(home)
        and not _is_reserved(real := os.path.realpath(home))
        and not _holder(real, view.system_paths())
    ]


def _holder(path: str, folders: Iterable[str]) -> str | None:
    """The innermost of `folders` that is `path` or holds it."""
    return max((each for each in folders if f"{path}/".startswith(f"{each}/")), default=None)


def _is_reserved(path: str) -> bool:
    is_special = _holder(path, ("/dev", "/proc")) and not _holder(path, ["/dev/shm"])
    return path in ("/", "/etc", "/sys") or bool(is_special)
